"""Orders for re-identification and metric learning, where a sample's label is its identity."""

from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.sampling.orders import Batching, Order, Population
from prefetch.system.arrays import Array


class _Shuffled:
    """Each identity's samples, in a random order that repeats once they are used up."""

    def __init__(self, population: Population, draws: Draws) -> None:
        identity, self._counts = population.identities
        samples = draws.permutation(population.count)
        self._samples = samples[np.argsort(identity[samples], kind="stable")]
        self._starts = np.cumsum(self._counts) - self._counts

    def pick(self, identities: Array, places: Array) -> Array:
        return np.asarray(self._samples[self._starts[identities] + places % self._counts[identities]])


class _ByIdentity(Order, frozen=True):
    needs_labels: ClassVar[bool] = True

    def kind(self, population: Population) -> Array | None:
        return population.labels


class Identity(_ByIdentity, frozen=True, tag="identity"):
    """Each step holds distinct identities, with `instances` images of each side by side."""

    instances: Annotated[int, Meta(ge=1)] = 4
    pair_tables: bool = False

    def check(self, shard_size: int) -> None:
        if shard_size % self.instances:
            raise ValueError(
                f"a rank's shard has {shard_size} samples, which is no multiple of instances ({self.instances}). "
                "Change batch_size or instances"
            )

    def _turns(self, population: Population, batch_size: int) -> tuple[Array, int]:
        """In how many steps each identity can appear, and the most steps that these turns can fill."""
        self.check(batch_size)
        turns = -(-population.identities[1] // self.instances)
        seats = batch_size // self.instances
        if len(turns) < seats:
            raise ValueError(
                f"a step of {batch_size} samples needs {seats} identities, and the source has {len(turns)}. "
                "Lower batch_size or raise instances"
            )
        steps = int(turns.sum()) // seats
        while (fillable := int(np.minimum(turns, steps).sum()) // seats) < steps:
            steps = fillable
        return np.minimum(turns, steps), steps

    def length(self, population: Population, batch_size: int) -> int:
        return self._turns(population, batch_size)[1] * batch_size

    def arrange(self, population: Population, batching: Batching, draws: Draws, lead: int) -> Array:
        turns, steps = self._turns(population, batching.batch_size)
        seats = batching.batch_size // self.instances
        queue = draws.child(0).permutation(len(turns))
        who = np.repeat(queue, turns[queue])
        turn = np.arange(len(who)) - np.repeat(np.cumsum(turns[queue]) - turns[queue], turns[queue])

        # Each seat takes the next `steps` turns of the queue and spreads them over the steps. Only the identity at
        # its head can also hold the seat before, so only that one has to avoid some steps.
        seated = np.empty((steps, seats), np.int64)
        for seat in range(seats):
            mine = np.arange(seat * steps, (seat + 1) * steps)
            when = draws.child(1).child(seat).permutation(steps)
            if seat:
                head = who[mine[0]]
                free = np.flatnonzero(who[seated[when, seat - 1]] != head)[: np.count_nonzero(who[mine] == head)]
                when = np.concatenate([when[free], np.delete(when, free)])
            seated[when, seat] = mine
        places = turn[seated][..., None] * self.instances + np.arange(self.instances)
        return _Shuffled(population, draws.child(2)).pick(who[seated][..., None], places).ravel()

    def tables(self, labels: Array, draws: Draws) -> dict[str, Array]:
        if not self.pair_tables:
            return {}
        same = labels[:, None] == labels
        return {
            "positive_pairs": np.argwhere(same & ~np.eye(len(labels), dtype=bool)),
            "negative_pairs": np.argwhere(~same),
        }


class _Anchored(_ByIdentity, frozen=True):
    """The first half of a shard shows its anchor identity, the second half others. Each identity anchors once."""

    follows_world_size: ClassVar[bool] = True

    def check(self, shard_size: int) -> None:
        if shard_size < 4 or shard_size % 2:
            raise ValueError(f"a rank's shard has {shard_size} samples, and this order needs an even number from 4")

    def length(self, population: Population, batch_size: int) -> int:
        identities = len(population.identities[1])
        if identities < 2:
            raise ValueError(f"this order needs at least 2 identities, and the source has {identities}")
        return identities

    def arrange(self, population: Population, batching: Batching, draws: Draws, lead: int) -> Array:
        identities, half = len(population.identities[1]), batching.shard_size // 2
        anchors = draws.child(0).permutation(identities)[:, None]
        # The others are the identities that follow the anchor in a second shuffle: distinct while there are enough.
        ring = draws.child(1).permutation(identities)
        others = ring[(np.argsort(ring)[anchors] + 1 + np.arange(half) % (identities - 1)) % identities]
        places = draws.child(2).child(anchors[:, 0]).integers(population.count, half)
        samples = _Shuffled(population, draws.child(3))
        return np.hstack([samples.pick(anchors, np.arange(half)), samples.pick(others, places)]).ravel()


class Pairs(_Anchored, frozen=True, tag="pairs"):
    def tables(self, labels: Array, draws: Draws) -> dict[str, Array]:
        """Rows of (i, j, same): every pair of the anchor's images, and as many pairs of one of them with another."""
        half = len(labels) // 2
        first, second = np.triu_indices(half, 1)
        anchor, other = np.divmod(draws.child(0).permutation(half * half)[: len(first)], max(half, 1))
        same = np.arange(2 * len(first)) < len(first)
        rows = np.column_stack([np.concatenate([first, anchor]), np.concatenate([second, half + other]), same])
        return {"pairs": rows[draws.child(1).permutation(len(rows))]}


class Triplets(_Anchored, frozen=True, tag="triplets"):
    def tables(self, labels: Array, draws: Draws) -> dict[str, Array]:
        """Rows of (anchor, positive, negative): every ordered pair of the anchor's images, with a random negative."""
        half = len(labels) // 2
        pairs = np.argwhere(~np.eye(half, dtype=bool))
        rows = np.column_stack([pairs, half + draws.child(0).integers(half, len(pairs))[0]])
        return {"triplets": rows[draws.child(1).permutation(len(rows))]}
