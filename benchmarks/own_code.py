"""Datasets in the shapes that real projects have, with and without the line that converts their loader."""

import itertools
import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageFilter

from benchmarks.contenders import Batches, Mapped
from benchmarks.data import DEVIATION, MEAN, Photo, coco_source, distinct, photos_with_polygons
from benchmarks.race import WORKERS, Referee
from benchmarks.report import at_least, table


def _rgb(photo: Photo) -> Image.Image:
    return Image.open(photo.path).convert("RGB")


def _usual_chain() -> Any:
    from torchvision import transforms as T

    return T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, DEVIATION)])


def _loader(dataset: Any, size: int, collate: Any = None) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(dataset, size, shuffle=True, num_workers=WORKERS, collate_fn=collate, persistent_workers=True)


def pillow(photos: list[Photo]) -> Any:
    chain = _usual_chain()
    return _loader(Mapped(lambda photo: (chain(_rgb(photo)), 0), photos), 32)


def preset_object(photos: list[Photo]) -> Any:
    """An ImageFolder whose transform is an object around a Compose, as in torchvision's reference scripts."""
    import torch
    from torchvision import datasets
    from torchvision import transforms as T

    class Preset:
        steps = T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.TrivialAugmentWide(), T.PILToTensor()
        chain = T.Compose(
            [*steps, T.ConvertImageDtype(torch.float), T.Normalize(MEAN, DEVIATION), T.RandomErasing(0.1)]
        )

        def __call__(self, image: Any) -> Any:
            return self.chain(image)

    return _loader(datasets.ImageFolder(Path(photos[0].path).parents[1], Preset()), 32)


def timms_loader(photos: list[Photo]) -> Any:
    import torch
    from timm.data import create_dataset, create_loader

    dataset = create_dataset("", str(Path(photos[0].path).parents[1]))
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "device": torch.device("cpu")}
    return create_loader(dataset, 224, 32, is_training=True, num_workers=WORKERS, **options)


def hugging_face(photos: list[Photo]) -> Any:
    import datasets
    import torch

    chain, paths = _usual_chain(), {"image": [photo.path for photo in photos]}
    dataset = datasets.Dataset.from_dict(paths).cast_column("image", datasets.Image())
    dataset = dataset.with_transform(lambda rows: {"pixels": [chain(one.convert("RGB")) for one in rows["image"]]})
    return _loader(dataset, 32, lambda rows: (torch.stack([row["pixels"] for row in rows]),))


def several_composes(photos: list[Photo]) -> Any:
    """With a blur of the project's own, as DINO has."""
    from torchvision import transforms as T

    def blur(chance: float) -> Callable[[Any], Any]:
        return lambda image: (
            image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < chance else image
        )

    colour = T.Compose(
        [T.RandomHorizontalFlip(), T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.2)]
    )
    finish = T.Compose([T.ToTensor(), T.Normalize(MEAN, DEVIATION)])
    first, second, local = (
        T.Compose([T.RandomResizedCrop(side, scale, interpolation=Image.BICUBIC), colour, blur(chance), finish])
        for side, scale, chance in ((224, (0.4, 1), 1), (224, (0.4, 1), 0.1), (96, (0.05, 0.4), 0.5))
    )

    def sample(photo: Photo) -> list[Any]:
        image = _rgb(photo)
        return [view(image) for view in (first, second, *[local] * 8)]

    return _loader(Mapped(sample, photos), 16)


def albumentations(photos: list[Photo], has_masks: bool = False) -> Any:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import pandas

    cv2.setNumThreads(0)
    steps = [A.RandomResizedCrop((256, 256)), A.Transpose(), A.HorizontalFlip(), A.ShiftScaleRotate()]
    steps += [A.HueSaturationValue(), A.RandomBrightnessContrast(), A.CoarseDropout(), A.Normalize(), A.ToTensorV2()]
    chain, frame = A.Compose(steps), pandas.DataFrame({"path": [photo.path for photo in photos], "label": 0})

    def sample(index: int) -> tuple[Any, Any]:
        row = frame.iloc[index]
        image = cv2.cvtColor(cv2.imread(row.path), cv2.COLOR_BGR2RGB)
        if not has_masks:
            return chain(image=image)["image"], row.label
        result = chain(
            image=image, mask=cv2.imread(row.path.replace("/all/", "/../masks/") + ".png", cv2.IMREAD_GRAYSCALE)
        )
        return result["image"], result["mask"]

    return _loader(Mapped(sample, range(len(photos))), 32)


def _pairs(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


def detection_preset(photos: list[Photo]) -> Any:
    """torchvision's `multiscale`, on its CocoDetection."""
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    steps = [v2.RandomShortestSize(list(range(480, 801, 32)), 1333), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float, scale=True), v2.ConvertBoundingBoxFormat("XYXY"), v2.SanitizeBoundingBoxes()]
    file = Path(photos[0].path).parents[2] / "objects.json"
    dataset = datasets.CocoDetection("/", file, transforms=v2.Compose([*steps, v2.ToPureTensor()]))
    return _loader(datasets.wrap_dataset_for_transforms_v2(dataset), 2, _pairs)


def own_pixel_code(photos: list[Photo]) -> Any:
    """Flips, resizes and crops through torchvision's functions, and pads the batch, as DETR does."""
    import torch
    from torchvision.transforms import functional as F

    def resized(image: Any, edges: Any) -> Any:
        return F.resize(image, random.choice(edges), max_size=1333)

    def sample(photo: Photo) -> Any:
        image = F.hflip(_rgb(photo)) if random.random() < 0.5 else _rgb(photo)
        if random.random() < 0.5:
            image = resized(image, (400, 500, 600))
            height, width = (random.randint(min(384, side), min(side, 600)) for side in image.size[::-1])
            image = F.crop(
                image, random.randint(0, image.height - height), random.randint(0, image.width - width), height, width
            )
        return F.normalize(F.to_tensor(resized(image, range(480, 801, 32))), MEAN, DEVIATION), torch.tensor(photo.boxes)

    def padded(samples: list[Any]) -> Any:
        images, boxes = _pairs(samples)
        batch = torch.zeros(len(images), *np.max([image.shape for image in images], axis=0).tolist())
        for image, out in zip(images, batch, strict=True):
            out[:, : image.shape[1], : image.shape[2]] = image
        return batch, boxes

    return _loader(Mapped(sample, photos), 2, padded)


# Each with its targets: without the picture cache, and from the second epoch.
SHAPES: dict[str, tuple[Callable[[list[Photo]], Any], float, float]] = {
    "A Dataset with Pillow and a Compose": (pillow, 1.5, 4),
    "A preset object around a Compose": (preset_object, 1.5, 4),
    "timm's create_loader": (timms_loader, 1.5, 4),
    "Hugging Face's with_transform": (hugging_face, 1.5, 4),
    "Several Composes on one image": (several_composes, 2.5, 3),
    "A DataFrame, cv2.imread and Albumentations": (albumentations, 1.2, 2.2),
    "The same with masks": (partial(albumentations, has_masks=True), 1.2, 2.2),
    "torchvision's detection preset": (detection_preset, 1.3, 1.8),
    "Pixel code of its own": (own_pixel_code, 1.3, 1.8),
}


def _batches(make: Callable[[list[Photo]], Any], photos: list[Photo], picture_cache_gb: Any) -> Batches:
    """With None, the loader is not converted."""
    from prefetch.torch import convert

    loader = make(photos) if picture_cache_gb is None else convert(make(photos), picture_cache_gb=picture_cache_gb)
    if picture_cache_gb:
        for _ in loader:
            pass
    for _ in itertools.count():
        for batch in loader:
            yield batch[0]


def write_data(folder: Path) -> list[Photo]:
    import json

    photos = distinct(photos_with_polygons(), folder / "photos/all")
    (folder / "masks").mkdir()
    for number, photo in enumerate(photos):
        mask = np.zeros((photo.height, photo.width), np.uint8)
        for label, rings in zip(photo.labels, photo.polygons, strict=True):
            cv2.fillPoly(mask, [np.reshape(ring, (-1, 2)).astype(np.int32) for ring in rings], label)
        mask[0, :2] = divmod(number, 256)  # so that no two files are alike
        cv2.imwrite(str(folder / f"masks/{number}.jpg.png"), mask)
    coco_source(file := folder / "objects.json", photos)
    content = json.loads(file.read_text())
    content["annotations"] = [one | {"id": number} for number, one in enumerate(content["annotations"])]
    file.write_text(json.dumps(content))
    return photos


def own_code(referee: Referee, folder: Path) -> None:
    """Datasets of nine common shapes: as they are, converted without the picture cache, and from the second epoch."""
    photos, rows = write_data(folder), []
    for name, (make, *targets) in SHAPES.items():
        before, *ours = referee.race(
            {str(gb): partial(_batches, make, photos, gb) for gb in (None, 0, "auto")}
        ).values()
        ratios = [
            f"{rate / before:.2f}x, {at_least(rate / before, target, 'x')}"
            for rate, target in zip(ours, targets, strict=True)
        ]
        rows.append([name, f"{before:,.0f}", *ratios])
    table(["The user's code", "As it is, images/s", "Cache off", "From the second epoch"], rows)
