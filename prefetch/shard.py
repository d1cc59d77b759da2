"""What workers make, and what they tell trainers about a stream. Both travel through shared memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prefetch.arrays import Array
from prefetch.batch import Batch
from prefetch.inputs import Inputs
from prefetch.masks import PackedMasks
from prefetch.orders import Batching, Order
from prefetch.plan import Schedule, Tail
from prefetch.settings import Output


@dataclass(frozen=True)
class Tally:
    """How often a source met one kind of oddity, such as a file that is no image."""

    count: int
    first: str
    is_warning: bool


class Lease(NamedTuple):
    slot: int
    generation: int
    memory: Array


@dataclass
class Shard:
    value: Any  # a Batch, or what a `python` source's collate function returned
    samples: int
    masks: list[PackedMasks] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # to be shown as warnings
    bad_samples: dict[str, str] = field(default_factory=dict)  # what was substituted, and why
    variables: list[str] = field(default_factory=list)  # of the environment, that the worker has read so far
    lease: Lease | None = None  # set in the trainer, if the arrays lie in a lasting mapping of a slot

    def unpack(self) -> Any:
        if isinstance(self.value, Batch):
            for target, masks in zip(self.value.targets, self.masks, strict=False):
                target["masks"] = masks.unpack()
        return self.value


class Inspection(NamedTuple):
    """What `prefetchd check` finds in some samples."""

    labels: Counter[int]
    errors: dict[str, str]  # by file
    dropped_boxes: dict[str, int]
    contents: dict[bytes, str]  # a name for each hash of a sample's pixels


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
    image_shape: tuple[int, int, int] | None
    output: Output
    normalization: tuple[list[float], list[float]]  # each output channel's mean and deviation, in units of 0 to 1
    settings: dict[str, Any]  # all that decides the bytes, by dotted key, without paths
    data_hash: str
    inputs: Inputs  # all that the index was built from
    pinned: Inputs  # those that must not change while it is in use
    tallies: dict[str, Tally]
    notes: list[str]
    freezes_draws: bool = False  # whether the cache holds results of random code

    def identity(self) -> dict[str, Any]:
        """Equal for two streams that give the same batches."""
        return self.settings | {"data.samples": self.samples, "data.hash": self.data_hash}

    def schedule(self, world_size: int) -> Schedule:
        return Schedule.checked(self.name, self.order, self.length, Batching(self.batch_size, world_size), self.tail)


@dataclass(frozen=True)
class Catalogue:
    streams: dict[str, StreamInfo]
    facts: dict[str, str]  # what a remote worker has to match
