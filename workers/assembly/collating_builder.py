"""Builds a shard from a dataset that does its own work: whatever it returns is collated, and delivered as it is."""

from contextlib import suppress
from typing import Any

from prefetch.ipc import serialize
from prefetch.ipc.serialize import Memory
from prefetch.shard.contents import Inspection, Shard
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.workers.assembly.assignment import Assignment
from prefetch.workers.assembly.collate import collated
from prefetch.workers.assembly.reading import DatasetReader
from prefetch.workers.assembly.substitution import Substitutes


class GivesSamplesError(Exception):
    """The dataset turns out to give `Sample`s, which a `BatchBuilder` has to finish."""


class CollatingBuilder:
    def __init__(self, reader: DatasetReader) -> None:
        self._reader, self._dataset = reader, reader.dataset
        self._has_read = False

    def _value(self, index: Any, key: int) -> Any:
        value, self._has_read = self._reader.value(index, key), True
        if isinstance(value, Sample) and not self._dataset.collate:
            raise GivesSamplesError
        return value

    def make(self, assignment: Assignment, substitutes: Substitutes, memory: Memory) -> Shard:
        rows = assignment.rows
        indices, keys = substitutes.resolve(rows.samples).tolist(), rows.draws.keys.tolist()
        if not indices:
            self._look_at_one()
            return Shard(None, 0)
        if self._dataset.make:
            self._dataset.seed(keys[0])
            return Shard(self._dataset.make(indices, memory), len(indices))
        if self._dataset.get_many:
            self._dataset.seed(keys[0])
            samples = self._dataset.get_many(indices)
        else:
            samples = [self._value(index, key) for index, key in zip(indices, keys, strict=True)]
        self._reader.recorder.at("write", "")
        self._dataset.seed(keys[0] ^ 1)
        return Shard(collated(samples, self._dataset.collate, memory), len(indices))

    def _look_at_one(self) -> None:
        """An empty shard is None here, and an empty Batch for `Sample`s, whichever worker makes it."""
        if not self._has_read and not self._dataset.collate:
            first = None
            with suppress(Exception):  # it is reported when its turn comes
                first, self._has_read = self._reader.value(0, 0), True
            if isinstance(first, Sample):
                raise GivesSamplesError

    def fill_cache(self, indices: Array, substitutes: Substitutes) -> None:
        for index in substitutes.resolve(indices).tolist():
            self._value(index, index)

    def inspect(self, index: int, found: Inspection) -> memoryview:
        batch = collated([self._value(index, index)], self._dataset.collate, Memory())
        if (labels := self._reader.table.labels) is not None:
            found.labels[int(labels[index])] += 1
        return serialize.dump(batch)
