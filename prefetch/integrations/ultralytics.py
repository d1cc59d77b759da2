"""Ultralytics' trainers with our loaders: `YOLO(...).train(data="data.yaml", trainer=DetectionTrainer)`.

Ultralytics still reads the labels and validates in its own way, so its options and its metrics keep their meaning.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from ultralytics.models.yolo import classify, detect, obb, pose, segment
from ultralytics.utils import LOGGER

from prefetch import Batch, Config, Loader, Runtime, Stream, orders
from prefetch.integrations.ultralytics_tasks import Classes, Objects
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.contents import Shard
from prefetch.shard.unfinished import Offload
from prefetch.torch import DataLoader
from prefetch.torch.batch import with_tensors
from prefetch.torch.device_stage import OnDevice, Shards, pinned_ahead
from prefetch.torch.offload.painting import Finish
from prefetch.trainer.feed import Feed

__all__ = ["ClassificationTrainer", "DetectionTrainer", "OBBTrainer", "PoseTrainer", "SegmentationTrainer"]


def _task(args: Any, dataset: Any) -> Objects | Classes:
    return Classes(args, dataset) if args.task == "classify" else Objects(args, dataset)


def _gpu_count(trainer: Any) -> int:
    return torch.cuda.device_count() if torch.device(trainer.device).type == "cuda" else 0


def _worker_count(trainer: Any, wanted: int, batches: int) -> int:
    """For one rank, within Ultralytics' limits: its share of the cores, and no more workers than batches."""
    return min(wanted, (os.cpu_count() or 1) // max(_gpu_count(trainer), 1), batches if batches > 1 else 0)


class _Offloading(Loader[Any]):
    """Puts each batch into Ultralytics' form while its targets are on the host, and then finishes it on the device."""

    def __init__(self, config: Config, world_size: int, form: Callable[[Batch], Any], on_device: OnDevice) -> None:
        self._form, self._on_device = form, on_device
        super().__init__(config, world_size=world_size)

    def _shards(self, feed: Feed, requests: Iterator[ShardRequest]) -> Shards:
        def formed(shard: Shard) -> Shard:
            return replace(shard, value=self._form(shard.unpack()), masks={}, views={})

        def ask(requests: Iterable[ShardRequest]) -> Shards:
            with closing(feed.shards(requests)) as shards:
                yield from map(formed, shards)

        return self._on_device.shards(ask, requests)


class _TrainingLoader:
    """It has what Ultralytics' trainer asks of a loader."""

    def __init__(self, trainer: Any, dataset: Any, batch_size: int) -> None:
        self.dataset, self.batch_size, self._task = dataset, batch_size, _task(trainer.args, dataset)
        self.drop_last = bool(trainer.args.compile)
        self.sampler = _Sampler(-(-len(dataset) // max(trainer.world_size, 1)))
        self.num_workers = _worker_count(trainer, trainer.args.workers, -(-len(self.sampler) // batch_size))
        self._trainer, finish = trainer, Finish.checked(trainer.offload, None, False)
        self._on_device = OnDevice(trainer.device, finish) if finish.offload else None
        self.open(mixes=True)

    def open(self, mixes: bool) -> None:
        args, ranks = self._trainer.args, max(self._trainer.world_size, 1)
        stream = Stream(
            self._task.source(),
            self.batch_size * ranks,
            seed=args.seed,
            order=orders.Shuffle(),
            tail="drop" if self.drop_last else "pad" if ranks > 1 else "short",  # no rank may be left without a sample
            transforms=self._task.transforms(mixes),
            output=self._task.output,
        )
        config = Config({"train": stream}, Runtime(self.num_workers * ranks), "ultralytics")
        self._loader: Loader[Any]
        if self._on_device:
            self._loader = _Offloading(config, ranks, self._formatted, self._on_device)
        else:
            self._loader = Loader(config, world_size=ranks)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A generator, since ranks above 0 make their iterator before they close the mosaic."""
        self._loader.set_epoch(getattr(self._trainer, "epoch", 0))
        if self._on_device:
            yield from self._loader
        else:
            batches = map(self._formatted, self._loader)
            yield from pinned_ahead(batches) if _gpu_count(self._trainer) else batches

    def reset(self) -> None:
        """Nothing is left over from before a change, since `open` makes a new Loader."""

    def close(self) -> None:
        self._loader.close()

    def _formatted(self, batch: Batch) -> dict[str, Any]:
        return dict(with_tensors(self._task.formatted(batch), lambda same: same))


class _Sampler:
    def __init__(self, samples: int) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return self._samples

    def set_epoch(self, epoch: int) -> None:
        """The loader asks the trainer for its epoch."""


class _WithOurLoaders:
    offload: Offload | None = None  # a subclass may set it

    def get_dataloader(self: Any, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Any:
        their_loader, workers = super().get_dataloader, self.args.workers  # type: ignore[misc]
        self.args.workers = 0  # so that it starts no process. It only provides the dataset and the sampler.
        try:
            theirs = their_loader(dataset_path, batch_size, rank, mode)
        finally:
            self.args.workers = workers
        if mode != "train":
            return DataLoader(
                theirs.dataset,
                theirs.batch_size,
                sampler=theirs.sampler,
                collate_fn=theirs.collate_fn,
                num_workers=_worker_count(self, workers if self.args.task == "classify" else 2 * workers, len(theirs)),
                pin_memory=bool(_gpu_count(self)),
            )
        if names := [name for name, is_set in _task(self.args, theirs.dataset).not_honoured().items() if is_set]:
            LOGGER.warning(f"prefetchd cannot honour {' and '.join(names)}, so Ultralytics' own loader is used.")
            return their_loader(dataset_path, batch_size, rank, mode)
        return _TrainingLoader(self, theirs.dataset, theirs.batch_size)

    def _close_dataloader_mosaic(self: Any) -> None:
        super()._close_dataloader_mosaic()  # type: ignore[misc]
        if isinstance(self.train_loader, _TrainingLoader):
            self.train_loader.open(mixes=False)


class DetectionTrainer(_WithOurLoaders, detect.DetectionTrainer):  # type: ignore[misc]
    """For boxes."""


class SegmentationTrainer(_WithOurLoaders, segment.SegmentationTrainer):  # type: ignore[misc]
    """For instance masks."""


class PoseTrainer(_WithOurLoaders, pose.PoseTrainer):  # type: ignore[misc]
    """For keypoints."""


class OBBTrainer(_WithOurLoaders, obb.OBBTrainer):  # type: ignore[misc]
    """For oriented boxes."""


class ClassificationTrainer(_WithOurLoaders, classify.ClassificationTrainer):  # type: ignore[misc]
    """For one class an image."""
