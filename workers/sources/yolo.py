"""YOLO: a data.yaml, and a text file of boxes or polygons for each image."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.schema import suggestion
from prefetch.workers.journal import Journal
from prefetch.workers.outlines import polygon_row
from prefetch.workers.sources.base import clean_path, images_under, read_lines
from prefetch.workers.sources.detection import Detection
from prefetch.workers.table import Table, id_column, text_column
from prefetch.yamlfile import read_yaml

_SAME_SPLIT = {"val": "valid", "valid": "val"}


def _label_file(image: str) -> Path:
    """In `labels` where the image is in `images` and that exists, and otherwise beside the image."""
    before, found, after = image.rpartition("/images/")
    beside = not found or not os.path.isdir(f"{before}/labels")
    return Path(image if beside else f"{before}/labels/{after}").with_suffix(".txt")


class YoloSource(Detection, frozen=True, tag="yolo"):
    path: Path  # data.yaml, or its folder
    split: str = "train"

    def __post_init__(self) -> None:
        if "keypoints" in self.targets:
            raise ValueError("a yolo source has only boxes and masks")

    @property
    def _file(self) -> Path:
        return self.path / "data.yaml" if self.path.is_dir() else self.path

    def files(self) -> list[Path]:
        return [self._file]

    def folders(self) -> list[Path]:
        return [_label_file(image) for image in self._images(self._description())]

    def _description(self) -> dict[str, Any]:
        description = read_yaml(self._file)
        if not isinstance(description, dict) or not isinstance(description.get("names"), list | dict):
            raise ConfigError(f"{self._file} has no list of class names under `names`.")
        return description

    def _images(self, description: dict[str, Any]) -> list[str]:
        entries = description.get(self.split) or description.get(_SAME_SPLIT.get(self.split, ""))
        if not entries:
            splits = [key for key in ("train", "val", "valid", "test") if description.get(key)]
            raise ConfigError(f"{self._file} has no split {self.split!r}. {suggestion(self.split, splits)}")
        home, images = self._file.parent, []
        base = home / clean_path(str(description.get("path") or ""))
        for entry in map(clean_path, map(str, entries if isinstance(entries, list) else [entries])):
            # Roboflow writes ../train/images for ./train/images, and `path` often names another machine's folder.
            places = [Path(os.path.abspath(p)) for p in (base / entry, home / entry, home / entry.removeprefix("../"))]
            place = next((place for place in places[:: -1 if entry.startswith("../") else 1] if place.exists()), None)
            if place is None:
                raise ConfigError(f"{self._file} puts {self.split} at {entry}, but there is no {places[0]}.")
            if place.is_dir():
                images += [f"{place}/{name}" for name in images_under(place)]
            else:
                images += [os.path.abspath(place.parent / clean_path(line)) for _, line in read_lines(place)]
        return images

    def scan(self, journal: Journal) -> Table:
        description = self._description()
        names = description["names"]
        if isinstance(names, dict):
            by_text = {str(number): name for number, name in names.items()}
            if set(by_text) != set(map(str, range(len(names)))):
                raise ConfigError(f"{self._file}: the keys of `names` must count from 0 without a gap.")
            names = [by_text[str(number)] for number in range(len(names))]
        paths = self._images(description)
        images, labels, polygons = [], [], []
        for number, path in enumerate(paths):
            journal.at("index", path)
            for label, polygon in _read(_label_file(path), len(names), "kpt_shape" in description):
                images.append(number)
                labels.append(label)
                polygons.append(polygon)
        boxes = [(min(p[::2]), min(p[1::2]), max(p[::2]), max(p[1::2])) for p in polygons]
        outlines = [polygon_row([polygon]) for polygon in polygons] if "masks" in self.targets else []
        root = Path(os.path.commonpath([os.path.dirname(path) for path in paths] or [str(self._file.parent)]))
        return Table(
            len(paths),
            root=root,
            names=text_column(os.path.relpath(path, root) for path in paths),
            ids=id_column([Path(path).stem for path in paths]),
            classes=list(map(str, names)),
            **self.table_columns(len(paths), images, {"boxes": boxes, "labels": labels}, outlines, relative=True),
        )


def _read(file: Path, classes: int, has_keypoints: bool) -> list[tuple[int, list[float]]]:
    """Each object's class and polygon. A box is its four corners."""
    objects = []
    for number, line in read_lines(file) if file.exists() else []:
        try:
            label, *values = map(float, line.split())
        except ValueError:
            raise ConfigError(
                f"{file}, line {number}: {line[:80]!r} is not numbers with spaces between them."
            ) from None
        values = values[:4] if has_keypoints else values
        if not (label.is_integer() and 0 <= label < classes):
            raise ConfigError(f"{file}, line {number}: the class is {label:g}, and data.yaml names 0 to {classes - 1}.")
        if len(values) < 4 or len(values) % 2:
            raise ConfigError(f"{file}, line {number} has {len(values)} coordinates: no box (4) and no polygon.")
        if not np.abs(values).max() <= 2:
            raise ConfigError(f"{file}, line {number}: coordinates must be shares of the image's size, from 0 to 1.")
        if len(values) == 4:
            x, y, width, height = values
            left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            values = [left, top, right, top, right, bottom, left, bottom]
        objects.append((int(label), values))
    return objects
