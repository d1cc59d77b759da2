"""An object's shape, stored as one row of float32 and drawn only where it finally lands.

polygons:  0, x, y, x, y, ..., nan, nan, x, y, ...      (a pair of NaN between polygons)
runs:      1, then int32 bits: height, width, and COCO's column-major run lengths, starting with background
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prefetch.shard.geometry import Homography, ScaleShift
from prefetch.shard.masks import Patch
from prefetch.shard.run_lengths import expand_runs
from prefetch.system.arrays import Array

POLYGONS, RUNS = 0, 1
NOTHING = Patch(0, 0, np.zeros((0, 0), np.uint8))
EVERYWHERE = np.array([-1e9, -1e9, 1e9, 1e9])

STILL = ScaleShift(np.ones(2), np.zeros(2))


def polygon_row(polygons: Sequence[Sequence[float]]) -> Array:
    row: list[float] = [POLYGONS]
    for polygon in polygons:
        if len(polygon) >= 6:
            row += [*polygon[: len(polygon) // 2 * 2], np.nan, np.nan]
    return np.array(row, np.float32)


def runs_row(height: int, width: int, runs: Sequence[int] | str) -> Array:
    lengths = expand_runs(runs) if isinstance(runs, str) else runs
    if sum(lengths) != height * width or min(lengths, default=0) < 0:
        raise ValueError(f"its run lengths add up to {sum(lengths)}, and not to {height} x {width}")
    return np.concatenate(
        [np.array([RUNS], np.float32), np.array([height, width, *lengths], np.int32).view(np.float32)]
    )


def pixel_range(corners: Array, window: Array) -> tuple[Array, Array]:
    """The (x, y) start and stop of the pixels whose centres lie in `window`, and may lie among `corners`."""
    start = np.maximum(np.floor(corners.min(axis=0)), np.ceil(window[:2] - 0.5))
    stop = np.minimum(np.ceil(corners.max(axis=0)), np.ceil(window[2:] - 0.5))
    return start.astype(np.int64), np.maximum(stop, start).astype(np.int64)


class Polygons(NamedTuple):
    rings: list[Array]  # (k, 2) each

    def draw(self, affine: ScaleShift, window: Array) -> Patch:
        """Marks the pixels whose centres lie inside any ring, by counting the edges to the left of each."""
        if not self.rings:
            return NOTHING
        rings = [affine.points(ring) for ring in self.rings]
        start, stop = pixel_range(np.concatenate(rings), window)
        width, height = (stop - start).tolist()
        if not width or not height:
            return NOTHING
        pixels = _filled(rings[0] - start, width, height)
        for ring in rings[1:]:
            pixels |= _filled(ring - start, width, height)
        return Patch(int(start[0]), int(start[1]), pixels)


def _filled(ring: Array, width: int, height: int) -> Array:
    x, y = np.concatenate([ring, ring[:1]]).T
    first_rows = np.minimum(np.maximum(np.ceil(y - 0.5), 0), height).astype(np.int64)  # at or below each corner
    counts = abs(first_rows[1:] - first_rows[:-1])  # of the rows that each edge crosses
    edge = np.arange(len(counts)).repeat(counts)
    row = np.arange(len(edge)) + (np.minimum(first_rows[1:], first_rows[:-1]) - counts.cumsum() + counts)[edge]
    at = x[edge] + (row + 0.5 - y[edge]) * (x[1:] - x[:-1])[edge] / (y[1:] - y[:-1])[edge]
    crossings = np.sort(row * width + np.minimum(np.maximum(np.ceil(at - 0.5), 0), width).astype(np.int64))
    edges = np.concatenate([[0], crossings, [width * height]])
    return paint_runs(edges[1:] - edges[:-1]).reshape(height, width)


class Bitmap(NamedTuple):
    patch: Patch

    @property
    def is_empty(self) -> bool:
        return not self.patch.pixels.size

    @classmethod
    def of(cls, mask: Array, x: int = 0, y: int = 0) -> "Bitmap":
        """Without the empty margins of `mask`, whose corner lies at (x, y)."""
        rows = np.flatnonzero(mask.any(axis=1))
        if not len(rows):
            return cls(NOTHING)
        mask = mask[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(mask.any(axis=0))
        pixels = mask[:, columns[0] : columns[-1] + 1] != 0
        return cls(Patch(x + int(columns[0]), y + int(rows[0]), np.ascontiguousarray(pixels).view(np.uint8)))

    def bounds(self, window: Array) -> list[float]:
        x, y, pixels = self.draw(STILL, window)
        columns, rows = np.flatnonzero(pixels.view(bool).any(axis=0)), np.flatnonzero(pixels.view(bool).any(axis=1))
        return [x + columns[0], y + rows[0], x + columns[-1] + 1, y + rows[-1] + 1] if len(rows) else [0] * 4

    def warped(self, affine: ScaleShift, window: Array, warp: Homography, canvas: Array) -> "Bitmap":
        import cv2  # only workers come here, and the trainer does not load it

        x, y, pixels = self.draw(affine, window)
        box = warp.boxes(np.array([[x, y, x + pixels.shape[1], y + len(pixels)]]))
        start, stop = pixel_range(box.reshape(2, 2), canvas)
        if not pixels.size or (stop == start).any():
            return Bitmap(NOTHING)
        before, after = (ScaleShift(np.ones(2), shift).matrices() for shift in (np.array([x, y]) + 0.5, -0.5 - start))
        warped = cv2.warpPerspective(
            pixels, after @ warp.matrices @ before, (stop - start).tolist(), flags=cv2.INTER_NEAREST
        )
        return Bitmap(Patch(int(start[0]), int(start[1]), warped))

    def draw(self, affine: ScaleShift, window: Array) -> Patch:
        """Gives each pixel the value under its centre."""
        x, y, pixels = self.patch
        corners = np.array([[x, y], [x + pixels.shape[1], y + len(pixels)]])
        moved = affine.points(corners)
        start, stop = pixel_range(moved, window)
        if not pixels.size or (stop == start).any():
            return NOTHING
        if (abs(affine.scale) == 1).all() and not (moved % 1).any():  # only shifted or flipped
            (x1, y1), (x2, y2) = (np.array([start, stop]) - moved.min(axis=0)).astype(int).tolist()
            return Patch(
                int(start[0]), int(start[1]), pixels[:: int(affine.scale[1]), :: int(affine.scale[0])][y1:y2, x1:x2]
            )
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


def paint_runs(lengths: Array) -> Array:
    return np.repeat((np.arange(len(lengths)) % 2).astype(np.uint8), lengths)
