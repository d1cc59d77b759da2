"""Pascal VOC: an XML file for each image."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table, id_column, text_column
from prefetch.workers.sources.detection import ROTATED, Detection, box_around, rotated_corners, with_objects
from prefetch.workers.sources.file_names import ByStem, clean_path, is_image, stem_of
from prefetch.workers.sources.label_texts import coded, named_labels
from prefetch.workers.sources.text_files import numbered_lines, read_text


def _without_strays(stems: list[str], pictures: ByStem, folder: Path, scan_log: ScanLog) -> list[str]:
    """Subfolders also hold backups and other tools' files. An XML file there needs an image of its own."""
    claims = Counter(map(pictures.get, stems))
    kept = []
    for stem in stems:
        if "/" not in stem or stem in pictures.exact or ((name := pictures.get(stem)) and claims[name] == 1):
            kept.append(stem)
        else:
            scan_log.warn("XML files in subfolders without an image of their own, skipped", f"{folder}/{stem}.xml")
    return kept


class _Annotation(NamedTuple):
    file_name: str
    size: list[float]
    objects: list[tuple[str, Sequence[float], bool]]  # each one's class, x and y of its four corners, and `difficult`


def _image_of(stem: str, stated_name: str, pictures: ByStem, namesakes: dict[str, list[str]]) -> str:
    """`namesakes` are the images by their stems. Among several, the name that the XML file states decides."""
    found = pictures.get(stem)
    if found is None:
        return f"{stem}.jpg"
    candidates = namesakes[stem_of(found)]
    stated = [name for name in candidates if os.path.basename(name) == os.path.basename(clean_path(stated_name))]
    if len(stated or candidates) > 1:
        raise ConfigError(f"{stem} could be {' or '.join(candidates)}. Remove one, or name it in the XML's filename.")
    return (stated or candidates)[0]


class Voc(Detection, frozen=True, tag="voc"):
    """`path` holds Annotations and JPEGImages, or the XML files and images side by side."""

    path: AnyPath
    split: str | None = None  # the name of a list in ImageSets; by default every annotated image

    def __post_init__(self) -> None:
        if set(self.targets) - {"boxes", "corners"}:
            raise ValueError("a voc source has only boxes and corners")

    def files(self) -> list[Path]:
        lists = [self.path / "ImageSets" / kind / f"{self.split}.txt" for kind in ("Segmentation", "Main")]
        return [lists[0] if self.maps and lists[0].exists() else lists[1]] if self.split else []

    @property
    def leaves_out_images_without_maps(self) -> bool:
        return not self.split  # only a sixth of VOC's images have masks

    def map_folder(self, name: str) -> Path:
        return self.maps[name].path or self.path / "SegmentationClass"

    def _listed(self, annotations: ByStem, scan_log: ScanLog) -> list[str]:
        stems: dict[str, None] = {}
        for number, line in numbered_lines(read_text(self.files()[0])):
            # The lists for one class add a column of 1, 0 or -1.
            is_marked = line.split()[1:][-1:] in (["1"], ["0"], ["-1"]) and not annotations.get(line)
            stem = clean_path(line.rsplit(maxsplit=1)[0] if is_marked else line)
            stem = stem_of(stem) if (is_image(stem) or stem.endswith(".xml")) and not annotations.get(stem) else stem
            if stem in stems:
                scan_log.warn("lines that name an image again, skipped", f"{self.files()[0]}, line {number}")
            stems[stem] = None
        return list(stems)

    def scan(self, scan_log: ScanLog) -> Table:
        folder = scan_log.subfolder(self.path, "Annotations") or self.path
        root = scan_log.subfolder(self.path, "JPEGImages") or self.path
        if root == self.path != folder or (root == self.path and not any(map(is_image, scan_log.listing(root)[1]))):
            root = scan_log.subfolder(self.path, "images") or root
        annotations = ByStem(name for name in scan_log.files_under(folder) if name.lower().endswith(".xml"))
        picture_names = [name for name in scan_log.files_under(root) if is_image(name)]
        pictures = ByStem(picture_names)
        namesakes = defaultdict(list)
        for name in picture_names:
            namesakes[stem_of(name)].append(name)
        if self.maps and not self.targets:  # a set for segmentation alone has no XML files
            stems = self._listed(pictures, scan_log) if self.split else sorted(pictures.exact)
            files = text_column(_image_of(stem, "", pictures, namesakes) for stem in stems)
            return Table(len(stems), root=root, names=files, ids=id_column(stems))
        stems = self._listed(annotations, scan_log) if self.split else sorted(annotations.exact)
        stems = stems if self.split else _without_strays(stems, pictures, folder, scan_log)
        xml = [f"{folder}/{annotations.get(stem) or f'{stem}.xml'}" for stem in stems]
        if stems and picture_names and not any(map(pictures.get, stems)):
            raise ConfigError(
                f"No XML file matches an image: there are {xml[0]} and {root}/{picture_names[0]}. Give each XML file "
                "its image's name, with .xml in place of the suffix."
            )
        parsed = [_read(file, data) for file, data in zip(xml, scan_log.read_all(xml), strict=True)]
        names = [_image_of(stem, one.file_name, pictures, namesakes) for stem, one in zip(stems, parsed, strict=True)]
        if not self.split:
            for name in sorted(set(picture_names) - set(names)):
                scan_log.warn("images without an XML file, skipped", root / name)
            for name in scan_log.files_under(folder) if folder != self.path else ():
                if not name.lower().endswith(".xml"):
                    scan_log.warn("files among the annotations that are no XML, skipped", folder / name)

        for file, annotation in zip(xml, parsed, strict=True) if "corners" not in self.targets else ():
            if rotated := sum(len(set(corners[::2])) > 2 for _, corners, _ in annotation.objects):
                scan_log.count(ROTATED, file, rotated)
        images = [number for number, annotation in enumerate(parsed) for _ in annotation.objects]
        objects = [one for annotation in parsed for one in annotation.objects]
        classes = named_labels(*coded([name for name, _, _ in objects]))
        columns: dict[str, Any] = {
            "boxes": [box_around(corners) for _, corners, _ in objects],
            "corners": [corners for _, corners, _ in objects],
            "labels": classes["labels"],
            "difficult": np.array([difficult for _, _, difficult in objects], bool),
        }
        table = Table(
            len(stems),
            root=root,
            names=text_column(names),
            ids=id_column(stems),
            classes=classes["classes"],
            sizes=np.array([annotation.size for annotation in parsed], np.int64).reshape(-1, 2),
            sizes_bind=True,
        )
        form = "VOC's xmin, ymin, xmax and ymax are corners, in the pixels of the stated size"
        return with_objects(table, scan_log, images, columns, form, targets=self.targets, keep_empty=self.keep_empty)


def _read(file: str, data: bytes) -> _Annotation:
    """The parts of an object are no objects."""

    def text(element: ElementTree.Element, path: str, default: str = "") -> str:
        value = (element.findtext(path) or "").strip() or default
        if not value:
            raise ValueError(f"an object has no {path}")
        return value

    def corners(element: ElementTree.Element) -> Sequence[float]:
        def numbers(parent: str, *names: str) -> list[float]:
            return [float(text(element, f"{parent}/{name}")) for name in names]

        if element.find("robndbox") is not None:  # roLabelImg's
            x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
            return rotated_corners((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle))
        if element.find("bndbox") is None and element.find("polygon/x4") is not None:
            return numbers("polygon", *(f"{axis}{number}" for number in "1234" for axis in "xy"))
        x1, y1, x2, y2 = numbers("bndbox", "xmin", "ymin", "xmax", "ymax")
        degrees = float(text(element, "attributes/attribute[name='rotation']/value", "0"))
        degrees = degrees or float(text(element, "attributes/rotation", "0"))
        return rotated_corners((x1, y1, x2, y2), degrees) if degrees else [x1, y1, x2, y1, x2, y2, x1, y2]

    try:
        root = ElementTree.fromstring(data)
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # without any namespace
        size = [float(text(root, f"size/{side}", "0")) for side in ("width", "height")]
        elements = [*root.findall("object"), *root.findall("objects/object")]
        if not elements and any(one.tag in ("object", "bndbox", "box", "polygon") for one in root.iter()):
            raise ValueError("its objects are not `object` elements right below the root. Export it as Pascal VOC")
        objects = [
            (text(element, "name"), corners(element), text(element, "difficult", "0").lower() in ("1", "true"))
            for element in elements
        ]
        return _Annotation((root.findtext("filename") or "").strip(), size, objects)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ConfigError(f"{file} is not a usable VOC annotation: {error}.") from None
