"""A task: the samples of one shard with their random numbers. Every front end's requests become tasks here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from prefetch.config.streams import Stream
from prefetch.ipc.protocol import ShardRequest
from prefetch.sampling.draws import Draws, Topic
from prefetch.sampling.plan import Plan, Rows
from prefetch.shard.unfinished import Offload
from prefetch.system.arrays import Array
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.sources.base import source_of
from prefetch.workers.sources.dataloader_stream import DataLoaderStream
from prefetch.workers.transforms.chain import all_within


@dataclass(frozen=True)
class Task:
    epoch: int  # it decides which transforms apply, and which samples replace bad ones
    step: int
    rows: Rows  # their samples are places in the source
    delivered: Array  # which of the rows. Where samples are mixed, the others are only their partners.
    step_draws: Draws  # one key, which all ranks share in this step
    offload: Offload | None
    is_checked: bool  # whether offloaded images come with the workers' own result
    shard_size: int
    is_planned: bool  # False if the front end has named the samples itself
    plan: Callable[[], Plan]
    plan_epoch: int
    members: Array | None  # the samples that the stream uses, if not all

    def rows_at(self, positions: Array, epochs_later: int = 0) -> Rows:
        """Other positions of the plan."""
        return _in_the_source(self.plan().at(self.plan_epoch + epochs_later, positions), self.members)

    def alone(self, row: int, epoch: int) -> "Task":
        """One of its samples by itself, as in that epoch."""
        rows = self.rows.part(np.array([row]))
        return replace(self, epoch=epoch, rows=rows, delivered=np.arange(1), is_planned=False)


class Planner:
    def __init__(self, stream: Stream, index: StreamIndex) -> None:
        self._stream, self._members = stream, index.table.members
        self._mixes_samples = any(transform.mixes for transform in all_within(stream.transforms))
        self._plan = cache(
            lambda ranks: Plan(stream.order, index.population, index.info.schedule(ranks), stream.seed, ranks)
        )

    def task(self, request: ShardRequest, rank: int, world_size: int) -> Task:
        stream, shard_size = self._stream, self._stream.batch_size // world_size
        seed = request.seed
        if seed is not None and isinstance(stream, DataLoaderStream):
            seed = stream.setup.begin_batch(seed)
        epoch, step = (request.epoch, request.step) if seed is None else (seed, 0)  # for the random numbers
        if request.indices is None:
            rows = self._plan(world_size).shard(epoch, step, rank, self._mixes_samples, request.spread)
            begins_with_a_partner = self._mixes_samples and rank * shard_size % 2 == 1
            delivered = np.arange(len(rows.samples))[int(begins_with_a_partner) :][:shard_size]
        else:
            samples = source_of(stream).keys(request.indices)
            delivered = np.arange(len(samples))
            draws = source_of(stream).draws(samples, Draws.keyed(stream.seed, epoch, Topic.TRANSFORMS, step, delivered))
            rows = Rows(samples, np.ones(len(samples), bool), draws, delivered)
        return Task(
            epoch=request.epoch,
            step=request.step,
            rows=_in_the_source(rows, self._members),
            delivered=delivered,
            step_draws=Draws.keyed(stream.seed, epoch, Topic.STEP, step),
            offload=request.offload,
            is_checked=request.is_checked,
            shard_size=shard_size,
            is_planned=request.indices is None,
            plan=partial(self._plan, world_size),
            plan_epoch=epoch,
            members=self._members,
        )


def _in_the_source(rows: Rows, members: Array | None) -> Rows:
    return rows if members is None else rows._replace(samples=members[rows.samples])
