"""Ultralytics' trainers with our loaders: `YOLO(...).train(data="data.yaml", trainer=DetectionTrainer)`.

Ultralytics still reads the labels and validates in its own way, so its options and its metrics keep their meaning.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ultralytics.data import build_dataloader
from ultralytics.models.yolo import detect, segment
from ultralytics.utils import LOGGER
from ultralytics.utils.torch_utils import torch_distributed_zero_first

from prefetch import Batch, Config, Loader, Output, Runtime, Sample, Source, Stream, orders, sources
from prefetch import transforms as T
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.contents import Shard
from prefetch.shard.unfinished import Offload
from prefetch.system.arrays import Array
from prefetch.torch import DataLoader
from prefetch.torch.batch import with_tensors
from prefetch.torch.device_stage import OnDevice, Shards
from prefetch.torch.offload.painting import Finish
from prefetch.trainer.feed import Feed
from prefetch.workers.targets.box_outlines import BoxOutlines

__all__ = ["DetectionTrainer", "SegmentationTrainer"]

_FILL = 114


class _Labels(Source):
    def __init__(self, labels: list[dict[str, Any]], has_masks: bool, fits_boxes: bool) -> None:
        """With `fits_boxes`, a rotated box is fitted to its polygon even where no masks are wanted."""
        self._labels, self._has_masks, self._fits_boxes = labels, has_masks, fits_boxes

    def _polygons(self, label: dict[str, Any], size: Array) -> list[Array] | None:
        if not (self._has_masks or self._fits_boxes):
            return None
        polygons = [ring * size for ring in label["segments"]]
        return polygons if self._has_masks else BoxOutlines(polygons)

    def samples(self) -> Iterator[Sample]:
        for one in self._labels:
            size = np.array(one["shape"][::-1])
            middle, sides = one["bboxes"][:, :2] * size, one["bboxes"][:, 2:] * size
            yield Sample(
                Path(one["im_file"]).absolute(),
                boxes=np.hstack([middle - sides / 2, middle + sides / 2]),
                labels=one["cls"].ravel().astype(int),
                masks=self._polygons(one, size),
            )


def _extra_steps(dataset: Any) -> tuple[list[Any], bool]:
    """The Albumentations transforms that Ultralytics adds if that is installed, and whether any moves pixels."""
    holders = [
        step for step in dataset.transforms.transforms if type(step).__name__ == "Albumentations" and step.transform
    ]
    return [one for step in holders for one in step.transform.transforms if one.p], any(
        step.contains_spatial for step in holders
    )


def _has_polygons(dataset: Any) -> bool:
    return any(len(one["segments"]) for one in dataset.labels)


def _not_honoured(args: Any, dataset: Any) -> list[str]:
    doubts = {name: getattr(args, name, 0) for name in ("rect", "bgr", "cutmix")} | {
        "copy_paste": args.copy_paste and _has_polygons(dataset),
        "augmentations": _extra_steps(dataset)[1],
        "channels": dataset.channels != 3,
    }
    return [name for name, is_set in doubts.items() if is_set]


def _transforms(args: Any, dataset: Any, mixes: bool) -> list[Any]:
    turns = {"degrees": args.degrees, "shear": args.shear, "perspective": args.perspective, "translate": args.translate}
    low, high = args.scale if isinstance(args.scale, list | tuple) else (1 - args.scale, 1 + args.scale)
    scale = (max(low, 0.01), high)
    mosaic = [T.Mosaic(dataset.imgsz, scale, recent=min(8 * args.batch, 1000), **turns)]
    alone = [T.Letterbox(dataset.imgsz), T.Affine(scale=scale, fill=_FILL, **turns)]
    chance = args.mosaic * mixes
    steps: list[Any] = mosaic if chance == 1 else [T.OneOf([mosaic, alone], (chance, 1 - chance))] if chance else alone
    steps.append(T.FilterBoxes(2, min_visibility=0.01 if _has_polygons(dataset) else 0.1, max_aspect=100))
    steps += [T.Mixup(32, chance=args.mixup)] * bool(args.mixup * mixes)
    for step in map(copy.deepcopy, _extra_steps(dataset)[0]):
        steps.append(T.Python(step, chance=step.p))
        step.p = 1
    jitter = T.ColorJitter(args.hsv_v, 0, args.hsv_s, min(args.hsv_h, 0.5), "hsv")
    return [*steps, jitter, T.Flip(args.fliplr, args.flipud)]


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
        self.dataset, self.batch_size, self.num_workers = dataset, batch_size, trainer.args.workers
        self.drop_last = bool(trainer.args.compile)
        self.sampler = _Sampler(-(-len(dataset) // max(trainer.world_size, 1)))
        self._trainer, finish = trainer, Finish.checked(trainer.offload, None, False)
        self._on_device = OnDevice(trainer.device, finish) if finish.offload else None
        self.open(mixes=True)

    def open(self, mixes: bool) -> None:
        args, ranks = self._trainer.args, max(self._trainer.world_size, 1)
        fits_boxes = bool(args.degrees or args.shear or args.perspective) and _has_polygons(self.dataset)
        labels = _Labels(self.dataset.labels, self.dataset.use_segments, fits_boxes)
        stream = Stream(
            sources.Python(labels, alpha="ignore"),  # as cv2.imread does
            self.batch_size * ranks,
            seed=args.seed,
            order=orders.Shuffle(),
            tail="drop" if self.drop_last else "pad" if ranks > 1 else "short",  # no rank may be left without a sample
            transforms=_transforms(args, self.dataset, mixes),
            output=Output("uint8"),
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
        yield from self._loader if self._on_device else map(self._formatted, self._loader)

    def reset(self) -> None:
        """Nothing is left over from before a change, since `open` makes a new Loader."""

    def close(self) -> None:
        self._loader.close()

    def _formatted(self, batch: Batch) -> dict[str, Any]:
        targets, side = batch.targets, self.dataset.imgsz
        result: dict[str, Any] = {"img": batch.images}
        if self.dataset.use_segments:
            targets, masks, classes = zip(*map(self._with_small_masks, targets), strict=True)
            result |= {"masks": np.concatenate(masks), "sem_masks": np.stack(classes)}
        boxes, labels = (np.concatenate([target[name] for target in targets]) for name in ("boxes", "labels"))
        result |= {
            "cls": labels[:, None].astype(np.float32),
            "bboxes": np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / side,
            "batch_idx": np.repeat(
                np.arange(len(batch), dtype=np.float32), [len(target["boxes"]) for target in targets]
            ),
        }
        names = {
            "im_file": batch.names,
            "ori_shape": batch.original_sizes.tolist(),
            "resized_shape": batch.sizes.tolist(),
        }
        return {name: with_tensors(array, lambda same: same) for name, array in result.items()} | names

    def _with_small_masks(self, target: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
        """The objects from the largest down, their masks as the loss takes them, and the class at each pixel."""
        ratio, side = self._trainer.args.mask_ratio, self.dataset.imgsz // self._trainer.args.mask_ratio
        masks = np.ascontiguousarray(target["masks"][:, ratio // 2 :: ratio, ratio // 2 :: ratio][:, :side, :side])
        order = np.argsort(-np.count_nonzero(masks, axis=(1, 2)), kind="stable")
        owners = np.zeros((side, side), np.int32)  # from 1, with the smallest on top
        for number, row in enumerate(order.tolist(), 1):
            owners[masks[row] > 0] = number
        classes = np.append(0, target["labels"][order]).astype(np.float32)[owners]
        ordered = {name: target[name][order] for name in ("boxes", "labels")}
        return ordered, owners[None] if self._trainer.args.overlap_mask else masks[order], classes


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
        with torch_distributed_zero_first(rank):  # so that one rank writes the cache of the labels
            dataset = self.build_dataset(dataset_path, mode, batch_size)
        if mode != "train":
            theirs = build_dataloader(dataset, batch_size, 0, shuffle=False, rank=rank)
            options = {"sampler": theirs.sampler, "collate_fn": dataset.collate_fn, "num_workers": self.args.workers}
            return DataLoader(dataset, theirs.batch_size, **options)
        if names := _not_honoured(self.args, dataset):
            LOGGER.warning(f"prefetchd cannot honour {' and '.join(names)}, so Ultralytics' own loader is used.")
            return super().get_dataloader(dataset_path, batch_size, rank, mode)  # type: ignore[misc]
        return _TrainingLoader(self, dataset, min(batch_size, len(dataset)))

    def _close_dataloader_mosaic(self: Any) -> None:
        super()._close_dataloader_mosaic()  # type: ignore[misc]
        if isinstance(self.train_loader, _TrainingLoader):
            self.train_loader.open(mixes=False)


class DetectionTrainer(_WithOurLoaders, detect.DetectionTrainer):  # type: ignore[misc]
    """For boxes."""


class SegmentationTrainer(_WithOurLoaders, segment.SegmentationTrainer):  # type: ignore[misc]
    """For instance masks."""
