"""A converted loader's stream, and the way from its batches back to the structure that the loader gave before."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import default_collate

from prefetch.config.loading import load_config
from prefetch.config.streams import Config
from prefetch.ipc.serialize import Memory
from prefetch.shard.batch import Batch
from prefetch.shard.unfinished import Offload
from prefetch.system.pickling import Pickled
from prefetch.torch.conversion.chain import Translation, called, like
from prefetch.torch.conversion.datasets import KnownDataset, UnknownDatasetError
from prefetch.torch.sampled_stream import SampledStream
from prefetch.trainer.data_warnings import DataWarnings
from prefetch.workers.assembly.collating import collated
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.inherited import Collation
from prefetch.workers.storage.files import ReadRows


class _Arrays(BuiltInSource, frozen=True, kw_only=True):
    """Images that the trainer holds. They are not in the table, which is copied for the workers."""

    pixels: Any
    labels: Any

    @property
    def saves_its_index(self) -> bool:
        return False

    def origin(self) -> str:
        return "The dataset"

    def stated(self) -> dict[str, str]:
        return {"type": "arrays"}

    def scan(self, scan_log: ScanLog) -> Table:
        count = len(self.labels)
        return Table(count, labels=self.labels, sizes=np.broadcast_to(self.pixels.shape[2:0:-1], (count, 2)))

    def row_reader(self, table: Table) -> ReadRows:
        """CIFAR holds a transposed view, of which `take` would copy all."""
        return lambda indices: np.ascontiguousarray(self.pixels[indices])


def _config(known: KnownDataset, translation: Translation) -> Config:
    user_code = {"type": "python", "moves_pixels": True}  # nobody maps back, so its results need no inspection
    steps = [user_code | {"function": Pickled.held(one)} if callable(one) else one for one in translation.transforms]
    source = {"type": "python", "factory": Pickled.held(known), "exif": "ignore", "alpha": "ignore"}  # as in Pillow
    config = load_config(
        {"streams": {"train": {"source": source, "batch_size": 1, "transforms": steps, "output": translation.output}}}
    )
    if known.kind == "arrays":
        pixels, labels = known.arrays()
        arrays = _Arrays(pixels=pixels, labels=labels, alpha="ignore")
        config.streams["train"] = msgspec.structs.replace(config.streams["train"], source=arrays)
    return config


@dataclass
class FastPath:
    """A known dataset, the translation of its transforms, and the loader's collate function."""

    known: KnownDataset
    translation: Translation
    collate: Callable[[list[Any]], Any]
    offload: Offload | None = None

    def sampled_stream(self, warnings: DataWarnings) -> SampledStream:
        sampled_stream = SampledStream.for_stream(_config(self.known, self.translation), "train", warnings)
        collation = Collation(self._collated, keeps_images=self.is_plain)
        return replace(sampled_stream, collation=collation, offload=self.offload if self.is_plain else None)

    @property
    def is_plain(self) -> bool:
        """Whether our stack of images is the batch's, so that no code of the user's sees a finished sample."""
        is_stacked = self.collate is default_collate and isinstance(self.translation.example, torch.Tensor)
        has_later_steps = self.translation.rest or self.known.target_transform
        return is_stacked and not has_later_steps and self.known.kind != "coco"

    def _collated(self, batch: Batch, memory: Memory) -> Any:
        if self.is_plain and (batch.sizes == batch.sizes[0]).all():
            return [
                batch.images if self.offload else torch.from_numpy(batch.images),
                torch.from_numpy(np.asarray(batch.labels)),
            ]
        if self.is_plain and self.offload:
            raise RuntimeError(
                f"a batch needs images of one size, and these are {np.unique(batch.sizes, axis=0).tolist()}"
            )
        return collated([self._sample(batch, row) for row in range(len(batch))], self.collate, memory)

    def _sample(self, batch: Batch, row: int) -> tuple[Any, Any]:
        height, width = batch.sizes[row].tolist()
        is_planar = self.translation.output["layout"] == "CHW"
        pixels = (
            batch.images[row, :, :height, :width].transpose(1, 2, 0)
            if is_planar
            else batch.images[row, :height, :width]
        )
        image = like(self.translation.example, pixels)
        if self.known.kind == "coco":
            target = self._target(batch, row)
            for step in self.translation.rest:
                image, target = step(image, target)
            return image, target
        for step in self.translation.rest:
            image = called(step, image)
        assert batch.labels is not None
        return image, (self.known.target_transform or int)(int(batch.labels[row]))

    def _target(self, batch: Batch, row: int) -> dict[str, Any]:
        from torchvision import tv_tensors

        target: dict[str, Any] = {}
        for name, example in self.translation.target.items():
            value = batch.ids[row] if name == "image_id" else torch.from_numpy(batch.targets[row][name])
            if isinstance(example, tv_tensors.BoundingBoxes):
                value = tv_tensors.BoundingBoxes(value, format="XYXY", canvas_size=tuple(batch.sizes[row].tolist()))
            target[name] = tv_tensors.Mask(value) if isinstance(example, tv_tensors.Mask) else value
        return target


def first_sample(known: KnownDataset) -> tuple[Any, Any]:
    """One sample as the dataset's transform gets it. For detection it is one with objects."""
    for index in range(len(known)):
        leaf, place = known.locate(index)
        if known.kind != "coco":
            bare = copy.copy(leaf)
            bare.transform = bare.target_transform = None
            return bare[place][0], None
        if leaf.coco.imgToAnns[leaf.ids[place]]:
            return leaf._wrapper(place, leaf._dataset[place])  # type: ignore[no-any-return]
    raise UnknownDatasetError("it has no sample with an object" if len(known) else "it is empty")
