"""Pascal VOC: an XML file for each image."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from prefetch.errors import ConfigError
from prefetch.workers.journal import Journal
from prefetch.workers.sources.base import images_under, is_stray, read_lines, require_folder
from prefetch.workers.sources.detection import Detection
from prefetch.workers.table import Table, id_column, text_column


class VocSource(Detection, frozen=True, tag="voc"):
    """`path` holds Annotations and JPEGImages, or the XML files and images side by side."""

    path: Path
    split: str | None = None  # the name of a list in ImageSets/Main; by default every annotated image

    def __post_init__(self) -> None:
        if set(self.targets) - {"boxes"}:
            raise ValueError("a voc source has only boxes")

    def _folder(self, name: str) -> Path:
        return self.path / name if (self.path / name).is_dir() else self.path

    def files(self) -> list[Path]:
        return [self.path / "ImageSets/Main" / f"{self.split}.txt"] if self.split else []

    def folders(self) -> list[Path]:
        return [self._folder("JPEGImages"), *sorted(self._folder("Annotations").glob("*.xml"))]

    def _stems(self) -> list[str]:
        if self.split:
            # The lists for one class add a column of 1, 0 or -1.
            lines = (line for _, line in read_lines(self.files()[0]))
            return [
                line.rsplit(maxsplit=1)[0] if line.split()[1:][-1:] in (["1"], ["0"], ["-1"]) else line
                for line in lines
            ]
        files = require_folder(self._folder("Annotations")).glob("*.xml")
        return sorted(file.stem for file in files if not is_stray(file.name))

    def scan(self, journal: Journal) -> Table:
        stems, root = self._stems(), self._folder("JPEGImages")
        pictures = {name.rpartition(".")[0]: name for name in images_under(root)}
        sizes, images, objects = [], [], []
        for number, stem in enumerate(stems):
            file = self._folder("Annotations") / f"{stem}.xml"
            journal.at("index", str(file))
            size, found = _read(file)
            sizes.append(size)
            images += [number] * len(found)
            objects += found
        classes = sorted({name for name, _, _ in objects})
        columns: dict[str, Any] = {
            "boxes": [box for _, box, _ in objects],
            "labels": [classes.index(name) for name, _, _ in objects],
            "difficult": np.array([difficult for _, _, difficult in objects], bool),
        }
        return Table(
            len(stems),
            root=root,
            names=text_column(pictures.get(stem, f"{stem}.jpg") for stem in stems),
            ids=id_column(stems),
            classes=classes,
            sizes=np.array(sizes, np.int64).reshape(-1, 2),
            sizes_bind=True,
            **self.table_columns(len(stems), images, columns),
        )


def _read(file: Path) -> tuple[list[float], list[tuple[str, list[float], bool]]]:
    """The stated size, and each object's class, corners and `difficult`. The parts of an object are no objects."""

    def text(element: ElementTree.Element, path: str, default: str = "") -> str:
        value = (element.findtext(path) or "").strip() or default
        if not value:
            raise ValueError(f"an object has no {path}")
        return value

    try:
        root = ElementTree.parse(file).getroot()
        size = [float(text(root, f"size/{side}", "0")) for side in ("width", "height")]
        return size, [
            (
                text(element, "name"),
                [float(text(element, f"bndbox/{corner}")) for corner in ("xmin", "ymin", "xmax", "ymax")],
                text(element, "difficult", "0").lower() in ("1", "true"),
            )
            for element in root.findall("object")
        ]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ConfigError(f"{file} is not a usable VOC annotation: {error}.") from None
