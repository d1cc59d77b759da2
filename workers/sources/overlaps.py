"""Refuses parts that share samples although their ranges do not meet, as when they are cut by different rules."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.paths import normalized
from prefetch.workers.index.table import Table
from prefetch.workers.sources.arrays import KeyedArrays
from prefetch.workers.sources.base import BuiltInSource


@dataclass(frozen=True)
class _Cut:
    """A source that is used only in part: a stream's own, or one within its mix."""

    stream: str
    key: str  # in the config
    source: BuiltInSource
    number: int | None  # its place in the mix
    ranges: list[tuple[float, float]]  # its own `part` and then the mix's, where they have one
    rules: list[str]  # the `part_by` of each

    def may_overlap_by_accident(self, other: "_Cut") -> bool:
        pairs = zip(self.ranges, other.ranges, strict=False)
        are_meant_apart = any(ours[1] <= theirs[0] or theirs[1] <= ours[0] for ours, theirs in pairs)
        are_both_by_name = self.rules == other.rules and set(self.rules) == {"name"}
        are_arrays = isinstance(self.source, KeyedArrays) and isinstance(other.source, KeyedArrays)
        return are_meant_apart and (are_arrays or not are_both_by_name)  # an array's settings decide its names

    def samples(self, table: Table) -> Iterator[str]:
        """Where each of its samples is stored. `table` is the stream's."""
        rows = table.used()
        if self.number is not None:
            rows = rows - sum(part.count for part in table.parts[: self.number])
            table = table.parts[self.number]
            rows = rows[(rows >= 0) & (rows < table.count)]
        if table.root is not None:
            return (normalized(table.path(row)) for row in rows.tolist())
        if table.packs is not None:
            return map(table.describe, rows.tolist())
        array = f"{self.source.origin()} {getattr(self.source, 'images', '')}".strip()
        return (f"{array}: sample {row} of {table.count}" for row in rows.tolist())


def _cuts(stream: str, source: BuiltInSource) -> Iterator[_Cut]:
    def cut(key: str, number: int | None, *levels: BuiltInSource) -> _Cut:
        ranges = [level.part for level in levels if level.part]
        return _Cut(stream, key, levels[0], number, ranges, [level.part_by for level in levels if level.part])

    if not source.parts:
        yield cut(f"streams.{stream}.source", None, source)
    for number, (name, inner) in enumerate(source.parts.items()):
        yield cut(f"streams.{stream}.source.sources.{name}", number, inner, source)


def require_disjoint_parts(
    sources: Mapping[str, BuiltInSource], wanted: Collection[str], table_of: Callable[[str], Table]
) -> None:
    """`sources` are those of all streams. One that is not `wanted` is scanned only if it may overlap one that is."""

    def hashes(cut: _Cut) -> Array:
        return np.fromiter(map(hash, cut.samples(table_of(cut.stream))), np.int64)

    cuts = [cut for stream, source in sources.items() for cut in _cuts(stream, source)]
    for first, second in combinations(cuts, 2):
        if (first.stream not in wanted and second.stream not in wanted) or not first.may_overlap_by_accident(second):
            continue
        shared = np.intersect1d(hashes(first), hashes(second))
        if len(shared):
            example = next(sample for sample in first.samples(table_of(first.stream)) if hash(sample) == shared[0])
            raise ConfigError(
                f"{first.key} and {second.key} take different parts, which share {len(shared):,} samples, such as "
                f"{example}. Their part_by is {first.rules[0]} and {second.rules[0]}. Give both the same part_by and "
                "the same names or, by class, the same samples and labels."
            )
