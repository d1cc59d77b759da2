"""Which samples a task is about."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from prefetch.config.streams import Stream
from prefetch.ipc.protocol import Want
from prefetch.sampling.draws import Draws, Topic
from prefetch.sampling.plan import Plan, Rows
from prefetch.system.arrays import Array
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import source_of
from prefetch.workers.transforms.chain import all_within


@dataclass(frozen=True)
class Assignment:
    want: Want
    rows: Rows  # whose samples are places in the source. Where samples are mixed, they are whole pairs.
    own: Array  # the rows that are delivered
    shard_size: int
    plan: Callable[[], Plan]
    members: Array | None

    @classmethod
    def of(
        cls, want: Want, rank: int, world_size: int, stream: Stream, table: Table, plan: Callable[[], Plan]
    ) -> "Assignment":
        size = stream.batch_size // world_size
        if want.indices is None:
            in_pairs = any(transform.mixes for transform in all_within(stream.transforms))
            rows = plan().shard(want.epoch, want.step, rank, in_pairs, want.spread)
            own = np.arange(len(rows.samples))[rank * size % 2 * in_pairs :][:size]
        else:
            own = np.arange(len(samples := source_of(stream).keys(want.indices)))
            draws = Draws.keyed(stream.seed, want.epoch, Topic.TRANSFORMS, want.step, own)
            rows = Rows(samples, np.ones(len(own), bool), source_of(stream).draws(samples, draws), own)
        return cls(want, _in_the_source(rows, table.members), own, size, plan, table.members)

    def at(self, positions: Array) -> Rows:
        """Other positions of the same epoch."""
        return _in_the_source(self.plan().at(self.want.epoch, positions), self.members)

    def later(self, positions: Array) -> Array:
        """The samples at positions that may lie in the next epoch."""
        laps, places = np.divmod(positions, self.plan().schedule.length)
        return _in_the_source(
            self.plan().at(self.want.epoch + int(laps[0]), places[laps == laps[0]]), self.members
        ).samples

    def alone(self, row: int, epoch: int) -> "Assignment":
        """One of its samples by itself, as in that epoch."""
        return replace(self, want=Want(epoch, 0, [row]), rows=self.rows.part(np.array([row])), own=np.arange(1))


def _in_the_source(rows: Rows, members: Array | None) -> Rows:
    return rows if members is None else rows._replace(samples=members[rows.samples])
