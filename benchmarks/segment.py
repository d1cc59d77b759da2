"""Semantic segmentation, and the same work from a user's dataset of `Sample`s."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from benchmarks.classify import classify_stream
from benchmarks.contenders import Batches, Mapped, dataloader, prefetchd
from benchmarks.data import DEVIATION, MEAN, coco_photos, coco_source, list_source, public, shuffled_batches
from benchmarks.detect import stream_of
from benchmarks.race import Referee
from benchmarks.report import OURS, standings
from prefetch import Sample

_SIZE, _BATCH = 512, 16
_PEER = "DataLoader + torchvision"


def _label_maps(folder: Path) -> list[tuple[str, str]]:
    """Each photo, and a PNG of its objects' classes."""
    pairs = []
    for split in ("train2017", "val2017"):
        content = json.loads(public(f"coco/annotations/instances_{split}.json").read_text())
        (folder / split).mkdir(parents=True)
        for image in content["images"]:
            labels = np.zeros((image["height"], image["width"]), np.uint8)
            for one in content["annotations"]:
                for ring in one["segmentation"] if one["image_id"] == image["id"] and not one["iscrowd"] else ():
                    cv2.fillPoly(labels, [np.reshape(ring, (-1, 2)).round().astype(np.int32)], one["category_id"])
            Image.fromarray(labels).save(file := (folder / split / image["file_name"]).with_suffix(".png"))
            pairs.append((str(public(f"coco/{split}/{image['file_name']}")), str(file)))
    return pairs


def _with_torchvision(pairs: list[tuple[str, str]]) -> Batches:
    import torch
    from torchvision import tv_tensors
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    floats = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    steps = [
        v2.RandomResizedCrop(_SIZE),
        v2.RandomHorizontalFlip(),
        floats,
        v2.Normalize(MEAN, DEVIATION, inplace=True),
    ]
    chain = v2.Compose(steps)

    def sample(pair: tuple[str, str]) -> Any:
        return chain(tv_tensors.Image(decode_image(pair[0], mode="RGB")), tv_tensors.Mask(decode_image(pair[1])))

    return dataloader(Mapped(sample, pairs), shuffled_batches(len(pairs), _BATCH))


def segment(referee: Referee, folder: Path) -> None:
    """COCO photos with label maps, a random resized crop to 512, flipped and normalised, in batches of 16."""
    pairs = _label_maps(folder / "maps")
    source = list_source(folder / "segment.txt", [image for image, _ in pairs] * 8)
    crop = {"type": "random_resized_crop", "size": _SIZE, "interpolation": "antialias"}
    stream = {
        "source": source | {"maps": {"mask": {"path": str(folder / "maps")}}},
        "batch_size": _BATCH,
        "order": {"type": "shuffle"},
        "transforms": [crop, {"type": "flip"}],
        "output": {"normalize": "imagenet"},
    }
    standings(referee.race({OURS: partial(prefetchd, stream), _PEER: partial(_with_torchvision, pairs)}), {_PEER: 1.8})


class Photos:
    def __init__(self, has_boxes: bool) -> None:
        self.photos, self.has_boxes = coco_photos() * 10, has_boxes

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> Sample:
        photo = self.photos[index]
        if not self.has_boxes:
            return Sample(photo.path, index % 10)
        return Sample(photo.path, boxes=[(x, y, x + w, y + h) for x, y, w, h in photo.boxes], labels=photo.labels)


def own_samples(referee: Referee, folder: Path) -> None:
    """The work of `classify` and of `detect`, from a dataset that gives `Sample`s and from the built-in source."""
    for stream in (classify_stream(folder), stream_of(coco_source(folder / "detect.json", coco_photos() * 10))):
        args = {"has_boxes": stream["source"]["type"] == "coco"}
        own = stream | {"source": {"type": "python", "factory": f"{__name__}:Photos", "args": args}}
        rates = referee.race({"Samples": partial(prefetchd, own), "built-in": partial(prefetchd, stream)})
        standings(rates, {"built-in": 0.9}, "Samples")
