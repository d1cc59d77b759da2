"""Reads a mix, each sample through the reader of its own source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleFailure, SampleRef
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.reading.base import Reader, Storage
from prefetch.workers.storage.read_ahead import NeededFile


class MixReader(Reader):
    def __init__(self, readers: Sequence[Reader], table: Table, storage: Storage) -> None:
        super().__init__(table, storage)
        self._readers = readers
        self._starts = np.cumsum([0, *(part.count for part in table.parts)])

    def read(self, indices: Array, seeds: Array) -> Draft:
        if not len(indices):
            return self._readers[0].read(indices, seeds)
        self.read_ahead(indices)
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        rows_by_owner = {owner: np.flatnonzero(owners == owner) for owner in np.unique(owners).tolist()}
        drafts = [self._read_part(owner, indices[rows], seeds[rows]) for owner, rows in rows_by_owner.items()]
        in_order = np.argsort(np.concatenate(list(rows_by_owner.values())))
        return replace(Draft.joined(drafts)[in_order], indices=indices, positions=indices)

    def _read_part(self, owner: int, indices: Array, seeds: Array) -> Draft:
        start = int(self._starts[owner])
        try:
            draft = self._readers[owner].read(indices - start, seeds)
        except SampleFailure as failure:
            if failure.sample.index is not None:
                failure.sample = failure.sample._replace(index=start + failure.sample.index)
            raise
        # Not as a stack, since those of different sizes could not be joined.
        return replace(draft, pictures=[draft.picture(row) for row in range(len(draft))])

    def _locate(self, index: int) -> tuple[Reader, int]:
        """A sample's reader, and its place there."""
        owner, place = self.table.locate(index)
        return self._readers[owner], place

    def sample(self, index: int) -> SampleRef:
        reader, place = self._locate(index)
        return reader.sample(place)._replace(index=index)

    def files(self, index: int) -> list[NeededFile]:
        reader, place = self._locate(index)
        return reader.files(place)

    def size(self, index: int) -> tuple[int, int]:
        reader, place = self._locate(index)
        return reader.size(place)

    def verify(self, index: int) -> None:
        reader, place = self._locate(index)
        reader.verify(place)

    def result(self, index: int, seed: int) -> Any:
        reader, place = self._locate(index)
        return reader.result(place, seed)

    def was_read_right(self, index: int) -> bool:
        reader, place = self._locate(index)
        return reader.was_read_right(place)
