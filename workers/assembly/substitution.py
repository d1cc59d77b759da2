"""Which sample takes the place of a bad one. It depends on the seed, the epoch and the bad sample alone."""

from dataclasses import dataclass, field

import numpy as np

from prefetch.config.streams import Stream
from prefetch.errors import SampleError
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleFailure
from prefetch.workers.indexing.build import StreamIndex

_TRIES = 64


@dataclass
class Substitutes:
    """For one shard."""

    stream: Stream
    index: StreamIndex
    epoch: int
    bad: dict[int, SampleFailure] = field(default_factory=dict)

    def add(self, failure: SampleFailure) -> None:
        """From now on another sample takes its place, if the stream allows that."""
        if self.stream.on_error == "fail":
            remedy = "Repair or remove it, or set on_error: substitute on a training stream."
        elif len(self.bad) >= self.stream.error_budget:
            remedy = f"That is more bad samples than the error_budget of {self.stream.error_budget}."
        else:
            self.bad[failure.sample.index] = failure
            return
        raise SampleError(f"{failure}. {remedy}") from failure.error

    def resolve(self, indices: Array) -> Array:
        if not self.bad:
            return indices
        return np.array([self._substitute(index) if index in self.bad else index for index in indices.tolist()])

    def _substitute(self, index: int) -> int:
        table, population, order = self.index.table, self.index.population, self.stream.order
        candidates: Array | range = range(table.count) if table.members is None else table.members
        place = index if table.members is None else int(np.searchsorted(table.members, index))
        if (kinds := order.kind(population)) is not None:
            candidates = table.used()[kinds == kinds[place]]
        elif getattr(order, "window", None) and population.packs is not None:  # from its own pack, which is at hand
            number = np.searchsorted(population.packs, place, side="right")
            start, stop = population.packs[number - 1 : number + 1]
            candidates = candidates[start:stop] if stop - start >= _TRIES else candidates
        draws = Draws.keyed(self.stream.seed, self.epoch, Topic.SUBSTITUTE, index)
        for drawn in draws.integers(len(candidates), _TRIES)[0].tolist():
            if (candidate := int(candidates[drawn])) not in self.bad:
                return candidate
        raise SampleError(f"{self.bad[index]}. No readable sample of its kind was found to substitute for it.")
