"""DOTA: a text file of oriented boxes for each image."""

import re
from pathlib import Path

import numpy as np

from prefetch.errors import ConfigError
from prefetch.shard.oriented_boxes import bounds_of
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table, id_column, text_column
from prefetch.workers.sources.detection import Detection, Target, with_objects
from prefetch.workers.sources.file_names import ByStem, images_under, stem_of
from prefetch.workers.sources.label_texts import coded, named_labels
from prefetch.workers.sources.text_files import decoded_text, numbered_lines

_HEADING = re.compile(r"['\"]?[a-z_ ]+['\"]?:", re.IGNORECASE)  # such as imagesource:GoogleEarth
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d)?"
OBJECT_LINE = re.compile(rf"((?:{_NUMBER}\s+){{8}})(\S.*?)(?:\s+([012]))?")


class Dota(Detection, frozen=True, tag="dota", kw_only=True):
    """Each line of `annotations/a.txt` has four corners in pixels, a class, and perhaps whether it is difficult."""

    images: AnyPath
    annotations: AnyPath
    targets: tuple[Target, ...] = ("boxes", "corners")

    def __post_init__(self) -> None:
        if set(self.targets) - {"boxes", "corners"}:
            raise ValueError("a dota source has only boxes and corners")

    def origin(self) -> str:
        return str(self.annotations)

    def _paired(self, scan_log: ScanLog) -> dict[str, Path]:
        """Each image that has a file, with that file."""
        images = images_under(self.images, scan_log, (".txt",))
        texts = ByStem(name for name in scan_log.files_under(self.annotations) if name.lower().endswith(".txt"))
        files = {image: file for image in images if (file := texts.get(stem_of(image)))}
        if images and not files:
            raise ConfigError(
                f"no image has an annotation: for {self.images / images[0]} it would be {self.annotations}/"
                f"{stem_of(images[0])}.txt. To load the images alone, use a folder source."
            )
        for image in (image for image in images if image not in files):
            scan_log.warn("images without an annotation file, skipped", self.images / image)
        for file in sorted(set(texts.exact.values()) - set(files.values())):
            scan_log.warn("annotation files that match no image, skipped", self.annotations / file)
        return {image: self.annotations / file for image, file in files.items()}

    def scan(self, scan_log: ScanLog) -> Table:
        files = self._paired(scan_log)
        images, objects = [], []
        for image, (file, data) in enumerate(
            zip(files.values(), scan_log.read_all(map(str, files.values())), strict=True)
        ):
            for number, line in numbered_lines(decoded_text(data, file)):
                if match := OBJECT_LINE.fullmatch(line):
                    images.append(image)
                    objects.append(match.groups())
                elif not _HEADING.match(line):
                    raise ConfigError(f"{file}, line {number}: {line[:80]!r} is not eight coordinates and a class.")
        corners = np.array([numbers.split() for numbers, _, _ in objects], np.float32).reshape(-1, 4, 2)
        if len(corners) and abs(corners).max() <= 1:
            raise ConfigError("no coordinate is above 1, and DOTA's are pixels. YOLO's oriented boxes need type: yolo.")
        classes = named_labels(*coded([name for _, name, _ in objects]))
        columns = {
            "boxes": bounds_of(corners),
            "corners": corners,
            "labels": classes["labels"],
            "difficult": np.array([level not in (None, "0") for _, _, level in objects], bool),
        }
        table = Table(
            len(files),
            root=self.images,
            names=text_column(files),
            ids=id_column(list(map(stem_of, files))),
            classes=classes["classes"],
        )
        form = "DOTA's corners are in pixels"
        return with_objects(table, scan_log, images, columns, form, targets=self.targets, keep_empty=self.keep_empty)
