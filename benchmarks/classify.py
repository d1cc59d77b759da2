"""Batches of one size: `classify`, `small` and `frames`."""

import statistics
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
from PIL import Image

import prefetch
from benchmarks.contenders import Batches, Mapped, config_of, dataloader, from_second_epoch, prefetchd
from benchmarks.data import DEVIATION, MEAN, coco_photos, distinct, list_source, public, shuffled_batches
from benchmarks.race import WORKERS, Referee
from benchmarks.report import CACHED, OURS, at_least, standings, table

PEER = "DataLoader + torchvision"

_CROP = {"type": "random_resized_crop", "size": 224, "interpolation": "antialias"}


def _stream(source: dict[str, Any], batch_size: int, *transforms: dict[str, Any]) -> dict[str, Any]:
    order, output = {"type": "shuffle"}, {"normalize": "imagenet"}
    return {"source": source, "batch_size": batch_size, "order": order, "transforms": transforms, "output": output}


def _with_torchvision(
    read: Any, items: Any, batch_size: int, transforms: list[tuple[Any, ...]], **options: Any
) -> Batches:
    """Geometry on uint8, and normalising last, as torchvision recommends."""
    import torch
    from torchvision.transforms import v2

    steps = [getattr(v2, name)(*arguments) for name, *arguments in transforms]
    chain = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, DEVIATION, inplace=True)])
    return dataloader(
        Mapped(lambda item: (chain(read(item)), 0), items), shuffled_batches(len(items), batch_size), **options
    )


def photos_with_torchvision(paths: list[str], batch_size: int, *transforms: tuple[Any, ...], **options: Any) -> Batches:
    from torchvision.io import decode_image

    return _with_torchvision(
        partial(decode_image, mode="RGB", apply_exif_orientation=True), paths, batch_size, list(transforms), **options
    )


def _hdf5_with_torchvision(file: Path) -> Batches:
    import torch

    images = h5py.File(file)["images"][:]  # in memory, which is the peer's best case
    transforms = [("RandomCrop", 32, 4), ("RandomHorizontalFlip",)]
    return _with_torchvision(lambda image: torch.from_numpy(image).permute(2, 0, 1), images, 256, transforms)


def _turboloader(archive: Path, **cache: Any) -> Batches:
    import turboloader

    options = {"image_size": 224, "output_format": "numpy_chw", "antialias": True, "train_aug": True, "shuffle": True}
    loader = turboloader.DataLoader(
        str(archive), 32, WORKERS, transform=turboloader.ImageNetNormalize(), **options, **cache
    )
    for epoch in range(1 << 30):
        loader.set_epoch(epoch)
        for images, _ in loader:
            yield images


def classify_stream(folder: Path, paths: list[str] | None = None) -> dict[str, Any]:
    paths = paths or [photo.path for photo in coco_photos()] * 8
    return _stream(list_source(folder / "classify.txt", paths), 32, _CROP, {"type": "flip"})


def classify(referee: Referee, folder: Path) -> None:
    """COCO photos, a random resized crop to 224 with antialiasing, flipped and normalised, in batches of 32."""
    paths = [photo.path for photo in distinct(coco_photos(), folder / "photos")]
    stream, turbo = classify_stream(folder, paths), partial(_turboloader, folder / "photos.tar")
    with tarfile.open(folder / "photos.tar", "w") as archive:
        for number, path in enumerate(paths * 3):
            archive.add(path, f"{number}.jpg")
    # Its other cache, `cache_decoded`, keeps the finished crops, and so does not do this work.
    with_cache = partial(turbo, enable_cache=True, cache_l1_mb=4096, cache_dir=str(folder / "turbo"))
    rates = referee.race(
        {
            OURS: partial(prefetchd, stream),
            CACHED: partial(from_second_epoch, stream),
            "TurboLoader": turbo,
            "TurboLoader with its cache": with_cache,
            PEER: partial(photos_with_torchvision, paths, 32, ("RandomResizedCrop", 224), ("RandomHorizontalFlip",)),
        }
    )
    standings({name: rate for name, rate in rates.items() if name != CACHED}, {"TurboLoader": 1.15})
    standings(rates, {PEER: 6, "TurboLoader": 4, "TurboLoader with its cache": 1}, CACHED)
    decibels = statistics.median(_likeness(list_source(folder / "once.txt", paths[:100])))
    table(["Median PSNR against Pillow's bilinear", "Target"], [[f"{decibels:.1f} dB", at_least(decibels, 38, " dB")]])


def _likeness(source: dict[str, Any]) -> list[float]:
    stream = {"source": source, "batch_size": 100, "transforms": [_CROP], "output": {"dtype": "uint8", "layout": "HWC"}}
    with prefetch.Loader(config_of(stream, workers=0)) as loader:
        (batch,) = loader
    decibels = []
    for i, (name, ours) in enumerate(zip(batch.names, batch.images, strict=True)):
        crop = batch.to_original(i, [0, 0, 224, 224])[0].round().tolist()
        theirs = Image.open(name).convert("RGB").crop(crop).resize((224, 224), Image.Resampling.BILINEAR)
        decibels.append(cv2.PSNR(ours, np.asarray(theirs)))
    return decibels


def small_stream(folder: Path) -> dict[str, Any]:
    with h5py.File(folder / "small.h5", "w") as file:
        file["images"] = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8)
        file["labels"] = np.arange(50_000) % 10
    source = {"type": "hdf5", "path": str(folder / "small.h5"), "labels": "labels"}
    return _stream(source, 256, {"type": "random_crop", "size": 32, "padding": 4}, {"type": "flip"})


def small(referee: Referee, folder: Path) -> None:
    """32x32 images from HDF5, with a padded crop, flipped and normalised, in batches of 256."""
    stream = small_stream(folder)
    contenders = {OURS: partial(prefetchd, stream), PEER: partial(_hdf5_with_torchvision, folder / "small.h5")}
    standings(referee.race(contenders), {PEER: 15})


def frames(referee: Referee, folder: Path) -> None:
    """1080p frames to 640x360 with antialiasing, normalised, in batches of 4."""
    paths = sorted(map(str, public("frames/images").iterdir()))
    resize = {"type": "resize", "size": [360, 640], "interpolation": "antialias"}
    ours = partial(prefetchd, _stream(list_source(folder / "frames.txt", paths * 20), 4, resize))
    theirs = partial(photos_with_torchvision, paths, 4, ("Resize", [360, 640]))
    standings(referee.race({OURS: ours, PEER: theirs}), {PEER: 2})
