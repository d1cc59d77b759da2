"""A source for LabelMe's JSON files. `python examples/labelme.py FOLDER` draws a batch into labelme.png."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prefetch import Loader, Sample, Source, Stream, orders, transforms


@dataclass
class LabelMe(Source):  # in YAML: {type: "labelme:LabelMe", path: a/folder}
    path: Path

    def samples(self) -> Iterator[Sample]:
        for file in sorted(self.path.rglob("*.json")):
            content = json.loads(file.read_text(encoding="utf-8-sig"))
            yield Sample(
                image=file.parent / content["imagePath"].replace("\\", "/"),
                labels=[shape["label"] for shape in content["shapes"]],
                masks=[outline(shape, file) for shape in content["shapes"]],  # the boxes follow from them
                name=str(file.relative_to(self.path)),
            )


def outline(shape: dict, file: Path) -> np.ndarray:
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if kind == "rectangle":
        (x1, y1), (x2, y2) = points.min(axis=0), points.max(axis=0)
        return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    if kind == "circle":
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        return points[0] + np.linalg.norm(points[1] - points[0]) * np.column_stack([np.cos(angles), np.sin(angles)])
    if kind != "polygon":
        raise ValueError(f"{file} has a {kind}, which encloses no area")
    return points


if __name__ == "__main__":
    steps = [transforms.ScaleJitter(512, scale=(0.5, 1.5)), transforms.Flip()]
    with Loader(Stream(LabelMe(Path(sys.argv[1])), 8, order=orders.Shuffle(), tail="wrap", transforms=steps)) as loader:
        next(iter(loader)).show().save("labelme.png")
