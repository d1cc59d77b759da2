"""An object's shape, stored as one row of float32 and drawn only where it finally lands.

polygons:  0, x, y, x, y, ..., nan, nan, x, y, ...      (a pair of NaN between polygons)
runs:      1, then int32 bits: height, width, and COCO's column-major run lengths, starting with background
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefetch.shard.geometry import Affine
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError

_POLYGONS, _RUNS = 0, 1
_NOTHING = Patch(0, 0, np.zeros((0, 0), np.uint8))


def polygon_row(polygons: Sequence[Sequence[float]]) -> Array:
    row: list[float] = [_POLYGONS]
    for polygon in polygons:
        if len(polygon) >= 6:
            row += [*polygon[: len(polygon) // 2 * 2], np.nan, np.nan]
    return np.array(row, np.float32)


def runs_row(height: int, width: int, runs: Sequence[int] | str) -> Array:
    lengths = _expand_runs(runs) if isinstance(runs, str) else runs
    if sum(lengths) != height * width or min(lengths, default=0) < 0:
        raise ValueError(f"its run lengths add up to {sum(lengths)}, and not to {height} x {width}")
    return np.concatenate(
        [np.array([_RUNS], np.float32), np.array([height, width, *lengths], np.int32).view(np.float32)]
    )


def _expand_runs(text: str) -> list[int]:
    """COCO's compressed form: signed numbers in groups of 5 bits, from the fourth on relative to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - 48
        value |= (group & 0x1F) << shift
        shift += 5
        if not group & 0x20:
            value -= (1 << shift) if group & 0x10 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _pixel_range(corners: Array, window: Array) -> tuple[Array, Array]:
    """The (x, y) start and stop of the pixels in `window` whose centres may lie among `corners`."""
    start = np.maximum(np.floor(corners.min(axis=0)), window[:2])
    return start.astype(np.int64), np.maximum(np.minimum(np.ceil(corners.max(axis=0)), window[2:]), start).astype(
        np.int64
    )


@dataclass(frozen=True)
class Polygons:
    rings: list[Array]  # (k, 2) each

    def bounds(self) -> list[float]:
        points = np.concatenate(self.rings or [np.zeros((1, 2))])
        return [*points.min(axis=0), *points.max(axis=0)]

    def draw(self, affine: Affine, window: Array) -> Patch:
        """Marks the pixels whose centres lie inside any ring, by counting the edges to the left of each."""
        if not self.rings:
            return _NOTHING
        rings = [affine.points(ring) for ring in self.rings]
        start, stop = _pixel_range(np.concatenate(rings), window)
        width, height = stop - start
        if not width or not height:
            return _NOTHING
        pixels = np.zeros((height, width), np.uint8)
        for ring in rings:
            (x1, y1), (x2, y2) = (ring - start).T, np.roll(ring - start, -1, axis=0).T
            centres = np.arange(height)[:, None] + 0.5
            row, edge = np.nonzero((y1 <= centres) != (y2 <= centres))
            x = x1[edge] + (row + 0.5 - y1[edge]) * (x2 - x1)[edge] / (y2 - y1)[edge]
            crossings = np.sort(row * width + np.clip(np.ceil(x - 0.5), 0, width).astype(np.int64))
            pixels |= _paint_runs(np.diff(crossings, prepend=0, append=pixels.size)).reshape(height, width)
        return Patch(int(start[0]), int(start[1]), pixels)


@dataclass(frozen=True)
class Bitmap:
    patch: Patch

    @classmethod
    def of(cls, mask: Array) -> "Bitmap":
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        if not len(rows):
            return cls(_NOTHING)
        pixels = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] != 0
        return cls(Patch(int(columns[0]), int(rows[0]), np.ascontiguousarray(pixels).view(np.uint8)))

    def bounds(self) -> list[float]:
        x, y, pixels = self.patch
        columns, rows = np.flatnonzero(pixels.any(axis=0)), np.flatnonzero(pixels.any(axis=1))
        return [x + columns[0], y + rows[0], x + columns[-1] + 1, y + rows[-1] + 1] if len(rows) else [0] * 4

    def draw(self, affine: Affine, window: Array) -> Patch:
        """Gives each pixel the value under its centre."""
        x, y, pixels = self.patch
        corners = np.array([[x, y], [x + pixels.shape[1], y + len(pixels)]])
        start, stop = _pixel_range(affine.points(corners), window)
        if not pixels.size or (stop == start).any():
            return _NOTHING
        back = affine.inverse()
        columns, rows = (
            np.floor((np.arange(start[axis], stop[axis]) + 0.5) * back.scale[axis] + back.shift[axis]).astype(np.int64)
            - corners[0, axis]
            + 1
            for axis in (0, 1)
        )
        framed = np.pad(pixels, 1)
        return Patch(int(start[0]), int(start[1]), framed.take(rows, 0, mode="clip").take(columns, 1, mode="clip"))


Outline = Polygons | Bitmap


def outline_of(mask: Any, size: Array) -> Outline:
    """From what users give for one object: a bitmap of this (width, height), a polygon, or a list of polygons."""
    shape = (int(size[1]), int(size[0]))
    if tuple(getattr(mask, "shape", ())) == shape:
        return Bitmap.of(np.asarray(mask))
    if len(mask) and np.shape(mask[0]) == (2,):
        return Polygons([np.asarray(mask, float)])
    if not isinstance(mask, list | tuple):
        raise ValueError(f"a mask has the shape {np.shape(mask)}, and its image {shape}")
    return Polygons([np.asarray(ring, float).reshape(-1, 2) for ring in mask if len(ring)])


def _paint_runs(lengths: Array) -> Array:
    return np.repeat((np.arange(len(lengths)) % 2).astype(np.uint8), lengths)


def read_row(row: Array, scale: Array, size: Array) -> Outline:
    """`scale` turns a polygon's stored coordinates into pixels, of a picture of this (width, height)."""
    if row[0] == _RUNS:
        numbers = row[1:].view(np.int32)
        if numbers[0] != numbers[1] and (numbers[:2] == size).all():
            raise BadSampleError(f"a mask has the RLE size {numbers[:2].tolist()}, whose height and width are swapped")
        return Bitmap.of(_paint_runs(numbers[2:]).reshape(numbers[1], numbers[0]).T)
    points = row[1:].reshape(-1, 2) * scale
    ends = np.flatnonzero(np.isnan(points[:, 0]))
    return Polygons([points[first + 1 : last] for first, last in zip([-1, *ends], ends, strict=False)])
