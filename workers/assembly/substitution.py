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
        table, population, order = self.index.table, self.index.population, self.stream.order
        candidates: Array | range = range(table.count) if table.members is None else table.members
        place = index if table.members is None else int(np.searchsorted(table.members, index))
        if (kinds := order.kind(population)) is not None:
            candidates = table.used()[kinds == kinds[place]]
        elif getattr(order, "window", None) and population.packs is not None:  # from its own pack, which is at hand
            number = np.searchsorted(population.packs, place, side="right")
            start, stop = population.packs[number - 1 : number + 1]
            candidates = candidates[start:stop] if stop - start >= _TRIES else candidates
        draws = Draws.keyed(self.stream.seed, self.epoch, Topic.STAND_IN, index)
        for drawn in draws.integers(len(candidates), _TRIES)[0].tolist():
            if (candidate := int(candidates[drawn])) not in self.bad:
                return candidate
        name, why = self.bad[index]
        raise SampleError(f"{name}: {why}. No sound sample of its kind was found to stand in for it.")
