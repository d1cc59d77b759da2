"""Keypoints, oriented boxes, and tiles of large images."""

import json
import os
import random
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile

import prefetch
from benchmarks.contenders import Batches, Mapped, config_of, dataloader, from_second_epoch, prefetchd
from benchmarks.data import coco_photos, distinct, photos_with_polygons, shuffled_batches
from benchmarks.race import WORKERS, Referee
from benchmarks.recipes import preset
from benchmarks.report import CACHED, OURS, standings, under

_BATCH, _TILE, _KEYPOINTS = 16, 640, 17
_FLIP = [0, *(point + 1 if point % 2 else point - 1 for point in range(1, _KEYPOINTS))]


def _yolo_set(folder: Path, task: str) -> dict[str, Any]:
    """COCO's objects, each as the smallest rectangle around its polygon, or with 17 random keypoints in its box."""
    (folder / "labels").mkdir(parents=True)
    generator = np.random.default_rng(0)
    for photo in distinct(photos_with_polygons(), folder / "images"):
        size, lines = np.array([photo.width, photo.height]), []
        for box, label, rings in zip(photo.boxes, photo.labels, photo.polygons, strict=True):
            start, sides = np.reshape(box, (2, 2)) / size
            if task == "obb":
                values = (cv2.boxPoints(cv2.minAreaRect(np.float32(np.concatenate(rings)).reshape(-1, 2))) / size).clip(
                    0, 1
                )
            else:
                points = np.column_stack([start + sides * generator.random((_KEYPOINTS, 2)), [2] * _KEYPOINTS])
                values = np.concatenate([start + sides / 2, sides, points.ravel()])
            lines.append(" ".join(map(str, [label, *values.round(6).flat])))
        (folder / f"labels/{Path(photo.path).stem}.txt").write_text("\n".join(lines))
    description = {"train": "images", "names": list(map(str, range(91)))}
    description |= {"kpt_shape": [_KEYPOINTS, 3], "flip_idx": _FLIP} if task == "pose" else {}
    (folder / "data.yaml").write_text(json.dumps(description))
    return {"type": "yolo", "path": str(folder), "targets": ["boxes", "corners" if task == "obb" else "keypoints"]}


def _ultralytics(folder: Path, task: str) -> Batches:
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder), "YOLO_VERBOSE": "false"}
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    cv2.setNumThreads(0)
    settings, description = get_cfg(overrides={"task": task}), json.loads((folder / "data.yaml").read_text())
    settings.augmentations = []  # or it adds some of Albumentations', which are no part of the comparison
    description |= {"names": dict(enumerate(description["names"])), "channels": 3}
    loader = build_dataloader(
        build_yolo_dataset(settings, str(folder / "images"), _BATCH, description), _BATCH, WORKERS
    )
    while True:
        for batch in loader:
            yield batch["img"]


def yolo_stream(folder: Path, task: str) -> dict[str, Any]:
    return preset(f"yolo_{task}", _yolo_set(folder, task), _BATCH, output={"dtype": "uint8"})


def _against_ultralytics(referee: Referee, folder: Path, task: str) -> None:
    ours = partial(prefetchd, yolo_stream(folder / task, task))
    standings(
        referee.race({OURS: ours, "Ultralytics": partial(_ultralytics, folder / task, task)}), {"Ultralytics": 1.5}
    )


def yolo_pose(referee: Referee, folder: Path) -> None:
    """YOLO's mosaic, HSV and flip with 17 keypoints an object: uint8 batches of 16, without the picture cache."""
    _against_ultralytics(referee, folder, "pose")


def yolo_obb(referee: Referee, folder: Path) -> None:
    """The same with oriented boxes."""
    _against_ultralytics(referee, folder, "obb")


@cache
def _patches() -> list[np.ndarray]:
    return [cv2.resize(cv2.imread(photo.path), (512, 512)) for photo in coco_photos()]


def _tile_stream(folder: Path) -> dict[str, Any]:
    source = {"type": "folder", "path": str(folder), "tiles": {"size": _TILE, "overlap": 0.2}}
    return {"source": source, "batch_size": _BATCH, "order": {"type": "shuffle"}, "output": {"dtype": "uint8"}}


def _starts(side: int) -> list[int]:
    return [*range(0, side - _TILE, 512), side - _TILE]


def jpeg_stream(folder: Path) -> dict[str, Any]:
    """Writes 40 sheets of COCO photos, which have a photo's detail, and their tiles."""
    for name in ("whole", "cut"):
        (folder / name).mkdir()
    for number in range(40):
        patches = random.Random(number).sample(_patches(), 25)
        sheet = np.vstack([np.hstack(patches[row : row + 5]) for row in range(0, 25, 5)])
        cv2.imwrite(str(folder / f"whole/{number}.jpg"), sheet, [cv2.IMWRITE_JPEG_QUALITY, 90])
        for x, y in ((x, y) for x in _starts(2560) for y in _starts(2560)):
            tile = sheet[y : y + _TILE, x : x + _TILE]
            cv2.imwrite(str(folder / f"cut/{number}_{x}_{y}.jpg"), tile, [cv2.IMWRITE_JPEG_QUALITY, 90])
    return _tile_stream(folder / "whole")


def _decoded(path: str) -> tuple[np.ndarray]:
    return (cv2.imread(path, cv2.IMREAD_COLOR_RGB),)


def _stacked(samples: list[tuple[np.ndarray]]) -> tuple[Any]:
    """As planes, straight into shared memory. Each sample is (H, W, 3) or (3, H, W)."""
    import torch

    shape = len(samples), 3, _TILE, _TILE
    batch = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(int(np.prod(shape)))).view(shape)
    for (image,), planes in zip(samples, batch.numpy(), strict=True):
        if len(image) == 3:
            planes[...] = image
        else:
            cv2.split(image, list(planes))
    return (batch,)


def _cut_beforehand(folder: Path) -> Batches:
    paths = sorted(map(str, folder.iterdir()))
    return dataloader(Mapped(_decoded, paths), shuffled_batches(len(paths), _BATCH), _stacked)


def jpeg_tiles(referee: Referee, folder: Path) -> None:
    """Shuffled tiles of 640 from 40 JPEGs of 2560, from the second epoch: uint8 batches of 16."""
    peer = "DataLoader + OpenCV, on tiles that were cut beforehand"
    ours = partial(from_second_epoch, jpeg_stream(folder))
    standings(referee.race({CACHED: ours, peer: partial(_cut_beforehand, folder / "cut")}), {peer: 2}, CACHED)


def tiff_stream(folder: Path) -> dict[str, Any]:
    """Writes a TIFF of 20,000 pixels a side, in chunks of 512 with Deflate, as GDAL's cloud-optimised files have.

    It repeats 100 chunks, so our workers soon have checked each, as they would have any file's after one epoch. Their
    order is random, so that no two windows are alike.
    """
    import imagecodecs

    def chunks() -> Iterator[bytes]:
        compressed = [imagecodecs.deflate_encode(patch, level=6) for patch in _patches()]
        return iter(random.Random(0).choices(compressed, k=40 * 40))

    (folder / "tiff").mkdir()
    options: dict[str, Any] = {"shape": (20_000, 20_000, 3), "dtype": "u1", "tile": (512, 512), "photometric": "rgb"}
    tifffile.imwrite(folder / "tiff/large.tif", chunks(), compression="zlib", **options)
    return _tile_stream(folder / "tiff")


@cache
def _opened(path: str) -> Any:
    """Once in each worker."""
    import rasterio

    return rasterio.open(path)


def _window(path: str, corner: tuple[int, int]) -> tuple[np.ndarray]:
    x, y = corner
    return (_opened(path).read(window=((y, y + _TILE), (x, x + _TILE))),)


def _rasterio(path: str) -> Batches:
    # GDAL's block cache would hold much of this one file. It gets what our limit for a worker allows.
    os.environ |= {"GDAL_CACHEMAX": "150", "PYTHONWARNINGS": "ignore"}
    corners = [(x, y) for x in _starts(20_000) for y in _starts(20_000)]
    return dataloader(Mapped(partial(_window, path), corners), shuffled_batches(len(corners), _BATCH), _stacked)


def tiff_tiles(referee: Referee, folder: Path) -> None:
    """Shuffled tiles of 640 from a tiled TIFF of 20,000 a side: uint8 batches of 16."""
    stream, peer = tiff_stream(folder), "DataLoader + rasterio's windows"
    ours = {OURS: partial(prefetchd, stream), CACHED: partial(from_second_epoch, stream)}
    rates = referee.race(ours | {peer: partial(_rasterio, str(folder / "tiff/large.tif"))})
    for name in ours:
        standings({one: rates[one] for one in (name, peer)}, {peer: 1.3}, name)
    with prefetch.Loader(config_of(stream)) as loader:
        sum(map(len, loader.steps(30)))
        private = max(worker["private_mb"] for worker in loader.stats()["workers"])
    print(f"Private MB a worker: {private:.0f}, {under(private, 150)}\n")
