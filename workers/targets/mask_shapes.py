"""An object's shape, stored as one row of float32 and drawn only where it finally lands.

polygons:  0, x, y, x, y, ..., nan, nan, x, y, ...      (a pair of NaN between polygons)
runs:      1, then int32 bits: height, width, and COCO's column-major run lengths, starting with background
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from prefetch.shard.geometry import Affine, Homography, clipped
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.index.table import Ragged

_POLYGONS, _RUNS = 0, 1
_NOTHING = Patch(0, 0, np.zeros((0, 0), np.uint8))
_EVERYWHERE = np.array([-1e9, -1e9, 1e9, 1e9])

STILL = Affine(np.ones(2), np.zeros(2))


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
    """The (x, y) start and stop of the pixels whose centres lie in `window`, and may lie among `corners`."""
    start = np.maximum(np.floor(corners.min(axis=0)), np.ceil(window[:2] - 0.5))
    stop = np.minimum(np.ceil(corners.max(axis=0)), np.ceil(window[2:] - 0.5))
    return start.astype(np.int64), np.maximum(stop, start).astype(np.int64)


class Polygons(NamedTuple):
    rings: list[Array]  # (k, 2) each

    def draw(self, affine: Affine, window: Array) -> Patch:
        """Marks the pixels whose centres lie inside any ring, by counting the edges to the left of each."""
        if not self.rings:
            return _NOTHING
        rings = [affine.points(ring) for ring in self.rings]
        start, stop = _pixel_range(np.concatenate(rings), window)
        width, height = (stop - start).tolist()
        if not width or not height:
            return _NOTHING
        pixels = _filled(rings[0] - start, width, height)
        for ring in rings[1:]:
            pixels |= _filled(ring - start, width, height)
        return Patch(int(start[0]), int(start[1]), pixels)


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


def _filled(ring: Array, width: int, height: int) -> Array:
    x, y = np.concatenate([ring, ring[:1]]).T
    first_rows = np.minimum(np.maximum(np.ceil(y - 0.5), 0), height).astype(np.int64)  # at or below each corner
    counts = abs(first_rows[1:] - first_rows[:-1])  # of the rows that each edge crosses
    edge = np.arange(len(counts)).repeat(counts)
    row = np.arange(len(edge)) + (np.minimum(first_rows[1:], first_rows[:-1]) - counts.cumsum() + counts)[edge]
    at = x[edge] + (row + 0.5 - y[edge]) * (x[1:] - x[:-1])[edge] / (y[1:] - y[:-1])[edge]
    crossings = np.sort(row * width + np.minimum(np.maximum(np.ceil(at - 0.5), 0), width).astype(np.int64))
    edges = np.concatenate([[0], crossings, [width * height]])
    return _paint_runs(edges[1:] - edges[:-1]).reshape(height, width)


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
            return cls(_NOTHING)
        mask = mask[rows[0] : rows[-1] + 1]
        columns = np.flatnonzero(mask.any(axis=0))
        pixels = mask[:, columns[0] : columns[-1] + 1] != 0
        return cls(Patch(x + int(columns[0]), y + int(rows[0]), np.ascontiguousarray(pixels).view(np.uint8)))

    def bounds(self, window: Array) -> list[float]:
        x, y, pixels = self.draw(STILL, window)
        columns, rows = np.flatnonzero(pixels.view(bool).any(axis=0)), np.flatnonzero(pixels.view(bool).any(axis=1))
        return [x + columns[0], y + rows[0], x + columns[-1] + 1, y + rows[-1] + 1] if len(rows) else [0] * 4

    def warped(self, affine: Affine, window: Array, warp: Homography, canvas: Array) -> "Bitmap":
        import cv2  # only workers come here, and the trainer does not load it

        x, y, pixels = self.draw(affine, window)
        box = warp.boxes(np.array([[x, y, x + pixels.shape[1], y + len(pixels)]]))
        start, stop = _pixel_range(box.reshape(2, 2), canvas)
        if not pixels.size or (stop == start).any():
            return Bitmap(_NOTHING)
        before, after = (Affine(np.ones(2), shift).matrices() for shift in (np.array([x, y]) + 0.5, -0.5 - start))
        turned = cv2.warpPerspective(
            pixels, after @ warp.matrices @ before, (stop - start).tolist(), flags=cv2.INTER_NEAREST
        )
        return Bitmap(Patch(int(start[0]), int(start[1]), turned))

    def draw(self, affine: Affine, window: Array) -> Patch:
        """Gives each pixel the value under its centre."""
        x, y, pixels = self.patch
        corners = np.array([[x, y], [x + pixels.shape[1], y + len(pixels)]])
        moved = affine.points(corners)
        start, stop = _pixel_range(moved, window)
        if not pixels.size or (stop == start).any():
            return _NOTHING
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


@dataclass(frozen=True)
class Outlines:
    """The shapes of n objects, and for each the way from its own coordinates to the canvas. They are drawn last."""

    vertices: _Vertices
    bitmaps: dict[int, Bitmap]  # by row, for the objects that have one in place of polygons
    affines: Affine  # (n, 2) each
    windows: Array  # (n, 4) the rectangles that crops have left

    @classmethod
    def of(cls, shapes: Sequence[Outline]) -> "Outlines":
        bitmaps = {row: shape for row, shape in enumerate(shapes) if isinstance(shape, Bitmap)}
        return cls.unmoved(_Vertices.of(shapes), bitmaps, len(shapes))

    @classmethod
    def unmoved(cls, vertices: _Vertices, bitmaps: dict[int, Bitmap], count: int) -> "Outlines":
        still = Affine(np.ones((count, 2)), np.zeros((count, 2)))
        return cls(vertices, bitmaps, still, np.tile(_EVERYWHERE, (count, 1)))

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
        return cls(_Vertices(points, rings, owners), bitmaps, Affine(scale, shift), windows)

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

    def moved(self, affine: Affine, window: Array) -> "Outlines":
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
        windows = np.broadcast_to(_EVERYWHERE, self.windows.shape) if whole else self.windows
        bounds = self.vertices.clipped(windows).bounds(self.count)
        for row, bitmap in self.bitmaps.items():
            bounds[row] = bitmap.bounds(windows[row])
        return bounds

    def patch(self, row: int) -> Patch:
        shape = self.bitmaps.get(row) or self.vertices.polygons(row)
        return shape.draw(self.affines[row], self.windows[row])

    def patches(self) -> list[Patch]:
        return list(map(self.patch, range(self.count)))

    def drawn(self) -> "Outlines":
        return Outlines.of(list(map(Bitmap, self.patches())))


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


def read_rows(rows: Ragged, first: int, last: int, scale: Array, size: Array, are_delivered: bool) -> Outlines:
    """The shapes on one image of this (width, height). `scale` turns a polygon's stored coordinates into pixels."""
    starts = rows.bounds[first : last + 1]
    values, is_runs = rows.values[starts[0] : starts[-1]], rows.values[starts[:-1]] == _RUNS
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
            bitmaps[row] = Bitmap.of(_paint_runs(numbers[2:]).reshape(numbers[1], numbers[0]).T)
        elif are_delivered:
            cause = "whose height and width are swapped" if (numbers[:2] == size).all() else "which is not the image's"
            raise BadSampleError(f"a mask has the RLE size {numbers[:2].tolist()}, {cause}")
    return Outlines.unmoved(vertices, bitmaps, last - first)
