"""What the indexer tells trainers about a stream."""

from dataclasses import dataclass
from typing import Any

from prefetch.config.sections import Output
from prefetch.sampling.orders import Batching, Order
from prefetch.sampling.plan import Schedule, Tail
from prefetch.shard.legend import Legend
from prefetch.system.inputs import Inputs


@dataclass(frozen=True)
class Tally:
    """How often a source met one kind of oddity, such as a file that is no image."""

    count: int
    first: str
    is_warning: bool


@dataclass(frozen=True)
class StreamInfo:
    name: str
    samples: int
    order: Order
    length: int  # what `order.length` gave
    batch_size: int
    tail: Tail
    error_budget: int
    classes: list[Any]  # by label
    category_ids: list[Any]  # the dataset's own id for each label
    image_shape: tuple[int, ...] | None
    output: Output  # with band numbers in place of `all`
    normalization: tuple[list[float], list[float]]  # each output channel's mean and deviation, in units of 0 to 1
    settings: dict[str, Any]  # all that decides the bytes, by dotted key, without paths
    data_hash: str
    inputs: Inputs  # all that the index was built from
    listed_at: float  # on the monotonic clock, before any of them was looked at
    pinned: Inputs  # those that must not change while it is in use
    tallies: dict[str, Tally]
    notes: list[str]
    summary: str  # the source, the order and the transforms, for people
    gives_batches: bool  # False if the user's dataset may give something else
    is_deep: bool = False  # whether its images were seen to be more than grey or RGB of 8 bits
    cheap_starts: frozenset[int] = frozenset()  # of every frame of videos: the steps that begin just after a keyframe
    freezes_draws: bool = False  # whether a cache of the user's results would, so that none are kept
    adopts_old_results: bool = True  # whether those in a cache of format 1 were found to be right

    def identity(self) -> dict[str, Any]:
        """Equal for two streams that give the same batches."""
        return self.settings | {"data.samples": self.samples, "data.hash": self.data_hash}

    def legend(self) -> Legend:
        return Legend(self.output, self.normalization, self.classes, self.is_deep)

    def schedule(self, world_size: int) -> Schedule:
        return Schedule.checked(self.name, self.order, self.length, Batching(self.batch_size, world_size), self.tail)


@dataclass(frozen=True)
class Catalogue:
    streams: dict[str, StreamInfo]
    facts: dict[str, str]  # what a remote worker has to match
