"""Ultralytics' tasks: their labels as our source, their settings as our transforms, and our batch in their form."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from prefetch import Batch, Normalize, Output, Sample, Source, sources
from prefetch import transforms as T
from prefetch.system.arrays import Array
from prefetch.workers.targets.box_outlines import BoxOutlines

_FILL = 114


@dataclass(frozen=True)
class _ObjectLabels(Source):
    labels: list[dict[str, Any]]
    polygons_are: str  # masks, corners, or outlines that rotated boxes are fitted to. Empty if they are not used.

    def samples(self) -> Iterator[Sample]:
        for one in self.labels:
            size = np.array(one["shape"][::-1])
            middle, sides = one["bboxes"][:, :2] * size, one["bboxes"][:, 2:] * size
            polygons = [ring * size for ring in one["segments"]]
            yield Sample(
                Path(one["im_file"]).absolute(),
                boxes=np.hstack([middle - sides / 2, middle + sides / 2]),
                labels=one["cls"].ravel().astype(int),
                masks={"masks": polygons, "outlines": BoxOutlines(polygons)}.get(self.polygons_are),
                keypoints=None if one.get("keypoints") is None else one["keypoints"] * np.append(size, 1),
                corners=list(map(_four_corners, polygons)) if self.polygons_are == "corners" else None,
            )


def _four_corners(polygon: Array) -> Array:
    return polygon if len(polygon) == 4 else cv2.boxPoints(cv2.minAreaRect(polygon.astype(np.float32)))


@dataclass(frozen=True)
class _ClassLabels(Source):
    files_and_labels: list[tuple[str, int]]

    def samples(self) -> Iterator[Sample]:
        return (Sample(Path(file).absolute(), label) for file, label in self.files_and_labels)


class Objects:
    """Detection, segmentation, pose and oriented boxes."""

    output = Output("uint8")

    def __init__(self, args: Any, dataset: Any) -> None:
        self._args, self._dataset = args, dataset
        self._has_polygons = any(len(one["segments"]) for one in dataset.labels)
        self._keypoint_flip = tuple(dataset.data.get("flip_idx") or ()) if dataset.use_keypoints else ()
        # Ultralytics adds some of Albumentations' transforms if that is installed.
        steps = dataset.transforms.transforms
        self._extras = [step for step in steps if type(step).__name__ == "Albumentations" and step.transform]

    def not_honoured(self) -> dict[str, Any]:
        partners = self._keypoint_flip
        return {name: getattr(self._args, name, 0) for name in ("rect", "bgr", "cutmix")} | {
            "copy_paste": self._args.copy_paste and self._has_polygons,
            "augmentations": any(step.contains_spatial for step in self._extras),
            "channels": self._dataset.channels != 3,
            "flip_idx": any(partners[partner] != point for point, partner in enumerate(partners)),
        }

    def source(self) -> sources.Python:
        args, dataset = self._args, self._dataset
        fits_boxes = bool(args.degrees or args.shear or args.perspective) and self._has_polygons
        polygons_are = "masks" if dataset.use_segments else "corners" if dataset.use_obb else "outlines" * fits_boxes
        labels = _ObjectLabels(dataset.labels, polygons_are)
        return sources.Python(labels, alpha="ignore", keypoint_flip=self._keypoint_flip or None)  # as cv2.imread does

    def transforms(self, mixes: bool) -> list[Any]:
        args, side = self._args, self._dataset.imgsz
        moves = {name: getattr(args, name) for name in ("degrees", "shear", "perspective", "translate")}
        low, high = args.scale if isinstance(args.scale, list | tuple) else (1 - args.scale, 1 + args.scale)
        scale, chance = (max(low, 0.01), high), args.mosaic * mixes
        mosaic = [T.Mosaic(side, scale, recent=min(8 * args.batch, 1000), **moves)]
        alone = [T.Letterbox(side), T.Affine(scale=scale, fill=_FILL, **moves)]
        steps: list[Any] = (
            mosaic if chance == 1 else [T.OneOf([mosaic, alone], (chance, 1 - chance))] if chance else alone
        )
        steps.append(T.FilterBoxes(2, min_visibility=0.01 if self._has_polygons else 0.1, max_aspect=100))
        steps += [T.Mixup(32, chance=args.mixup)] * bool(args.mixup * mixes)
        for step in (copy.deepcopy(one) for holder in self._extras for one in holder.transform.transforms if one.p):
            steps.append(T.Python(step, chance=step.p))
            step.p = 1
        steps.append(T.ColorJitter(args.hsv_v, 0, args.hsv_s, min(args.hsv_h, 0.5), "hsv"))
        can_flip = bool(self._keypoint_flip) or not self._dataset.use_keypoints
        return steps + [T.Flip(args.fliplr, args.flipud)] * can_flip

    def formatted(self, batch: Batch) -> dict[str, Any]:
        targets, side = batch.targets, self._dataset.imgsz
        result: dict[str, Any] = {"img": batch.images}
        if self._dataset.use_segments:
            targets, masks, classes = zip(*map(self._with_small_masks, targets), strict=True)
            result |= {"masks": np.concatenate(masks), "sem_masks": np.stack(classes)}

        def joined(name: str) -> Array:
            return np.concatenate([target[name] for target in targets])

        if self._dataset.use_keypoints:
            result["keypoints"] = joined("keypoints") / np.array([side, side, 1], np.float32)
        if self._dataset.use_obb:
            from ultralytics.utils.ops import xyxyxyxy2xywhr  # here, so that workers start without Ultralytics

            boxes = xyxyxyxy2xywhr(joined("corners")).astype(np.float32)
        else:
            start, stop = np.split(joined("boxes"), 2, axis=1)
            boxes = np.hstack([(start + stop) / 2, stop - start])
        boxes[:, :4] /= side
        return result | {
            "cls": joined("labels")[:, None].astype(np.float32),
            "bboxes": boxes,
            "batch_idx": np.arange(len(batch), dtype=np.float32).repeat([len(target["boxes"]) for target in targets]),
            "im_file": batch.names,
            "ori_shape": batch.original_sizes.tolist(),
            "resized_shape": batch.sizes.tolist(),
        }

    def _with_small_masks(self, target: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
        """The objects from the largest down, their masks as the loss takes them, and the class at each pixel."""
        ratio, side = self._args.mask_ratio, self._dataset.imgsz // self._args.mask_ratio
        masks = np.ascontiguousarray(target["masks"][:, ratio // 2 :: ratio, ratio // 2 :: ratio][:, :side, :side])
        order = np.argsort(-np.count_nonzero(masks, axis=(1, 2)), kind="stable")
        owners = np.zeros((side, side), np.int32)  # from 1, with the smallest on top
        for number, row in enumerate(order.tolist(), 1):
            owners[masks[row] > 0] = number
        classes = np.append(0, target["labels"][order]).astype(np.float32)[owners]
        ordered = {name: target[name][order] for name in ("boxes", "labels")}
        return ordered, owners[None] if self._args.overlap_mask else masks[order], classes


class Classes:
    """Classification."""

    output = Output(normalize=Normalize(divide=255))

    def __init__(self, args: Any, dataset: Any) -> None:
        self._args, self._dataset = args, dataset

    def not_honoured(self) -> dict[str, Any]:
        return {"auto_augment": self._args.auto_augment not in (None, "", "randaugment")}

    def source(self) -> sources.Python:
        return sources.Python(
            _ClassLabels([(file, label) for file, label, *_ in self._dataset.samples]), alpha="ignore"
        )

    def transforms(self, mixes: bool) -> list[Any]:
        args = self._args
        jitter = T.ColorJitter(args.hsv_v, args.hsv_v, args.hsv_s, min(args.hsv_h, 0.5))
        return [
            T.RandomResizedCrop(args.imgsz, scale=(max(1 - args.scale, 1e-3), 1), interpolation="antialias"),
            T.Flip(args.fliplr, args.flipud),
            T.RandAugment(interpolation="linear") if args.auto_augment else jitter,
            T.Erase(chance=args.erasing),
        ]

    def formatted(self, batch: Batch) -> dict[str, Any]:
        return {"img": batch.images, "cls": batch.labels}
