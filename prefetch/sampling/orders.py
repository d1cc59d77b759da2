"""Orders: which sample stands at each position of an epoch.

An order sees only a `Population`, and numbers samples by their place in it. Its epochs all have one length.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
import psutil
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.sampling.pieces import Pieces
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance, Count, Given, Settings, default

_PIECE = 1 << 16
_BYTES_A_POSITION = 40  # while a weighted epoch is arranged


@dataclass(frozen=True)
class Population:
    """What an order may know about the samples."""

    count: int
    labels: Array | None = None  # (count,)
    portrait: Array | None = None  # (count,) bool
    object_classes: Array | None = None  # (2, objects): each object's sample and its class
    packs: Array | None = None  # (packs + 1,): where the samples of each tar or row group start, and the last end
    groups: Array | None = None  # (count,) each sample's place among `group_names`, for an order that has a `column`
    group_names: tuple[str, ...] = ()

    @cached_property
    def identities(self) -> tuple[Array, Array]:
        """Each sample's identity, numbered from 0, and each identity's number of samples."""
        if self.labels is None:
            raise ValueError("this order needs a label for each image, and the source has none")
        _, identity, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        return identity, counts


@dataclass(frozen=True)
class Batching:
    batch_size: int
    world_size: int = 1

    @property
    def shard_size(self) -> int:
        return self.batch_size // self.world_size


class Order(Settings, frozen=True, tag_field="type"):
    follows_world_size: ClassVar[bool] = False  # whether another world size gives other steps

    def paired(self, count: int) -> Array:
        """A step's positions, in the order in which they pair up to be mixed."""
        return np.arange(count)

    needs_labels: ClassVar[bool] = False

    @property
    def needs_sizes(self) -> bool:
        return False

    @property
    def column(self) -> str | None:
        """By which the population has to be grouped: `class`, or one of the extras."""
        return None

    def check(self, shard_size: int) -> None:
        """Raises ValueError if shards of this size cannot be made."""

    def length(self, population: Population, batch_size: int) -> int:
        """Positions in an epoch or, if the order follows the world size, shards. Raises ValueError for unfit data."""
        return population.count

    def arrange(self, population: Population, batching: Batching, draws: Draws, lead: int) -> Array | Pieces:
        """The epoch. Its first `lead` positions complete the last step of the epoch before."""
        raise NotImplementedError

    def kind(self, population: Population) -> Array | None:
        """(count,) values that a substitute must share with the sample it replaces."""
        return None

    def tables(self, labels: Array, draws: Draws) -> dict[str, Array]:
        """Index tables into one shard, for `Batch.extras`."""
        return {}


class Sequential(Order, frozen=True, tag="sequential"):
    """The source's own order."""

    def arrange(self, population: Population, batching: Batching, draws: Draws, lead: int) -> Pieces:
        return Pieces(
            [_PIECE] * (population.count // _PIECE + 1),
            lambda n: np.arange(n * _PIECE, min((n + 1) * _PIECE, population.count)),
        )


class Shuffle(Order, frozen=True, tag="shuffle"):
    """A new shuffle each epoch. With `group_by_aspect`, a step is all upright or all wide."""

    group_by_aspect: bool = False
    repeats: Annotated[int, Meta(ge=1, le=1024)] = 1  # copies of each sample, side by side. The epoch gets no longer.
    window: Count | None = None  # shuffles the tars or row groups, and then the samples of that many at a time

    def __post_init__(self) -> None:
        if self.window and (self.group_by_aspect or isinstance(self, RepeatFactor)):
            raise ValueError("window does not go with group_by_aspect or repeat_factor, which shuffle all samples")

    def length(self, population: Population, batch_size: int) -> int:
        if self.window and population.packs is None:
            raise ValueError("window needs a source of tars, or of tables that hold their images")
        return population.count

    @property
    def needs_sizes(self) -> bool:
        return self.group_by_aspect

    def kind(self, population: Population) -> Array | None:
        return population.portrait if self.group_by_aspect else None

    def shuffled(self, population: Population, draws: Draws) -> Pieces:
        if not self.window or population.packs is None:
            return draws.permutation_in_pieces(population.count)
        starts, sizes = population.packs[:-1], np.diff(population.packs)
        # Each window takes the packs that lie side by side in this shuffle.
        windows = np.split(packs := draws.child(0).permutation(len(sizes)), range(self.window, len(packs), self.window))

        def piece(number: int) -> Array:
            samples = np.concatenate([starts[pack] + np.arange(sizes[pack]) for pack in windows[number].tolist()])
            return np.asarray(samples[draws.child(1 + number).permutation(len(samples))])

        return Pieces([sizes[window].sum() for window in windows], piece)

    def arrange(self, population: Population, batching: Batching, draws: Draws, lead: int) -> Array | Pieces:
        pieces, size = self.shuffled(population, draws.child(0)), batching.batch_size
        if self.repeats == 1 and not self.group_by_aspect:
            return pieces
        samples = pieces.whole()
        if self.repeats == 1:
            return self._grouped(samples, population, size, draws, lead)
        is_new = (np.arange(len(samples)) - lead) % size % self.repeats == 0  # copies never reach into the next step
        is_new[0] = True
        distinct = self._grouped(samples, population, -(-size // self.repeats), draws, int(is_new[:lead].sum()))
        return np.asarray(distinct[np.cumsum(is_new) - 1])

    def paired(self, count: int) -> Array:
        """AAABBB becomes ABABAB, so that no sample is mixed with its own copy."""
        places = np.arange(count)
        return np.lexsort((places % self.repeats, places // (2 * self.repeats)))

    def _grouped(self, samples: Array, population: Population, size: int, draws: Draws, lead: int) -> Array:
        portrait = self.kind(population)
        if portrait is None:
            return samples
        rest = samples[lead:]
        groups = [rest[portrait[rest]], rest[~portrait[rest]]]
        whole, remainders = zip(*(np.split(group, [len(group) // size * size]) for group in groups), strict=True)
        steps = np.concatenate(whole).reshape(-1, size)
        return np.concatenate([samples[:lead], steps[draws.child(1).permutation(len(steps))].ravel(), *remainders])


class RepeatFactor(Shuffle, frozen=True, tag="repeat_factor"):
    """Shows an image sqrt(threshold / f) times, where f is the share of images that hold its rarest class (LVIS)."""

    needs_labels: ClassVar[bool] = True

    threshold: Chance = 0.001

    def _factors(self, population: Population) -> Array:
        if population.object_classes is not None:
            samples, classes = np.unique(population.object_classes, axis=1)
        else:
            samples, classes = np.arange(population.count), population.identities[0]
        factors = np.ones(population.count)
        np.maximum.at(factors, samples, np.sqrt(self.threshold * population.count / np.bincount(classes)[classes]))
        return factors

    def length(self, population: Population, batch_size: int) -> int:
        return int(self._factors(population).sum() + 0.5)

    def shuffled(self, population: Population, draws: Draws) -> Pieces:
        # Rounding the running total of a shuffle rounds each factor up or down by chance, and keeps the length fixed.
        factors = self._factors(population)
        samples = draws.child(0).permutation(population.count)
        ends = (np.cumsum(factors[samples]) + 0.5).astype(np.int64)
        ends[-1] = int(factors.sum() + 0.5)
        repeated = np.repeat(samples, np.diff(ends, prepend=0))
        return Pieces.of(repeated[draws.child(1).permutation(len(repeated))])


Weight = Annotated[float, Meta(ge=0, le=1e12)]


class Weighted(Order, frozen=True, tag="weighted"):
    """Gives each class, source or value of a column its share of the epoch. By default the shares are equal."""

    by: str = "class"
    weights: Given[dict[int | str, Weight], Mapping[int | str, float]] = default({})  # the others have 1
    samples: Count | None = None  # an epoch; by default as many as there are

    @property
    def column(self) -> str:
        return self.by

    def kind(self, population: Population) -> Array | None:
        return population.groups

    def _shares(self, population: Population) -> Array:
        names, weights = population.group_names, {str(name): weight for name, weight in self.weights.items()}
        for name in weights.keys() - set(names):
            raise ValueError(
                f"weights names {name!r}, and no sample has that {self.by}. They have {', '.join(names[:20])}"
            )
        shares = np.array([weights.get(name, 1.0) for name in names])
        if not shares.any():
            raise ValueError("all weights are 0")
        return np.asarray(shares / shares.sum())

    def length(self, population: Population, batch_size: int) -> int:
        self._shares(population)
        if self.samples and self.samples > (most := psutil.virtual_memory().total // _BYTES_A_POSITION):
            raise ValueError(
                f"samples is {self.samples:,}, and this machine's memory holds the order of an epoch of at most "
                f"{most:,}. Use shorter epochs, and more of them"
            )
        return self.samples or population.count

    def arrange(self, population: Population, batching: Batching, draws: Draws, lead: int) -> Array:
        """A group goes through a shuffle of its samples, and repeats none before it has shown all."""
        assert population.groups is not None
        length, sizes = self.samples or population.count, np.bincount(population.groups)
        totals = np.cumsum(self._shares(population))
        # One random shift rounds each group's count up or down by chance, and keeps the length fixed.
        ends = np.minimum(totals / totals[-1] * length + draws.child(0).uniform(1)[0], length).astype(np.int64)
        counts = np.diff(ends, prepend=0)
        shuffled = draws.child(1).permutation(population.count)
        by_group = shuffled[np.argsort(population.groups[shuffled], kind="stable")]
        turns = (np.arange(length) - np.repeat(ends - counts, counts)) % np.repeat(sizes, counts)
        return np.asarray(
            by_group[np.repeat(np.cumsum(sizes) - sizes, counts) + turns][draws.child(2).permutation(length)]
        )
