"""What workers make, and what they tell trainers about a stream. Both travel through shared memory."""

from dataclasses import dataclass, field
from typing import Any

from prefetch.batch import Batch
from prefetch.masks import PackedMasks
from prefetch.orders import Batching, Order
from prefetch.plan import Schedule, Tail


@dataclass
class Shard:
    value: Any  # a Batch, or what a `python` source's collate function returned
    samples: int
    masks: list[PackedMasks] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # to be shown as warnings
    bad_samples: dict[str, str] = field(default_factory=dict)  # what was substituted, and why
    counts: dict[str, float] = field(default_factory=dict)

    def unpack(self) -> Any:
        if isinstance(self.value, Batch):
            for target, masks in zip(self.value.targets, self.masks, strict=False):
                target["masks"] = masks.unpack()
        return self.value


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
    settings: dict[str, Any]  # all that decides the bytes, by dotted key, without paths
    data_hash: str
    notes: list[str]

    def schedule(self, world_size: int) -> Schedule:
        return Schedule.checked(self.name, self.order, self.length, Batching(self.batch_size, world_size), self.tail)
