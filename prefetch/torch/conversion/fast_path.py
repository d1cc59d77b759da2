"""Makes a converted loader's batches: a pipeline of ours, whose result is put into the structure that it had before."""

import copy
import os
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import default_collate

from prefetch.config.loading import load_config
from prefetch.config.streams import Config
from prefetch.errors import DataWarning
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.shard.batch import Batch
from prefetch.shard.unfinished import Offload
from prefetch.system.inputs import Surroundings
from prefetch.system.pickling import Pickled
from prefetch.system.terminal import printable
from prefetch.torch.conversion.chain import Reading, called, like
from prefetch.torch.conversion.datasets import Known, UnknownDatasetError
from prefetch.workers.assembly.collating import collated
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.index.census import Census
from prefetch.workers.index.table import Table
from prefetch.workers.indexing.build import build_index
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.checked_jpegs import memory_for_forks
from prefetch.workers.storage.files import ReadRows


class _Arrays(BuiltInSource, frozen=True, kw_only=True):
    """Images that this process holds."""

    table: Any

    @property
    def saves_its_index(self) -> bool:
        return False

    def origin(self) -> str:
        return "The dataset"

    def stated(self) -> dict[str, str]:
        return {"type": "arrays"}

    def scan(self, census: Census) -> Table:
        return self.table  # type: ignore[no-any-return]

    def row_reader(self, table: Table) -> ReadRows:
        """CIFAR holds a transposed view, of which `take` would copy all."""
        return lambda indices: np.ascontiguousarray(self.table.pixels[indices])


class BatchMaker:
    """A stream's batch for any indices, made in the calling process. Its draws follow from `random`."""

    def __init__(self, config: Config, stream: str) -> None:
        index = build_index(config, Surroundings.here(), Recorder(), [stream])[stream]
        self.info, self._stream, self._index = index.info, config.streams[stream], index
        self._pipelines = {os.getpid(): Pipeline(self._stream, index, Recorder())}
        memory_for_forks()  # now, so that the workers share it, and it outlasts them

    def __call__(self, keys: list[Any], memory: Memory, offload: Offload | None = None) -> Batch:
        indices = [int(key) % self.info.samples if key < 0 else int(key) for key in keys]
        want = Want(random.getrandbits(62), 0, indices, offload=offload)
        if os.getpid() not in self._pipelines:  # a fork lacks the threads with which its parent reads ahead
            self._pipelines[os.getpid()] = Pipeline(self._stream, self._index, Recorder())
        shard = self._pipelines[os.getpid()].make_shard(want, 0, 1, memory)
        for note in shard.notes:
            warnings.warn(printable(note), DataWarning, stacklevel=1)
        batch: Batch = shard.unpack()
        batch._set_legend(self.info.legend())
        return batch


def _config(known: Known, reading: Reading) -> Config:
    own_code = {"type": "python", "moves_pixels": True}  # nobody maps back, so its results need no inspection
    steps = [own_code | {"function": Pickled.held(one)} if callable(one) else one for one in reading.transforms]
    source = {"type": "python", "factory": Pickled.held(known), "exif": "ignore", "alpha": "ignore"}  # as in Pillow
    config = load_config(
        {"streams": {"train": {"source": source, "batch_size": 1, "transforms": steps, "output": reading.output}}}
    )
    if known.kind == "arrays":
        pixels, labels = known.arrays()
        table = Table(
            len(labels), labels=labels, pixels=pixels, sizes=np.broadcast_to(pixels.shape[2:0:-1], (len(labels), 2))
        )
        arrays = _Arrays(table=table, alpha="ignore")
        config.streams["train"] = msgspec.structs.replace(config.streams["train"], source=arrays)
    return config


@dataclass
class FastPath:
    known: Known
    reading: Reading
    collate: Callable[[list[Any]], Any]
    offload: Offload | None = None

    def __post_init__(self) -> None:
        self._make = BatchMaker(_config(self.known, self.reading), "train")

    @property
    def is_plain(self) -> bool:
        """Whether our stack of images is the batch's, so that no code of the user's sees a finished sample."""
        is_stacked = self.collate is default_collate and isinstance(self.reading.example, torch.Tensor)
        return is_stacked and not self.reading.rest and self.known.kind != "coco" and not self.known.target_transform

    def __call__(self, keys: list[Any], memory: Memory) -> Any:
        batch = self._make(keys, memory, self.offload) if self.is_plain else self._make(keys, Memory())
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
        is_planar = self.reading.output["layout"] == "CHW"
        pixels = (
            batch.images[row, :, :height, :width].transpose(1, 2, 0)
            if is_planar
            else batch.images[row, :height, :width]
        )
        image = like(self.reading.example, pixels)
        if self.known.kind == "coco":
            target = self._target(batch, row)
            for step in self.reading.rest:
                image, target = step(image, target)
            return image, target
        for step in self.reading.rest:
            image = called(step, image)
        assert batch.labels is not None
        return image, (self.known.target_transform or int)(int(batch.labels[row]))

    def _target(self, batch: Batch, row: int) -> dict[str, Any]:
        from torchvision import tv_tensors

        target: dict[str, Any] = {}
        for name, example in self.reading.target.items():
            value = batch.ids[row] if name == "image_id" else torch.from_numpy(batch.targets[row][name])
            if isinstance(example, tv_tensors.BoundingBoxes):
                value = tv_tensors.BoundingBoxes(value, format="XYXY", canvas_size=tuple(batch.sizes[row].tolist()))
            target[name] = tv_tensors.Mask(value) if isinstance(example, tv_tensors.Mask) else value
        return target


def first_sample(known: Known) -> tuple[Any, Any]:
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
