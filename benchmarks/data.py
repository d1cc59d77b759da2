"""The data that benchmarks read: public photos, and files that are generated."""

import io
import itertools
import json
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Photo(NamedTuple):
    path: str
    width: int
    height: int
    boxes: list[list[float]]  # xywh
    labels: list[int]
    polygons: list[list[list[float]]]  # of each object; none for a crowd


def public(name: str) -> Path:
    if not os.environ.get("PREFETCH_TEST_DATA"):
        raise SystemExit("Set PREFETCH_TEST_DATA to the folder of the public data. tests/README.md describes it.")
    return Path(os.environ["PREFETCH_TEST_DATA"], name).absolute()


def coco_photos() -> list[Photo]:
    photos = []
    for split in ("train2017", "val2017"):
        content = json.loads(public(f"coco/annotations/instances_{split}.json").read_text())
        for image in content["images"]:
            own = [one for one in content["annotations"] if one["image_id"] == image["id"]]
            place = str(public(f"coco/{split}/{image['file_name']}")), image["width"], image["height"]
            polygons = [[] if one["iscrowd"] else one["segmentation"] for one in own]
            photos.append(Photo(*place, [one["bbox"] for one in own], [one["category_id"] for one in own], polygons))
    return photos


def distinct(photos: list[Photo], folder: Path) -> list[Photo]:
    """Copies that take over 1 GB decoded. Each has its number in a comment, so that no cache takes two for one."""
    folder.mkdir(parents=True, exist_ok=True)
    times, copies = math.ceil(1.05e9 / sum(3 * photo.width * photo.height for photo in photos)), []
    for number, photo in enumerate(photos * times):
        data, comment = Path(photo.path).read_bytes(), b"\xff\xfe\0\6" + number.to_bytes(4)
        (file := folder / f"{number}.jpg").write_bytes(data[:2] + comment + data[2:])
        copies.append(photo._replace(path=str(file)))
    return copies


def phone_photos(folder: Path, count: int) -> list[str]:
    """Of 8 megapixels: sheets of COCO photos, which have a photo's detail. Every other one is rotated by EXIF."""
    folder.mkdir(parents=True, exist_ok=True)
    tiles, sheets = [Image.open(photo.path).convert("RGB").resize((816, 612)) for photo in coco_photos()[:64]], []
    for number in range(8):
        sheet, exif = Image.new("RGB", (3264, 2448)), Image.Exif()
        for place, tile in enumerate(random.Random(number).sample(tiles, 16)):
            sheet.paste(tile, (place % 4 * 816, place // 4 * 612))
        exif[0x0112] = 6 if number % 2 else 1
        sheet.save(file := io.BytesIO(), "JPEG", quality=92, exif=exif)
        sheets.append(file.getvalue())
    for number, data in zip(range(count), itertools.cycle(sheets)):
        (folder / f"{number}.jpg").write_bytes(data[:2] + b"\xff\xfe\0\6" + number.to_bytes(4) + data[2:])
    return [str(folder / f"{number}.jpg") for number in range(count)]


def photos_with_polygons() -> list[Photo]:
    """Without crowds, and without the photos that have no other object."""
    photos = []
    for photo in coco_photos():
        if objects := [one for one in zip(photo.boxes, photo.labels, photo.polygons, strict=True) if one[2]]:
            photos.append(Photo(*photo[:3], *map(list, zip(*objects, strict=True))))
    return photos


def yolo_source(folder: Path, photos: list[Photo], has_masks: bool) -> dict[str, Any]:
    """Writes a YOLO dataset. Its format has one polygon an object, so that is the longest."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number, photo in enumerate(photos):
        (folder / f"images/{number}.jpg").symlink_to(photo.path)
        lines = []
        for (x, y, width, height), label, rings in zip(photo.boxes, photo.labels, photo.polygons, strict=True):
            points = max(rings, key=len) if has_masks else [x + width / 2, y + height / 2, width, height]
            lines.append(
                " ".join(map(str, [label, *(np.reshape(points, (-1, 2)) / photo[1:3]).clip(0, 1).round(6).flat]))
            )
        (folder / f"labels/{number}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text(json.dumps({"train": "images", "names": list(map(str, range(91)))}))
    return {"type": "yolo", "path": str(folder / "data.yaml"), "targets": ["boxes", "masks"][: 1 + has_masks]}


def coco_source(file: Path, photos: list[Photo], has_masks: bool = False, **details: Any) -> dict[str, Any]:
    """Writes the annotation file. Each annotation also gets `details`."""
    images = [{"id": n, "file_name": p.path, "width": p.width, "height": p.height} for n, p in enumerate(photos)]
    objects = [
        {"image_id": number, "bbox": box, "category_id": label, **details}
        | ({"segmentation": rings} if has_masks else {})
        for number, photo in enumerate(photos)
        for box, label, rings in zip(photo.boxes, photo.labels, photo.polygons, strict=True)
    ]
    file.write_text(json.dumps({"images": images, "annotations": objects}))
    return {"type": "coco", "images": "/", "annotations": str(file), "targets": ["boxes", "masks"][: 1 + has_masks]}


def list_source(file: Path, paths: list[str]) -> dict[str, Any]:
    file.write_text("".join(f"{path} {number % 10}\n" for number, path in enumerate(paths)))
    return {"type": "list", "path": str(file)}


def shuffled_batches(count: int, size: int) -> Iterator[list[int]]:
    """Endless, so that no peer pays for the end of an epoch."""
    indices = (index for _ in itertools.count() for index in np.random.permutation(count).tolist())
    while True:
        yield list(itertools.islice(indices, size))


def batches_by_aspect(photos: list[Photo], size: int) -> Iterator[list[int]]:
    groups: dict[bool, list[int]] = {True: [], False: []}
    while True:
        for index in random.sample(range(len(photos)), len(photos)):
            group = groups[photos[index].height > photos[index].width]
            group.append(index)
            if len(group) == size:
                yield group.copy()
                group.clear()
