"""A small detection set of painted shapes, in COCO's format, and a config for it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from prefetch.system.arrays import Array

_CORNERS = {"triangle": 3, "square": 4, "disc": 32}
_SIZES = [(320, 240), (320, 214), (240, 320)]
_COUNTS = {"train": 256, "val": 50}

_CONFIG = """\
streams:
  train:
    source: {type: coco, images: train, annotations: train.json, targets: [boxes, masks]}
    batch_size: 8
    order: {type: shuffle, group_by_aspect: true}
    transforms:
      - {type: resize, short_edge: [320, 352, 384], max_size: 640}
      - {type: flip, horizontal: 0.5}
    output: {normalize: imagenet, pad_to_multiple: 32}
  val:
    source: {type: coco, images: val, annotations: val.json}
    batch_size: 8
    transforms:
      - {type: resize, short_edge: 384, max_size: 640}
    output: {normalize: imagenet, pad_to_multiple: 32}
"""


def write_demo(folder: Path) -> Path:
    """Gives the config's path."""
    random = np.random.default_rng(0)
    for split, count in _COUNTS.items():
        (folder / split).mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(count):
            picture, shapes = _paint(random)
            picture.save(folder / split / f"{number:03}.jpg", quality=90)
            images.append({"id": number, "file_name": f"{number:03}.jpg"})
            for category, corners in shapes:
                box = [*corners.min(axis=0), *np.ptp(corners, axis=0)]
                place = {"id": len(annotations) + 1, "image_id": number, "category_id": category, "iscrowd": 0}
                shape = {"bbox": box, "area": box[2] * box[3], "segmentation": [corners.ravel().tolist()]}
                annotations.append(place | shape)
        categories = [{"id": number, "name": name} for number, name in enumerate(_CORNERS, 1)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(content))
    (folder / "demo.yaml").write_text(_CONFIG)
    return folder / "demo.yaml"


def _paint(random: np.random.Generator) -> tuple[Image.Image, list[tuple[int, Array]]]:
    """One to four shapes, each in its own quarter of a cloudy picture."""
    size = _SIZES[random.integers(len(_SIZES))]
    picture = Image.fromarray(random.integers(20, 110, (4, 4, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pen, quarter, shapes = ImageDraw.Draw(picture), np.array(size) / 2, []
    for place in random.permutation(4)[: random.integers(1, 5)]:
        kind, radius = int(random.integers(len(_CORNERS))), random.uniform(26, 50)
        count = list(_CORNERS.values())[kind]
        centre = quarter * divmod(place, 2) + random.uniform(radius, quarter - radius)
        angles = 2 * np.pi * (np.arange(count) + 0.5) / count + random.uniform(-0.3, 0.3)
        corners = (centre + radius * np.column_stack([np.sin(angles), np.cos(angles)])).round(1)
        pen.polygon(corners.ravel().tolist(), tuple(random.integers(130, 256, 3).tolist()))
        shapes.append((kind + 1, corners))
    return picture, shapes
