"""YOLO's recipe, and the same in OpenCV under PyTorch's DataLoader."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.contenders import Batches, Mapped, dataloader, prefetchd, shared_tensor
from benchmarks.data import Photo, coco_photos, coco_source, shuffled_batches
from benchmarks.race import Referee
from benchmarks.report import OURS, standings

_SIZE, _BATCH = 640, 16
_PEER = "DataLoader + OpenCV"


def _sheet(photos: list[Photo]) -> tuple[np.ndarray, np.ndarray]:
    """Four photos that meet at a random point of a sheet of twice the size, and their boxes."""
    sheet, boxes = np.full((2 * _SIZE, 2 * _SIZE, 3), 114, np.uint8), []
    meeting = np.random.randint(_SIZE // 2, 3 * _SIZE // 2, 2)
    for corner, photo in zip([(1, 1), (0, 1), (1, 0), (0, 0)], photos, strict=True):
        image, scale = cv2.imread(photo.path, cv2.IMREAD_COLOR_RGB), _SIZE / max(photo.width, photo.height)
        image = image if scale == 1 else cv2.resize(image, None, fx=scale, fy=scale)
        start = meeting - np.multiply(corner, image.shape[1::-1])
        (x1, y1), (x2, y2) = np.clip([start, start + image.shape[1::-1]], 0, 2 * _SIZE)
        sheet[y1:y2, x1:x2] = image[y1 - start[1] : y2 - start[1], x1 - start[0] : x2 - start[0]]
        own = np.reshape(photo.boxes, (-1, 2, 2)).cumsum(axis=1) * scale + start
        boxes.append(own.clip(0, 2 * _SIZE))
    return sheet, np.concatenate(boxes)


def _sample(photos: list[Photo], photo: Photo) -> tuple[np.ndarray, np.ndarray]:
    sheet, boxes = _sheet([photo, *random.choices(photos, k=3)])
    zoom = random.uniform(0.5, 1.5)
    shift = _SIZE * (np.random.uniform(0.4, 0.6, 2) - zoom)
    image = cv2.warpAffine(sheet, np.column_stack([zoom * np.eye(2), shift]), (_SIZE, _SIZE), borderValue=(114,) * 3)
    boxes = (boxes * zoom + shift).clip(0, _SIZE)
    levels, (hue, *gains) = np.arange(256), np.random.uniform(-1, 1, 3) * (0.015, 0.7, 0.4)
    table = np.dstack([(levels + 180 * hue) % 180, *((levels * (1 + gain)).clip(0, 255) for gain in gains)])
    image = cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table.astype(np.uint8)), cv2.COLOR_HSV2RGB)
    if random.random() < 0.5:
        image, boxes[..., 0] = cv2.flip(image, 1), _SIZE - boxes[:, ::-1, 0]
    return image, boxes[(boxes[:, 1] > boxes[:, 0]).all(axis=1)].reshape(-1, 4)


def _batch(samples: list[Any]) -> tuple[Any, Any]:
    images, boxes = zip(*samples, strict=True)
    batch = shared_tensor((len(images), 3, _SIZE, _SIZE))
    for image, out in zip(images, batch.numpy(), strict=True):
        for plane, into in zip(cv2.split(image), out, strict=True):
            cv2.addWeighted(plane, 1 / 255, plane, 0, 0, dst=into, dtype=cv2.CV_32F)
    return batch, boxes


def _with_opencv(photos: list[Photo]) -> Batches:
    return dataloader(Mapped(partial(_sample, photos), photos), shuffled_batches(len(photos), _BATCH), _batch)


def mosaic_stream(folder: Path) -> dict[str, Any]:
    jitter = {"type": "color_jitter", "space": "hsv", "hue": 0.015, "saturation": 0.7, "brightness": 0.4}
    return {
        "source": coco_source(folder / "mosaic.json", coco_photos() * 8),
        "batch_size": _BATCH,
        "order": {"type": "shuffle"},
        "transforms": [{"type": "mosaic", "size": _SIZE}, jitter, {"type": "flip"}],
        "output": {"normalize": {"divide": 255}},
    }


def mosaic(referee: Referee, folder: Path) -> None:
    """Mosaic at 640 with zoom and shift, HSV jitter and flips: float32 batches of 16."""
    contenders = {OURS: partial(prefetchd, mosaic_stream(folder)), _PEER: partial(_with_opencv, coco_photos())}
    standings(referee.race(contenders), {_PEER: 2})
