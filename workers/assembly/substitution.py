"""Which sample takes the place of a bad one. It depends on the seed, the epoch and the bad sample alone."""

from dataclasses import dataclass, field

import numpy as np

from prefetch.config.streams import Stream
from prefetch.errors import SampleError
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array
from prefetch.workers.assembly.indexing import StreamIndex

_TRIES = 64


@dataclass
class Substitutes:
    """For one shard."""

    stream: Stream
    index: StreamIndex
    epoch: int
    bad: dict[int, tuple[str, str]] = field(default_factory=dict)  # each one's name, and what is wrong with it

    def resolve(self, indices: Array) -> Array:
        if not self.bad:
            return indices
        return np.array([self._stand_in(index) if index in self.bad else index for index in indices.tolist()])

    def _stand_in(self, index: int) -> int:
        candidates, kinds = self.index.table.used(), self.stream.order.kind(self.index.population)
        if kinds is not None:
            candidates = candidates[kinds == kinds[np.searchsorted(candidates, index)]]
        draws = Draws.keyed(self.stream.seed, self.epoch, Topic.STAND_IN, index)
        for candidate in candidates[draws.integers(len(candidates), _TRIES)[0]].tolist():
            if candidate not in self.bad:
                return int(candidate)
        name, why = self.bad[index]
        raise SampleError(f"{name}: {why}. No sound sample of its kind was found to stand in for it.")
