"""The recipes as their users run them. Geometry and colour work on uint8, as torchvision recommends."""

import json
import os
import random
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.contenders import Batches, Mapped, dataloader, shared_tensor
from benchmarks.data import DEVIATION, MEAN, Photo, shuffled_batches
from benchmarks.race import WORKERS

CLASSES = 1000


def _finish(normalises: bool = True) -> list[Any]:
    import torch
    from torchvision.transforms import v2

    return [v2.ToDtype(torch.float32, scale=True), *[v2.Normalize(MEAN, DEVIATION, inplace=True)] * normalises]


def _decoded(photo: Photo) -> Any:
    from torchvision import tv_tensors
    from torchvision.io import decode_image

    return tv_tensors.Image(decode_image(photo.path, mode="RGB"))


def _loader(sample: Any, photos: list[Photo], size: int, collate: Any = None) -> Batches:
    return dataloader(Mapped(sample, photos), shuffled_batches(len(photos), size), collate)


def imagenet_with_torchvision(photos: list[Photo], size: int) -> Batches:
    from torch.utils.data import default_collate
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(224, interpolation=v2.InterpolationMode.BICUBIC)
    chain = v2.Compose(
        [crop, v2.RandomHorizontalFlip(), v2.RandAugment(), *_finish(), v2.RandomErasing(0.25, inplace=True)]
    )
    mix = v2.RandomChoice([v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)])
    return _loader(
        lambda photo: (chain(_decoded(photo)), 7), photos, size, lambda samples: mix(*default_collate(samples))
    )


def imagenet_with_timm(photos: list[Photo], size: int) -> Batches:
    from PIL import Image
    from timm.data import Mixup, create_transform
    from torch.utils.data import default_collate

    chain = create_transform(224, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25)
    mix = Mixup(0.8, 1.0, num_classes=CLASSES)
    return _loader(
        lambda photo: (chain(Image.open(photo.path).convert("RGB")), 7),
        photos,
        size,
        lambda samples: mix(*default_collate(samples)),
    )


def dino(photos: list[Photo], size: int) -> Batches:
    from torchvision.transforms import v2

    def view(side: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> Any:
        return v2.Compose(
            [
                v2.RandomResizedCrop(side, scale, interpolation=v2.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9)], blur),
                v2.RandomSolarize(128, solarize),
                *_finish(),
            ]
        )

    views = [view(224, (0.4, 1), 1), view(224, (0.4, 1), 0.1, 0.2), *[view(96, (0.05, 0.4), 0.5)] * 8]

    def sample(photo: Photo) -> list[Any]:
        image = _decoded(photo)
        return [one(image) for one in views]

    return _loader(sample, photos, size)


def _target(photo: Photo) -> dict[str, Any]:
    import torch
    from torchvision import tv_tensors

    corners = np.reshape(photo.boxes, (-1, 2, 2)).cumsum(axis=1).reshape(-1, 4).astype(np.float32)
    boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(photo.height, photo.width))
    return {"boxes": boxes, "labels": torch.tensor(photo.labels)}


def rtdetr(photos: list[Photo], size: int, sides: list[int], on_pillow: bool) -> Batches:
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    steps = [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(),
        v2.RandomApply([v2.RandomIoUCrop()], 0.8),
        v2.RandomHorizontalFlip(),
    ]
    chain = v2.Compose([*steps, v2.Resize((640, 640)), v2.ToImage(), v2.SanitizeBoundingBoxes()])

    def collate(samples: list[Any]) -> Any:
        """RT-DETR resizes the stacked batch to the step's size. Doing that on uint8 is cheaper than its way."""
        side = random.choice(sides)
        images = v2.functional.resize(
            torch.stack([image for image, _ in samples]), [side, side], v2.InterpolationMode.NEAREST
        )
        return torch.mul(images, 1 / 255, out=shared_tensor(images.shape)), [
            target["boxes"].numpy() for _, target in samples
        ]

    def read(photo: Photo) -> Any:
        return Image.open(photo.path).convert("RGB") if on_pillow else _decoded(photo)

    return _loader(lambda photo: chain(read(photo), _target(photo)), photos, size, collate)


def copy_paste(photos: list[Photo], size: int) -> Batches:
    """torchvision has no copy-paste of its own. Its reference scripts do it while collating, as here."""
    import torch
    from pycocotools import mask as coco_masks
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    steps = [
        v2.RandomHorizontalFlip(),
        v2.ScaleJitter((1024, 1024)),
        v2.RandomCrop(1024, pad_if_needed=True, fill={tv_tensors.Image: 128, "others": 0}),
    ]
    chain, finish = v2.Compose([*steps, v2.SanitizeBoundingBoxes()]), v2.Compose(_finish())

    def sample(photo: Photo) -> Any:
        shapes = [
            coco_masks.merge(coco_masks.frPyObjects(rings, photo.height, photo.width)) for rings in photo.polygons
        ]
        masks = tv_tensors.Mask(np.ascontiguousarray(coco_masks.decode(shapes).transpose(2, 0, 1)))
        image, target = chain(_decoded(photo), _target(photo) | {"masks": masks})
        return image.numpy(), target["masks"].numpy()

    def collate(samples: list[Any]) -> Any:
        images, targets = shared_tensor((len(samples), 3, 1024, 1024)), []
        for out, (image, masks), (other, theirs) in zip(images, samples, samples[1:] + samples[:1], strict=True):
            theirs = theirs[np.random.rand(len(theirs)) < 0.5]
            if len(theirs):
                cover = np.bitwise_or.reduce(theirs)
                image, masks = image.copy(), np.concatenate([masks, theirs])
                np.copyto(image, other, where=cover.view(bool))
                masks[: -len(theirs)] &= cover ^ 1
            out.copy_(finish(torch.from_numpy(image)))
            targets.append((torch.from_numpy(masks), list(map(cv2.boundingRect, masks))))
        return images, targets

    return _loader(sample, photos, size, collate)


def ultralytics(data: Path, size: int, has_masks: bool, cache: str | None = None) -> Batches:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(data.parent), "YOLO_VERBOSE": "false"}
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    cv2.setNumThreads(0)
    settings = get_cfg(
        overrides={"task": "segment", "mixup": 0.15, "copy_paste": 0.3} if has_masks else {"task": "detect"}
    )
    settings.cache = cache
    settings.augmentations = []  # or it adds some of Albumentations', which are no part of the comparison
    description = json.loads(data.read_text())
    description |= {"names": dict(enumerate(description["names"])), "channels": 3}
    loader = build_dataloader(
        build_yolo_dataset(settings, str(data.parent / "images"), size, description), size, WORKERS
    )
    while True:
        for batch in loader:
            yield batch["img"]
