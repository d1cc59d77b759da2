"""The shapes of all objects in an image, which move together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from prefetch.shard.geometry import Homography, ScaleShift, clipped
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.index.table import Ragged
from prefetch.workers.targets.mask_shapes import (
    EVERYWHERE,
    RUNS,
    STILL,
    Bitmap,
    Outline,
    Polygons,
    paint_runs,
)


class _Vertices(NamedTuple):
    """The polygons of many objects in flat arrays, since an image may have thousands."""

    points: Array  # (k, 2), one ring after the other
    rings: Array  # (k,) the number of each point's ring
    owners: Array  # (k,) the row of each point's object

    @classmethod
    def of(cls, shapes: Sequence["Outline"]) -> "_Vertices":
        rings = [shape.rings if isinstance(shape, Polygons) else () for shape in shapes]
        every_ring = list(chain.from_iterable(rings))
        numbers = np.arange(len(every_ring)).repeat(list(map(len, every_ring)))
        owners = np.arange(len(shapes)).repeat(list(map(len, rings)))
        return cls(np.concatenate([np.empty((0, 2)), *every_ring]), numbers, owners[numbers])

    def clipped(self, windows: Array) -> "_Vertices":
        """Each polygon's part within its object's rectangle (Sutherland and Hodgman)."""
        points, rings, owners = self
        for side in range(4):
            inside = (points[:, side % 2] - windows[owners, side]) * (1 if side < 2 else -1)
            if (inside < 0).any():
                starts, following = _starts(rings), np.arange(1, len(rings) + 1)
                following[np.append(starts[1:], len(rings)) - 1] = starts
                crossing = np.flatnonzero((inside < 0) != (inside[following] < 0))
                share = inside[crossing] / (inside[crossing] - inside[following[crossing]])
                crossings = points[crossing] + share[:, None] * (points[following[crossing]] - points[crossing])
                counts = (inside >= 0).astype(np.int64)  # of the points that each one becomes
                counts[crossing] += 1
                points, rings, owners = points.repeat(counts, axis=0), rings.repeat(counts), owners.repeat(counts)
                points[counts.cumsum()[crossing] - 1] = crossings
        return _Vertices(points, rings, owners)

    def only(self, rows: Array, count: int) -> "_Vertices":
        """Those of some of the `count` objects. `rows` rise."""
        places = np.full(count, -1)
        places[rows] = np.arange(len(rows))
        kept = np.flatnonzero(places[self.owners] >= 0)
        return _Vertices(self.points.take(kept, axis=0), self.rings[kept], places[self.owners[kept]])

    def polygons(self, row: int) -> Polygons:
        first, last = self.owners.searchsorted([row, row + 1]).tolist()
        points, rings = self.points[first:last], self.rings[first:last]
        if first == last or rings[0] == rings[-1]:
            return Polygons([points] if len(points) else [])
        return Polygons(np.split(points, _starts(rings)[1:]))

    def bounds(self, count: int) -> Array:
        bounds, starts = np.zeros((count, 4), np.float32), _starts(self.owners)
        if len(starts):
            bounds[self.owners[starts], :2] = np.minimum.reduceat(self.points, starts)
            bounds[self.owners[starts], 2:] = np.maximum.reduceat(self.points, starts)
        return bounds


def _starts(numbers: Array) -> Array:
    """Where each run of equal numbers starts."""
    return np.flatnonzero(np.diff(numbers, prepend=-1))


@dataclass(frozen=True)
class Outlines:
    """The shapes of n objects, and for each the way from its own coordinates to the canvas. They are drawn last."""

    vertices: _Vertices
    bitmaps: dict[int, Bitmap]  # by row, for the objects that have one in place of polygons
    affines: ScaleShift  # (n, 2) each
    windows: Array  # (n, 4) the rectangles that crops have left

    @classmethod
    def of(cls, shapes: Sequence[Outline]) -> "Outlines":
        bitmaps = {row: shape for row, shape in enumerate(shapes) if isinstance(shape, Bitmap)}
        return cls.unmoved(_Vertices.of(shapes), bitmaps, len(shapes))

    @classmethod
    def unmoved(cls, vertices: _Vertices, bitmaps: dict[int, Bitmap], count: int) -> "Outlines":
        still = ScaleShift(np.ones((count, 2)), np.zeros((count, 2)))
        return cls(vertices, bitmaps, still, np.tile(EVERYWHERE, (count, 1)))

    @classmethod
    def joined(cls, parts: Sequence["Outlines"]) -> "Outlines":
        bitmaps: dict[int, Bitmap] = {}
        columns, first_row, first_ring = [], 0, 0
        for part in parts:
            points, rings, owners = part.vertices
            scale, shift = part.affines.scale, part.affines.shift
            columns.append((points, rings + first_ring, owners + first_row, scale, shift, part.windows))
            bitmaps |= {first_row + row: bitmap for row, bitmap in part.bitmaps.items()}
            first_row, first_ring = first_row + part.count, first_ring + int(rings.max(initial=0)) + 1
        points, rings, owners, scale, shift, windows = map(np.concatenate, zip(*columns, strict=True))
        return cls(_Vertices(points, rings, owners), bitmaps, ScaleShift(scale, shift), windows)

    @property
    def count(self) -> int:
        return len(self.windows)

    @property
    def are_empty(self) -> Array:
        """(n,) whether each has neither a polygon nor a pixel."""
        empty = np.ones(self.count, bool)
        empty[self.vertices.owners] = False
        empty[[row for row, bitmap in self.bitmaps.items() if not bitmap.is_empty]] = False
        return empty

    def __getitem__(self, rows: Array) -> "Outlines":
        """`rows` rise."""
        if len(rows) == self.count:
            return self
        places = enumerate(rows.tolist() if self.bitmaps else ())
        bitmaps = {place: self.bitmaps[row] for place, row in places if row in self.bitmaps}
        return Outlines(self.vertices.only(rows, self.count), bitmaps, self.affines[rows], self.windows[rows])

    def moved(self, affine: ScaleShift, window: Array) -> "Outlines":
        windows = clipped(affine.boxes(self.windows), window)
        return Outlines(self.vertices, self.bitmaps, self.affines.then(affine), windows)

    def warped(self, warp: Homography, canvas: Array) -> "Outlines":
        points, _, owners = self.vertices
        vertices = self.vertices._replace(points=self.affines[owners].points(points)).clipped(self.windows)
        bitmaps = {
            row: one.warped(self.affines[row], self.windows[row], warp, canvas) for row, one in self.bitmaps.items()
        }
        vertices = vertices._replace(points=warp.points(vertices.points))
        return Outlines.unmoved(vertices, bitmaps, self.count).moved(STILL, canvas)

    def bounds(self, whole: bool = False) -> Array:
        """(n, 4) of what crops have left, or of the `whole` shapes. They must not have moved since `warped`."""
        windows = np.broadcast_to(EVERYWHERE, self.windows.shape) if whole else self.windows
        bounds = self.vertices.clipped(windows).bounds(self.count)
        for row, bitmap in self.bitmaps.items():
            bounds[row] = bitmap.bounds(windows[row])
        return bounds

    def smallest_rectangle(self, row: int) -> Array | None:
        """(4, 2), at any angle, around a shape that has not moved. None for an empty one."""
        import cv2  # only workers come here, and the trainer does not load it

        if bitmap := self.bitmaps.get(row):
            x, y, pixels = bitmap.patch
            if bitmap.is_empty:
                return None
            hull = cv2.convexHull(cv2.findNonZero(pixels)).reshape(-1, 1, 2)
            points = (hull + np.array([[x, y], [x + 1, y], [x, y + 1], [x + 1, y + 1]])).reshape(-1, 2)
        else:
            points = np.concatenate([np.empty((0, 2)), *self.vertices.polygons(row).rings])
        return cv2.boxPoints(cv2.minAreaRect(points.astype(np.float32))) if len(points) else None

    def patch(self, row: int) -> Patch:
        shape = self.bitmaps.get(row) or self.vertices.polygons(row)
        return shape.draw(self.affines[row], self.windows[row])

    def patches(self) -> list[Patch]:
        return list(map(self.patch, range(self.count)))

    def drawn(self) -> "Outlines":
        return Outlines.of(list(map(Bitmap, self.patches())))


def read_rows(rows: Ragged, first: int, last: int, scale: Array, size: Array, are_delivered: bool) -> Outlines:
    """The shapes on one image of this (width, height). `scale` turns a polygon's stored coordinates into pixels."""
    starts = rows.bounds[first : last + 1]
    values, is_runs = rows.values[starts[0] : starts[-1]], rows.values[starts[:-1]] == RUNS
    owners = np.arange(last - first).repeat(np.diff(starts))
    is_coordinate = ~is_runs[owners]
    is_coordinate[starts[:-1] - starts[0]] = False
    points = values[is_coordinate].reshape(-1, 2) * scale
    is_point = ~np.isnan(points[:, 0])
    vertices = _Vertices(points[is_point], (~is_point).cumsum()[is_point], owners[is_coordinate][::2][is_point])
    bitmaps = {}
    for row in np.flatnonzero(is_runs).tolist():
        numbers = rows[first + row][1:].view(np.int32)
        if (numbers[1::-1] == size).all():
            bitmaps[row] = Bitmap.of(paint_runs(numbers[2:]).reshape(numbers[1], numbers[0]).T)
        elif are_delivered:
            cause = "whose height and width are swapped" if (numbers[:2] == size).all() else "which is not the image's"
            raise BadSampleError(f"a mask has the RLE size {numbers[:2].tolist()}, {cause}")
    return Outlines.unmoved(vertices, bitmaps, last - first)
