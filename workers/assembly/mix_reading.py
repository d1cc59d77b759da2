"""Reads the samples of a mix, each through the reader of its own source."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.assembly.reading import DatasetReader, OpenCache, TableReader, no_cache
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.mix import Mix
from prefetch.workers.sources.python import PythonSource
from prefetch.workers.storage.cache import CacheFile


def _reader_class(source: BuiltInSource) -> type[TableReader]:
    return MixReader if isinstance(source, Mix) else DatasetReader if isinstance(source, PythonSource) else TableReader


def reader_for(source: BuiltInSource, table: Table, recorder: Recorder, caches: OpenCache = no_cache) -> TableReader:
    return _reader_class(source)(source, table, recorder, caches)


class MixReader(TableReader):
    def __init__(self, source: Mix, table: Table, recorder: Recorder, caches: OpenCache) -> None:
        super().__init__(source, table, recorder, caches)
        self._starts = np.cumsum([0, *(part.count for part in table.parts)])
        self._readers = []
        for (name, own), part, start in zip(source.parts.items(), table.parts, self._starts.tolist(), strict=False):
            self._readers.append(reader := reader_for(own, part, recorder, _within(name, caches)))
            reader.pictures.first, reader.pictures.ahead = start, self.pictures.ahead

    def _owner(self, index: int) -> tuple[TableReader, int]:
        number, own = self.table.locate(index)
        return self._readers[number], own

    def _split(self, indices: Array) -> Iterator[tuple[TableReader, Array, Array]]:
        """Each reader that has some of the samples, with their rows and their places in its source."""
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        for number in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == number)
            yield self._readers[number], rows, indices[rows] - self._starts[number]

    def describe(self, index: int) -> str:
        reader, own = self._owner(index)
        return reader.describe(own)

    def stamp(self, index: int) -> object:
        reader, own = self._owner(index)
        return reader.stamp(own)

    def size(self, index: int) -> tuple[int, int]:
        reader, own = self._owner(index)
        return reader.size(own)

    def was_read_right(self, index: int) -> bool:
        reader, own = self._owner(index)
        return reader.was_read_right(own)

    def afresh(self, index: int, key: int) -> Any:
        reader, own = self._owner(index)
        return reader.afresh(own, key)

    def next_shard(self) -> None:
        super().next_shard()
        for reader in self._readers:
            reader.pictures.paths.clear()

    def expect(self, indices: Array, is_held: Callable[[int], bool] | None = None) -> None:
        for reader, _, own in self._split(indices):
            reader.expect(own, is_held and (lambda index, first=reader.pictures.first: is_held(index + first)))  # type: ignore[misc]

    def foresee(self, indices: Array) -> None:
        for reader, _, own in self._split(indices):
            reader.foresee(own)

    @property
    def readers(self) -> Sequence[TableReader]:
        return self._readers

    def read(self, indices: Array, keys: Array) -> Draft:
        self.expect(indices)
        drafts, order, self.files_read = [], [], []
        for reader, rows, own in self._split(indices) if len(indices) else [(self._readers[0], indices, indices)]:
            draft = reader.read(own, keys[rows])
            is_stack = isinstance(draft.pictures, np.ndarray)  # stacks of different sizes cannot be joined
            drafts.append(replace(draft, pictures=list(map(draft.picture, range(len(draft))))) if is_stack else draft)
            order.append(rows)
            self.files_read += reader.files_read
        return replace(Draft.joined(drafts)[np.argsort(np.concatenate(order))], indices=indices, positions=indices)


def _within(name: str, caches: OpenCache) -> Callable[[str], CacheFile | None]:
    """Each source has cache files of its own."""
    return lambda purpose: caches(f"{name}/{purpose}")
