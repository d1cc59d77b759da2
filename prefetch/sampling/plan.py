"""Cuts epochs into steps and steps into shards.

Every rank gets the same number of steps, and a step's samples and random numbers do not depend on the number of
ranks (unless the order says so, or a short tail is spread).
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws, Topic
from prefetch.sampling.orders import Batching, Order, Population
from prefetch.sampling.pieces import Pieces
from prefetch.system.arrays import Array

Tail = Literal["drop", "short", "pad", "wrap"]


class Position(NamedTuple):
    epoch: int
    step: int


@dataclass(frozen=True)
class Schedule:
    """How many steps each epoch has. It needs no data, so the trainer holds one too."""

    length: int  # positions in an epoch
    batch_size: int
    tail: Tail

    @classmethod
    def checked(cls, stream: str, order: Order, length: int, batching: Batching, tail: Tail) -> "Schedule":
        """`length` is what `order.length` gave."""
        batch_size, ranks = batching.batch_size, batching.world_size
        if batch_size % ranks:
            below = batch_size // ranks * ranks
            raise ConfigError(
                f"streams.{stream}.batch_size is {batch_size}, which {ranks} ranks cannot share equally. "
                f"Use {f'{below} or ' if below else ''}{below + ranks}."
            )
        try:
            order.check(batching.shard_size)
        except ValueError as error:
            raise ConfigError(f"streams.{stream}.order: {error}.") from None
        if order.follows_world_size:
            length *= batching.shard_size
        if tail == "drop" and length < batch_size:
            raise ConfigError(
                f"streams.{stream} has {length} samples an epoch, fewer than its batch_size of {batch_size}, so "
                "tail: drop leaves no step. Lower batch_size, or use another tail."
            )
        return cls(length, batch_size, tail)

    def lead(self, epoch: int) -> int:
        """How many of the epoch's positions an earlier epoch's last step has taken."""
        return -epoch * self.length % self.batch_size if self.tail == "wrap" else 0

    def steps(self, epoch: int) -> int:
        if self.tail == "drop":
            return self.length // self.batch_size
        return -((self.lead(epoch) - self.length) // self.batch_size)

    def first_from(self, position: Position) -> Position:
        """The first step at or after `position`. Under `wrap`, an epoch smaller than a batch may have none."""
        while position.step >= self.steps(position.epoch):
            position = Position(position.epoch + 1, 0)
        return position

    def after(self, position: Position) -> Position:
        return self.first_from(Position(position.epoch, position.step + 1))


class Rows(NamedTuple):
    """One shard of a plan."""

    samples: Array  # (N,) places in the population
    valid: Array  # (N,) bool
    draws: Draws  # N keys
    positions: Array  # (N,) in the epoch

    def part(self, rows: Array) -> "Rows":
        return Rows(self.samples[rows], self.valid[rows], self.draws[rows], self.positions[rows])


class Plan:
    def __init__(self, order: Order, population: Population, schedule: Schedule, seed: int, world_size: int) -> None:
        self._order, self._population, self.schedule, self._seed = order, population, schedule, seed
        self._batching = Batching(schedule.batch_size, world_size)
        self._epoch = lru_cache(maxsize=2)(self._arrange)  # ranks straddle the boundary between two epochs

    def _arrange(self, epoch: int) -> Pieces:
        draws = Draws.keyed(self._seed, epoch, Topic.ORDER)
        samples = self._order.arrange(self._population, self._batching, draws, self.schedule.lead(epoch))
        return samples if isinstance(samples, Pieces) else Pieces.of(samples)

    def shard(self, epoch: int, step: int, rank: int, in_pairs: bool = False, spread: bool = False) -> Rows:
        """With `in_pairs` it grows at either end to whole pairs of the step's positions, 2k and 2k + 1.

        With `spread`, every rank gets a part of a short tail, if the epoch has a sample for each shard.
        """
        schedule, size = self.schedule, self._batching.shard_size
        first, stop = rank * size, (rank + 1) * size
        start = schedule.lead(epoch) + step * schedule.batch_size
        count = min(schedule.batch_size, schedule.length - start) if schedule.tail == "short" else schedule.batch_size
        if in_pairs:
            return self.at(epoch, start + self._order.paired(count)[first - first % 2 : stop + stop % 2])
        if spread and (shared_out := self._spread(step)) is not None:
            return self.at(epoch, np.array_split(shared_out, self._batching.world_size)[rank])
        return self.at(epoch, start + np.arange(first, min(stop, count)))

    def _spread(self, step: int) -> Array | None:
        """The step's positions, if it is one of the last two of an epoch in which a rank would go empty.

        A last step with fewer samples than ranks takes what it lacks from the one before it.
        """
        length, batch_size, ranks = self.schedule.length, self.schedule.batch_size, self._batching.world_size
        last_step, left_over = divmod(length, batch_size)
        if self.schedule.tail != "short" or not 0 < left_over <= batch_size - self._batching.shard_size:
            return None
        last_start = length - max(left_over, ranks)
        previous_start = (last_step - 1) * batch_size
        if last_start < 0 or last_start - previous_start < ranks:
            return None
        if step == last_step:
            return np.arange(last_start, length)
        return np.arange(previous_start, last_start) if step == last_step - 1 else None

    def at(self, epoch: int, positions: Array) -> Rows:
        schedule = self.schedule
        laps, places = np.divmod(positions, schedule.length)
        samples = np.empty(len(positions), np.int64)
        for lap in set(laps.tolist()):
            source_epoch = epoch + lap if schedule.tail == "wrap" else epoch
            samples[laps == lap] = self._epoch(source_epoch)[places[laps == lap]]
        valid = (laps == 0) | (schedule.tail == "wrap")
        return Rows(samples, valid, Draws.keyed(self._seed, epoch, Topic.TRANSFORMS, positions), positions)
