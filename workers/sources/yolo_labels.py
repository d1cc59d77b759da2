"""Finds and reads the label files of a YOLO dataset."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from prefetch.errors import ConfigError
from prefetch.workers.index.scan_log import ScanLog, folded
from prefetch.workers.sources.file_names import IMAGE_SUFFIXES, is_image, stem_of
from prefetch.workers.sources.text_files import decoded_text, numbered_lines

CLASS_LISTS = ("classes.txt", "obj.names")

_NO_LABELS = (*CLASS_LISTS, "train.txt", "val.txt", "valid.txt", "test.txt")
_IMAGE_FOLDER = re.compile(r"(.*)/(?:jpeg)?images(/.*|)", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]+|\d+")
_STARTS_WITH_AN_OBJECT = re.compile(rb"\W*\d[\d.]*([ \t,]+[-+.\de]+){4}")


def _words(path: str) -> tuple[str, ...]:
    """Of a file's name, without its suffixes and leading zeros."""
    words = _WORD.findall(folded(stem_of(os.path.basename(path))))
    return tuple(word.lstrip("0") for word in words if word not in (*IMAGE_SUFFIXES, "txt"))


def _with_an_end_cut(words: tuple[str, ...]) -> set[tuple[str, ...]]:
    return {words[:cut] for cut in range(1, len(words) + 1)} | {words[cut:] for cut in range(len(words))}


def _lookalikes(images: list[str], label_files: list[str]) -> tuple[str, str] | None:
    """An image and a label file of which one has the other's name, perhaps with more words before or after it."""
    for shorter, longer in ((images, label_files), (label_files, images)):
        by_words = {_words(path): path for path in shorter}
        for path in longer:
            for words in sorted(_with_an_end_cut(_words(path)) & by_words.keys()):
                return (by_words[words], path) if shorter is images else (path, by_words[words])
    return None


class LabelFiles:
    """An image's file is in `labels` where the image is in `images`, or else beside the image."""

    def __init__(self, scan_log: ScanLog) -> None:
        self._scan_log = scan_log
        self._expected: set[str] = set()
        self._folders = cache(self._folders_for)
        self._is_folder = cache(scan_log.is_folder)
        self._texts = cache(self._texts_in)
        self._stems = cache(lambda folder: {stem_of(name) for name in self._files_in(folder) if is_image(name)})

    def _folders_for(self, images: str) -> list[str]:
        match = _IMAGE_FOLDER.fullmatch(images)
        if not match:
            return [images]
        labels = self._scan_log.subfolder(match[1] or "/", "labels") or f"{match[1]}/labels"
        return [f"{labels}{match[2]}", images]

    def _files_in(self, folder: str) -> list[str]:
        return self._scan_log.listing(folder)[1] if self._is_folder(folder) else []

    def _texts_in(self, folder: str) -> dict[str, str]:
        """By their own names and, less firmly, by their folded ones."""
        names = [name for name in self._files_in(folder) if name.lower().endswith(".txt")]
        return {folded(name): name for name in names} | {name: name for name in names}

    def _tried(self, image: str) -> list[str]:
        folder, name = os.path.split(image)
        return [f"{place}/{stem_of(name)}.txt" for place in self._folders(folder)]

    def _find(self, image: str) -> str | None:
        for folder, name in map(os.path.split, self._tried(image)):
            texts = self._texts(folder)
            found = texts.get(name) or texts.get(folded(name))
            # A.jpg does not take a.txt from a.jpg.
            if found and (stem_of(found) == stem_of(name) or stem_of(found) not in self._stems(os.path.dirname(image))):
                return f"{folder}/{found}"
            if texts.keys() - _NO_LABELS:  # the labels are here, so a text beside the image is something else
                break
        return None

    def expect_all_under(self, images: Path) -> None:
        """For a split that is a whole folder, so that label files in other subfolders are noticed too."""
        labels = self._folders(str(images))[0]
        if self._is_folder(labels):
            self._expected |= {f"{labels}/{name}" for name in self._scan_log.files_under(labels)}

    def of(self, images: Sequence[str]) -> list[str | None]:
        return [self._find(image) for image in images]

    def require_matches(self, images: Sequence[str], files: Sequence[str | None], may_have_none: bool) -> None:
        """An image without a label file is background, unless there are signs that its file was missed."""
        bare = [image for image, file in zip(images, files, strict=True) if file is None]
        orphans = self._orphans(images, files)
        if bare:
            contents = zip(orphans, self._scan_log.read_all(orphans), strict=True)
            unused = [file for file, data in contents if _STARTS_WITH_AN_OBJECT.match(data)]
            pair = _lookalikes(bare, unused)
            if pair or len(unused) > len(images) - len(bare):
                image, file = pair or (bare[0], unused[0])
                raise ConfigError(
                    f"{len(unused):,} label files match no image, such as {file}, and {len(bare):,} images have no "
                    f"label file, such as {image}. Its file must be {self._tried(image)[0]}, and be empty if it has "
                    "no objects. To load the images alone, set targets: []."
                )
            if not any(files) and not may_have_none:
                raise ConfigError(
                    f"no image has a label file: for {bare[0]} it would be {' or '.join(self._tried(bare[0]))}. To "
                    "load the images alone, set targets: []."
                )
            say = self._scan_log.count if any(files) else self._scan_log.warn
            tried = " and ".join(self._tried(bare[0]))
            say("images without a label file, used as background", f"{bare[0]}, tried {tried}", len(bare))
        if orphans:
            self._scan_log.warn("label files that match no image, skipped", orphans[0], len(orphans))

    def _orphans(self, images: Sequence[str], files: Sequence[str | None]) -> list[str]:
        # A list may use only some of a folder's images. The label files of the others are not lost.
        folders = {os.path.dirname(image) for image in images}
        owned = {self._find(f"{at}/{name}") for at in folders for name in self._files_in(at) if is_image(name)}
        met = {f"{at}/{name}" for folder in folders for at in self._folders(folder) for name in self._files_in(at)}
        names = {file: os.path.basename(file).lower() for file in sorted((met | self._expected) - owned - set(files))}
        return [
            file
            for file, name in names.items()
            if name.endswith(".txt") and name not in _NO_LABELS and not name.startswith("readme")
        ]


class Found(NamedTuple):
    """A row for each object. A box is its four corners."""

    images: list[int]
    labels: list[int]
    polygons: list[list[float]]
    are_boxes: list[bool]
    keypoints: list[list[float]]  # if they are wanted: the numbers after the box


def _has_more_columns(values: list[float]) -> bool:
    """Whether this looks like a box with keypoints, or with a confidence and a track's number."""
    more = values[4:] if min(values[2:4]) > 0 else []
    if len(more) == 2:
        return more[1].is_integer()
    if more and len(more) % 3 == 0 and set(more[2::3]) <= {0, 1, 2}:  # x, y and visibility
        return True
    x, y, width, height = values[:4]

    def lie_in_the_box(step: int) -> bool:
        points = [point for point in zip(more[::step], more[1::step], strict=True) if any(point)]
        return bool(points) and all(abs(px - x) <= width / 2 and abs(py - y) <= height / 2 for px, py in points)

    # The first two corners of a small polygon, taken for a box, would hold its other corners too.
    is_small_polygon = math.dist(values[:2], values[2:4]) < min(width, height) / 2
    return not is_small_polygon and any(len(more) % step == 0 and lie_in_the_box(step) for step in (2, 3))


def _polygon(values: list[float], place: str) -> list[float]:
    if len(values) < 4 or len(values) % 2:
        raise ConfigError(f"{place} has {len(values)} coordinates: no box (4) and no polygon.")
    if not all(abs(value) <= 2 for value in values):
        raise ConfigError(f"{place}: coordinates must be shares of the image's size, from 0 to 1.")
    if len(values) > 4:
        return values
    x, y, width, height = values
    left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return [left, top, right, top, right, bottom, left, bottom]


def _keypoints(values: list[float], count: int, place: str) -> list[float]:
    if values and len(values) != count:
        raise ConfigError(f"{place} has {len(values)} numbers after its box, and kpt_shape calls for {count}.")
    if not all(abs(value) <= 2 for value in values):
        raise ConfigError(f"{place}: keypoints must be shares of the image's size, with a visibility of 0, 1 or 2.")
    return values or [0] * count


def classes_in(files: Sequence[str | None], scan_log: ScanLog) -> set[str]:
    """The class numbers that the files use, as whole numbers in text."""
    return {line.split()[0].partition(".")[0] for _, _, lines in _read_all(files, scan_log) for _, line in lines}


def _read_all(files: Sequence[str | None], scan_log: ScanLog) -> Iterator[tuple[int, str, list[tuple[int, str]]]]:
    """The number, the file and the lines of each image that has a file."""
    present = [(image, file) for image, file in enumerate(files) if file]
    for (image, file), data in zip(present, scan_log.read_all(file for _, file in present), strict=True):
        yield image, file, numbered_lines(decoded_text(data, file))


def read_objects(
    files: Sequence[str | None],
    numbers: list[int],
    has_keypoints: bool,
    wants_polygons: bool,
    keypoint_values: int | None,
    scan_log: ScanLog,
) -> Found:
    """`numbers` are those that the classes have in the files. `keypoint_values` follow each box, if they are wanted."""
    rows = []
    for image, file, lines in _read_all(files, scan_log):
        for number, line in lines:
            try:
                label, *values = map(float, line.split())
            except ValueError:
                raise ConfigError(
                    f"{file}, line {number}: {line[:80]!r} is not numbers with spaces between them."
                ) from None
            rows.append((image, label, values, f"{file}, line {number}"))

    longer = [(values, place) for _, _, values, place in rows if len(values) > 4]
    only_boxes = has_keypoints
    odd = [(values, place) for values, place in longer if _has_more_columns(values)]
    if odd and not has_keypoints and 2 * len(odd) >= len(longer):  # a real polygon seldom looks so
        is_no_polygon = any(len(values) % 2 or max(values) >= 2 for values, _ in odd)
        only_boxes = is_no_polygon and len(odd) == len(longer)
        if only_boxes:
            scan_log.warn("lines with keypoints or a confidence, of which only the box is used", odd[0][1], len(odd))
        elif not wants_polygons:
            raise ConfigError(
                f"{odd[0][1]} could be a polygon, or a box with keypoints or a confidence. For polygons, add masks or "
                "corners to `targets`. For boxes with further columns, put `kpt_shape` into data.yaml."
            )

    labels: dict[float, int] = {number: label for label, number in enumerate(numbers)}
    found = Found([], [], [], [], [])
    for image, label, values, place in rows:
        if label not in labels:
            known = f"{len(numbers)} classes, from {min(numbers, default=0)} to {max(numbers, default=0)}"
            raise ConfigError(f"{place}: the class is {label:g}, and the dataset names {known}.")
        found.images.append(image)
        found.labels.append(labels[label])
        found.polygons.append(_polygon(values[:4] if only_boxes else values, place))
        found.are_boxes.append(only_boxes or len(values) == 4)
        if keypoint_values:
            found.keypoints.append(_keypoints(values[4:], keypoint_values, place))
    return found
