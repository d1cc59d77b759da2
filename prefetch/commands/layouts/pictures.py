"""Tells photos from label maps and depth maps, by their pixels."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.storage.files import LooseFile
from prefetch.workers.storage.tiff_windows import TiffWindow, layout_of

_MOST_LABELS = 64  # in one map
_MOST_PIXELS = 1 << 18  # that are looked at


class Look(NamedTuple):
    kind: Literal["labels", "colours", "two levels", "values", "photo", "unreadable"]
    sides: frozenset[int] = frozenset()  # its width and height, whichever way EXIF turns it
    colours: frozenset[tuple[int, ...]] = frozenset()  # if those are its labels

    @property
    def is_a_map(self) -> bool:
        """`two levels` is left out: with its soft edges it may as well be handwriting."""
        return self.kind in ("labels", "colours", "values")


def _size(file: BinaryIO) -> tuple[int, int]:
    from prefetch.workers.pixels.decode import read_header  # it needs OpenCV, as other commands do not

    try:
        return read_header(file, upright=False).size
    except BadSampleError:
        return 0, 0


def size_of(file: Path) -> tuple[int, int]:
    """From the header. It is (0, 0) if that cannot be read."""
    if layout := layout_of(LooseFile(str(file))):
        return layout.size
    with file.open("rb") as opened:
        return _size(opened)


def tiles_for(images: Iterable[Path], largest: int) -> dict[str, Any]:
    """A source's key for tiles, if a side of any of these images is longer than `largest`."""
    are_large = max(max(size_of(image)) for image in images) > largest
    return {"tiles": {"size": 1024, "overlap": 0.2}} if are_large else {}


def look_at(given: Path | bytes) -> Look:
    """Of a large TIFF, it looks at the middle."""
    if isinstance(given, bytes):
        return _look_at(given)
    layout = layout_of(file := LooseFile(str(given)))
    if layout is None or min(layout.size) <= 2048:
        return _look_at(file.read())
    x, y = (side // 2 for side in layout.size)
    middle = TiffWindow(file, layout, layout.around((x - 512, y - 512, x + 512, y + 512)))
    return _look_at(middle.read())._replace(sides=frozenset(layout.size))


def _look_at(data: bytes) -> Look:
    from prefetch.workers.pixels.planes import StoredMap

    try:
        stored = StoredMap.of(data)
    except BadSampleError:  # such as a satellite image of many bands
        return Look("unreadable", frozenset(_size(io.BytesIO(data))) - {0})
    sides, step = frozenset(stored.values.shape[:2]), int((stored.values[..., 0].size / _MOST_PIXELS) ** 0.5) + 1
    pixels = stored.values[::step, ::step, : 1 if stored.values.shape[2] < 3 else 3]
    if (pixels != pixels[..., :1]).any():
        if pixels.dtype != np.uint8 or stored.is_lossy or len(np.unique(pixels @ [65536, 256, 1])) > _MOST_LABELS:
            return Look("photo", sides)
        packed = np.unique(stored.values[..., :3] @ np.array([65536, 256, 1], np.int32)).tolist()
        return Look("colours", sides, frozenset((one >> 16, one >> 8 & 255, one & 255) for one in packed))
    levels = np.unique(pixels[..., 0])
    if pixels.dtype.kind == "f" and (levels != np.rint(levels)).any():
        return Look("values", sides)
    if pixels.itemsize > 1:  # instances are numbered in turn, or at least fill areas. Measurements do neither.
        are_labels = len(levels) <= _MOST_LABELS or levels[-1] < 1.2 * len(levels) or _is_flat(stored.values[::step])
        return Look("labels" if are_labels else "values", sides)
    if len(levels) <= _MOST_LABELS and not stored.is_lossy:
        return Look("labels", sides)
    return Look("two levels" if ((pixels < 32) | (pixels > 223)).mean() > 0.9 else "photo", sides)


def _is_flat(rows: Array) -> bool:
    """Whether nearly all neighbours are equal, leaving the background aside."""
    left, right = rows[:, :-1], rows[:, 1:]
    are_both_marked = (left != 0) & (right != 0)
    return bool(20 * (are_both_marked & (left != right)).sum() < are_both_marked.sum())


def map_settings(name: str, looks: list[Look]) -> tuple[str, dict[str, Any]]:
    """What to call a map that has this `name` in the dataset, and its settings."""
    kinds = {look.kind for look in looks}
    if "values" in kinds or ("dep" in name.lower() and kinds <= {"labels", "photo"}):
        return "depth", {"kind": "values"}
    if "photo" in kinds:
        return "target", {"kind": "image"}
    if "colours" in kinds:
        colours = sorted({(0, 0, 0)}.union(*(look.colours for look in looks)))
        return "mask", {"colors": list(map(list, colours))}
    return "mask", {}
