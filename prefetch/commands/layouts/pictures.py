"""Tells photos from label maps and depth maps, by their pixels."""

import io
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from prefetch.workers.faults import BadSampleError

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


def size_of(file: Path) -> tuple[int, int]:
    """From the header, however large the image is. It is (0, 0) if that cannot be read."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(file) as image:
            return image.size
    except (OSError, ValueError):
        return 0, 0
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def look_at(given: Path | bytes) -> Look:
    from prefetch.workers.pixels.planes import StoredMap  # it needs OpenCV, as other commands do not

    data = given if isinstance(given, bytes) else given.read_bytes()
    try:
        stored = StoredMap.of(data)
    except BadSampleError:
        try:  # such as a satellite image of many bands
            return Look("unreadable", frozenset(Image.open(io.BytesIO(data)).size))
        except (OSError, ValueError, Image.DecompressionBombError):
            return Look("unreadable")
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
    if pixels.itemsize > 1:  # the numbers of instances follow one another, and measurements leave gaps
        return Look("labels" if len(levels) <= _MOST_LABELS or levels[-1] < 1.2 * len(levels) else "values", sides)
    if len(levels) <= _MOST_LABELS and not stored.is_lossy:
        return Look("labels", sides)
    return Look("two levels" if ((pixels < 32) | (pixels > 223)).mean() > 0.9 else "photo", sides)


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
