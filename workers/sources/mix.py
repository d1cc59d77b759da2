"""Several sources, joined end to end."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

import numpy as np
from msgspec import Meta

from prefetch.config.parts import DatasetLike, SourcePart
from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.settings import Given
from prefetch.system.user_code import UserCode
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import ObjectTable, Table, text_column
from prefetch.workers.sources.base import BuiltInSource, Labelled
from prefetch.workers.sources.label_texts import merged_spellings, plain_spelling
from prefetch.workers.sources.labels import numbered, renamed
from prefetch.workers.sources.scanning import scanned
from prefetch.workers.targets.maps import Map


class Mix(BuiltInSource, frozen=True, tag="mix"):
    """Named sources, whose classes are matched by name. `extras["source"]` tells where each sample is from."""

    sources: Given[Annotated[dict[str, SourcePart], Meta(min_length=1)], Mapping[str, SourcePart | DatasetLike]]

    def __post_init__(self) -> None:
        if self.maps or self.exif != "apply" or self.alpha != "white":
            raise ValueError("maps, exif and alpha belong to each of the sources")
        for name, source in self.sources.items():
            if isinstance(source, Mix) or (
                isinstance(source, Labelled) and (source.one_hot or source.lookup or source.relabel != "none")
            ):
                raise ValueError(f"{name} cannot be a mix, or have relabel, one_hot or lookup, within a mix")

    @property
    def parts(self) -> dict[str, BuiltInSource]:
        return cast(dict[str, BuiltInSource], self.sources)

    @property
    def all_maps(self) -> dict[str, Map]:
        return {name: settings for source in self.parts.values() for name, settings in source.maps.items()}

    def files(self) -> list[Path]:
        return [file for source in self.sources.values() for file in source.files()]

    def user_code(self) -> list[UserCode]:
        return [code for source in self.sources.values() for code in source.user_code()]

    @property
    def saves_its_index(self) -> bool:
        return False  # each of its sources does

    def origin(self) -> str:
        return f"the mix of {', '.join(self.sources)}"

    def scan(self, scan_log: ScanLog) -> Table:
        tables = {}
        for name, source in self.parts.items():
            try:
                table = scanned(source, scan_log)
                if source.user_code():
                    table = replace(table, gives_samples=True, named_labels=bool(table.classes))
                tables[name] = numbered(table, table, source)
            except ConfigError as error:
                raise ConfigError(f"{name}: {error.message}") from error.__cause__
        self._check_alike(tables)
        shared = _shared_classes(tables)
        parts = [
            renamed(table, shared) if shared.named_labels and table.classes else table for table in tables.values()
        ]
        parts = _with_the_same_columns(parts)
        counts = [part.count for part in parts]
        starts = np.cumsum([0, *counts])
        members = np.concatenate([part.used() + start for part, start in zip(parts, starts, strict=False)])
        extras = {"source": np.repeat(text_column(tables), counts)}
        for key in dict.fromkeys(key for part in parts for key in part.extras if key != "source"):
            if (column := _joined([part.extras.get(key) for part in parts])) is not None:
                extras[key] = column
            else:
                scan_log.warn("extras that not all sources have alike, left out", key)
        return replace(
            shared,
            count=sum(counts),
            parts=tuple(parts),
            members=members if len(members) < sum(counts) else None,
            labels=_joined([part.labels for part in parts]),
            label_rows=_joined([part.label_rows for part in parts]),
            sizes=_joined([part.sizes for part in parts]),
            objects=_classes_of_objects(parts),
            mirrored_keypoints=parts[0].mirrored_keypoints,
            extras=extras,
            gives_samples=bool(self.user_code()),
        )

    def _check_alike(self, tables: dict[str, Table]) -> None:
        if len({table.clip_shape for table in tables.values()}) > 1:
            raise ConfigError("its sources differ in video.frames, and a mix needs the same. An image counts as 1.")
        kinds = {
            name: {
                "maps": sorted(table.maps),
                "masks": bool(table.objects and table.objects.has_masks),
                "keypoints": table.objects and table.objects.columns.get("keypoints", np.empty(0)).shape[1:],
                "corners": table.objects and "corners" in table.objects.columns,
                "label columns": table.label_rows is not None and table.classes,
            }
            for name, table in tables.items()
            if not table.gives_samples
        }
        for name, part_kinds in kinds.items():
            first, theirs = next(iter(kinds.items()))
            for what in (what for what in part_kinds if (part_kinds[what] or None) != (theirs[what] or None)):
                raise ConfigError(f"{first} and {name} differ in their {what}, and a mix needs the same.")


def _shared_classes(tables: dict[str, Table]) -> Table:
    """An empty table with the classes of all."""
    lists = {name: table.classes for name, table in tables.items() if table.classes}
    named = [name for name, classes in lists.items() if isinstance(classes[0], str)]
    if named and len(named) < len(lists):
        bare = next(name for name in lists if name not in named)
        raise ConfigError(f"the classes of {named[0]} have names, and those of {bare} only numbers. Name them too.")
    if not named or any(table.label_rows is not None for table in tables.values()):
        return Table(0, classes=max(lists.values(), key=len, default=[]))
    first = lists[named[0]]
    names = set(merged_spellings(set().union(*lists.values())).values())
    is_enough = set(map(plain_spelling, names)) <= set(map(plain_spelling, first))
    return Table(0, classes=first if is_enough else sorted(names), named_labels=True)


def _joined(columns: list[Array | None]) -> Array | None:
    kinds = {None if column is None else (column.dtype.kind == "S", column.shape[1:]) for column in columns}
    return np.concatenate(cast(list[Array], columns)) if len(kinds) == 1 and None not in kinds else None


def _with_the_same_columns(parts: list[Table]) -> list[Table]:
    """So that a mosaic can join their objects."""
    present = [part.objects for part in parts if part.objects]
    has_outlines = all(objects.outlines for objects in present) and not any(part.gives_samples for part in parts)

    def trimmed(objects: ObjectTable) -> ObjectTable:
        names = [name for name in objects.columns if all(name in other.columns for other in present)]
        outlines = objects.outlines if has_outlines or objects.has_masks else None
        return replace(objects, columns={name: objects.columns[name] for name in names}, outlines=outlines)

    return [replace(part, objects=trimmed(part.objects)) if part.objects else part for part in parts]


def _classes_of_objects(parts: list[Table]) -> ObjectTable | None:
    """Only their labels, for orders and for numbering. Each part reads its own objects."""
    if not (present := [part.objects for part in parts if part.objects]):
        return None
    counts = [np.diff(part.objects.bounds) if part.objects else np.zeros(part.count, int) for part in parts]
    labels = np.concatenate([objects.columns["labels"] for objects in present])
    return ObjectTable(np.cumsum(np.concatenate([[0], *counts])), {"labels": labels}, has_masks=present[0].has_masks)
