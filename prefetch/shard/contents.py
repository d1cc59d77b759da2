"""A shard on its way from a worker to a trainer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from prefetch.shard.batch import Batch
from prefetch.shard.masks import PackedMasks
from prefetch.system.arrays import Array


class Lease(NamedTuple):
    slot: int
    generation: int
    memory: Array


@dataclass
class Shard:
    value: Any  # a Batch, or what a `python` source's collate function returned
    samples: int
    masks: dict[int, PackedMasks] = field(default_factory=dict)  # by row
    notes: list[str] = field(default_factory=list)  # to be shown as warnings
    bad_samples: dict[str, str] = field(default_factory=dict)  # what was substituted, and why
    variables: list[str] = field(default_factory=list)  # of the environment, that the worker has read so far
    views: dict[str, list["Shard"]] = field(default_factory=dict)  # but for the very first, which is this one
    lease: Lease | None = None  # set in the trainer, if the arrays lie in a lasting mapping of a slot

    def unpack(self) -> Any:
        if isinstance(self.value, Batch):
            for row, masks in self.masks.items():
                self.value.targets[row]["masks"] = masks.unpack()
            if self.views:
                views = {name: [shard.unpack() for shard in shards] for name, shards in self.views.items()}
                next(iter(views.values())).insert(0, self.value)
                return replace(self.value, views=views)
        return self.value

    def unpacked(self) -> "Shard":
        return replace(self, value=self.unpack(), masks={}, views={}) if self.masks or self.views else self


class Inspection(NamedTuple):
    """What `prefetchd check` finds in some samples."""

    labels: Counter[int]
    errors: dict[str, str]  # by file
    dropped_boxes: dict[str, int]
    contents: dict[bytes, str]  # a name for each hash of a sample's pixels
    map_pixels: Counter[tuple[str, int]]  # by map and label
    bands: dict[int, tuple[float, float]]  # the lowest and the highest stored number of each


def widen(ranges: dict[int, tuple[float, float]], more: Mapping[int, tuple[float, float]]) -> None:
    """Each range comes to include the further one of its band."""
    for band, (low, high) in more.items():
        known_low, known_high = ranges.get(band, (low, high))
        ranges[band] = min(low, known_low), max(high, known_high)
