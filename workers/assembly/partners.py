"""The other samples that a mosaic takes, and the reuse of their images between the shards of an epoch."""

from dataclasses import dataclass, replace

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.assembly.tasks import Task
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Memoize
from prefetch.workers.reading.base import Reader
from prefetch.workers.storage.recent import WorkerMemory


@dataclass(frozen=True)
class TaskPartners:
    task: Task
    reader: Reader
    substitutes: Substitutes

    def draw(self, draws: Draws, count: int) -> Array:
        members = self.task.members
        places = draws.integers(self.reader.table.used_count, count)
        return places if members is None else members[places]

    def read(self, indices: Array, draws: Draws) -> Draft:
        return self.reader.read(self.substitutes.resolve(indices), draws.keys)

    def read_recent(self, positions: Array, count: int, draws: Draws) -> Draft:
        count = min(count, self.task.plan().schedule.length)
        rows = self.task.rows_at(np.maximum(positions - count, 0) + draws.integers(count)[:, 0])
        return replace(self.read(rows.samples, rows.draws), positions=rows.positions)


@dataclass(frozen=True)
class RecentPartners:
    """Finds each position's entry in the workers' ring of recent images."""

    shared: WorkerMemory
    task: Task
    batch_size: int

    def get(self, keep: Memoize, index: int) -> Array | None:
        return self.shared.recent.get(*self._entry(keep, index))

    def put(self, keep: Memoize, index: int, pixels: Array) -> None:
        self.shared.recent.put(*self._entry(keep, index), pixels)

    def _entry(self, keep: Memoize, index: int) -> tuple[int, object]:
        assert keep.position is not None
        # The ring also has to span the shards that are being made, and the ranks that lag behind.
        length = keep.reach + 2 * self.shared.workers * self.task.shard_size + 2 * self.batch_size
        return keep.position % length, (self.task.epoch, keep.position, index, keep.kind, self.task.shard_size)
