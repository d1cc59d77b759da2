"""Where each picture of a shard lands in its output image. No pixel moves here.

      picture                        canvas (`size`)
    +-----------+                 +------------------+
    |  +-----+  |   resize to     |  offset          |
    |  | crop|  |   `extent`,     |    +--------+    |    Only the `visible` part of the resized crop shows.
    |  +-----+  |   then `flip`   |    |        |    |    The rest of the canvas holds `fill`.
    +-----------+                 +----+--------+----+

Pairs are (x, y) and rectangles are (x1, y1, x2, y2), one row a sample. A pixel spans [i, i + 1).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from prefetch.system.arrays import Array

Interpolation = Literal["linear", "antialias", "nearest", "cubic"]
LINEAR, ANTIALIAS, NEAREST, CUBIC = range(4)
PILLOWS_LINEAR, PILLOWS_CUBIC = 4, 5  # what ANTIALIAS and CUBIC come close to, by Pillow itself
FILTERED = (ANTIALIAS, CUBIC, PILLOWS_LINEAR, PILLOWS_CUBIC)


def number_of(interpolation: str) -> int:
    if interpolation not in get_args(Interpolation):
        raise ValueError(f"interpolation is {interpolation!r}, and not one of {get_args(Interpolation)}")
    return get_args(Interpolation).index(interpolation)


def rounded(values: Array) -> Array:
    return np.floor(values + 0.5).astype(np.int64)


def twice(pairs: Array) -> Array:
    """(..., 2) to (..., 4), to combine a pair with both corners of a rectangle."""
    return np.concatenate([pairs, pairs], axis=-1)


def clipped(rectangles: Array, window: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(rectangles, twice(window[..., :2])), twice(window[..., 2:])))


def areas(rectangles: Array) -> Array:
    return np.asarray((rectangles[..., 2] - rectangles[..., 0]) * (rectangles[..., 3] - rectangles[..., 1]))


def ious(boxes: Array, others: Array) -> Array:
    """(n, m): for each pair, the area that both cover as a share of the area that either does."""
    shared = areas(clipped(boxes[:, None], others[None]))
    return np.asarray(shared / np.maximum(areas(boxes)[:, None] + areas(others) - shared, 1e-12))


def corners_of(rectangles: Array) -> Array:
    """(n, 4) to (n, 4, 2), clockwise from the top left."""
    return rectangles[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def ordered(rectangles: Array) -> Array:
    """The same rectangles with x1 <= x2 and y1 <= y2."""
    first, second = rectangles[..., :2], rectangles[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


@dataclass(frozen=True)
class ScaleShift:
    """point * scale + shift, with a negative scale for a flip. Either one pair each, or one pair a sample."""

    scale: Array
    shift: Array

    def __getitem__(self, row: int | Array) -> "ScaleShift":
        return ScaleShift(self.scale[row], self.shift[row])

    def then(self, other: "ScaleShift") -> "ScaleShift":
        return ScaleShift(self.scale * other.scale, other.points(self.shift))

    @property
    def growth(self) -> float:
        """The factor of areas. It is negative for a mirror."""
        return float(self.scale[0] * self.scale[1])

    def inverse(self) -> "ScaleShift":
        return ScaleShift(1 / self.scale, -self.shift / self.scale)

    def points(self, points: Array) -> Array:
        return np.asarray(points * self.scale + self.shift)

    def boxes(self, boxes: Array) -> Array:
        return ordered(boxes * twice(self.scale) + twice(self.shift))

    def matrices(self) -> Array:
        """(..., 3, 3), for points (x, y, 1)."""
        matrices = np.zeros((*self.scale.shape[:-1], 9))
        matrices[..., 0:5:4], matrices[..., 2:6:3], matrices[..., 8] = self.scale, self.shift, 1
        return matrices.reshape(*matrices.shape[:-1], 3, 3)


@dataclass  # not frozen, since Lightning refuses a batch that holds a frozen dataclass
class Homography:
    """Any mapping that keeps lines straight: one matrix (3, 3), or one a sample."""

    matrices: Array

    def __getitem__(self, row: int) -> "Homography":
        return Homography(self.matrices[row])

    @property
    def scale(self) -> Array:
        """By how much it stretches the x axis and the y axis."""
        return np.asarray(np.hypot(self.matrices[..., 0, :2], self.matrices[..., 1, :2]))

    @property
    def stretch_range(self) -> tuple[Array, Array]:
        """The least and the most by which it stretches any direction, leaving perspective aside."""
        a, b, c, d = (self.matrices[..., row, column] for row in (0, 1) for column in (0, 1))
        mean, spread = np.hypot(a + d, c - b) / 2, np.hypot(a - d, c + b) / 2
        return abs(mean - spread).round(9), (mean + spread).round(9)

    @property
    def keeps_boxes_upright(self) -> bool:
        (a, b, _), (c, d, _), (x, y, _) = self.matrices.tolist()
        return not (x or y) and (not (b or c) or not (a or d))

    @property
    def growth(self) -> float:
        """The factor of areas, leaving perspective aside. It is negative for a mirror."""
        (a, b, _), (c, d, _), _ = self.matrices.tolist()
        return float(a * d - b * c)

    def inverse(self) -> "Homography":
        return Homography(np.linalg.inv(self.matrices))

    def points(self, points: Array) -> Array:
        moved = points @ self.matrices[:, :2].T + self.matrices[:, 2]
        return np.asarray(moved[..., :2] / np.maximum(moved[..., 2:], 1e-6))

    def boxes(self, boxes: Array) -> Array:
        """The upright box around each one's four corners."""
        corners = self.points(corners_of(boxes))
        return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


@dataclass(frozen=True)
class Geometry:
    """One crop, resize, flip and canvas for each of N samples. Any run of such steps adds up to one of these."""

    crop: Array  # (N, 4) int, in the picture
    extent: Array  # (N, 2) int
    flip: Array  # (N, 2) bool
    offset: Array  # (N, 2) int, in the canvas; negative where the canvas cuts the picture
    visible: Array  # (N, 4) int, in the canvas
    size: Array  # (N, 2) int
    interpolation: Array  # (N,) LINEAR, NEAREST or one of FILTERED
    fill: Array  # (N,) grey level
    # (N, F, 5) int: earlier canvases that show with another fill. A rectangle and a level, innermost last.
    frames: Array
    # (N,) bool: whether it joins two resizes whose result differs from that of one. The first then has to be made.
    needs_two_resizes: Array

    @classmethod
    def identity(cls, sizes: Array) -> "Geometry":
        zero = np.zeros_like(sizes)
        whole = np.concatenate([zero, sizes], axis=1)
        frames = np.zeros((len(sizes), 0, 5), np.int64)
        no, level = zero.astype(bool), zero[:, 0]
        return cls(whole, sizes, no, zero, whole, sizes, level + LINEAR, level, frames, no[:, 0])

    def __len__(self) -> int:
        return len(self.size)

    @property
    def crop_size(self) -> Array:
        return self.crop[:, 2:] - self.crop[:, :2]

    def affine(self) -> ScaleShift:
        """From the picture's coordinates to the canvas's."""
        scale = self.extent / self.crop_size * np.where(self.flip, -1, 1)
        return ScaleShift(scale, self.offset + self.extent * self.flip - self.crop[:, :2] * scale)

    def _pairs(self, values: ArrayLike) -> Array:
        values = np.asarray(values)
        return np.broadcast_to(values if values.dtype == np.int64 else rounded(values), self.size.shape)

    def _frames(self, move: Callable[[Array], Array]) -> Array:
        frames = self.frames.copy()
        for frame in frames.transpose(1, 0, 2):
            frame[:, :4] = move(frame[:, :4])
        return frames

    def resized(self, size: ArrayLike, interpolation: Interpolation = "linear") -> "Geometry":
        """Stretches the canvas to `size`. What shows is snapped to whole pixels, so one resize still does it all."""
        size = self._pairs(size)
        shown = rounded(self.affine().inverse().boxes(self.visible))
        start = np.clip(shown[:, :2], self.crop[:, :2], self.crop[:, 2:] - 1)
        stop = np.clip(shown[:, 2:], start + 1, self.crop[:, 2:])
        visible = rounded(self.visible * twice(size / self.size))
        wanted = number_of(interpolation)
        stays_filtered = (self.interpolation != LINEAR) & (self.interpolation != NEAREST) & (wanted not in FILTERED)
        shows_lost_detail = (self.extent < self.crop_size) & (size > self.size)
        changes_blocks = (self.extent > self.crop_size) & ((self.interpolation == NEAREST) != (wanted == NEAREST))[
            :, None
        ]
        return replace(
            self,
            crop=np.concatenate([start, stop], axis=1),
            extent=np.maximum(visible[:, 2:] - visible[:, :2], 1),
            offset=visible[:, :2],
            visible=visible,
            size=size,
            interpolation=np.where(stays_filtered, self.interpolation, wanted),
            frames=self._frames(lambda frame: rounded(frame * twice(size / self.size))),
            needs_two_resizes=self.needs_two_resizes | (shows_lost_detail | changes_blocks).any(axis=1),
        )

    def window(self, start: ArrayLike, size: ArrayLike, fill: int | None = None) -> "Geometry":
        """Makes a rectangle of the canvas the new canvas: a crop where it lies inside, padding where outside."""
        start, size = self._pairs(start), self._pairs(size)
        old = self if fill is None else self._refilled(fill)

        def move(rectangles: Array) -> Array:
            return np.asarray(np.minimum(np.maximum(rectangles - twice(start), 0), twice(size)))

        return replace(old, offset=old.offset - start, visible=move(old.visible), size=size, frames=old._frames(move))

    def _refilled(self, fill: int) -> "Geometry":
        """The same canvas, with `fill` for what is added around it."""
        canvas, frames = twice(self.size) * (0, 0, 1, 1), self.frames
        if (shows := (self.fill != fill) & (self.visible != canvas).any(axis=1)).any():
            frames = np.concatenate([np.column_stack([canvas * shows[:, None], self.fill])[:, None], frames], axis=1)
        return replace(self, fill=np.full(len(self), fill), frames=frames)

    def flipped(self, axes: ArrayLike) -> "Geometry":
        """Mirrors the canvas along the axes marked in `axes`, (N, 2) bool."""
        marked = np.asarray(axes, bool)

        def move(rectangles: Array) -> Array:
            return ordered(np.where(twice(marked), twice(self.size) - rectangles, rectangles))

        offset = np.where(marked, self.size - self.offset - self.extent, self.offset)
        return replace(
            self, flip=self.flip ^ marked, offset=offset, visible=move(self.visible), frames=self._frames(move)
        )

    def split(self) -> tuple["Geometry", "Geometry"]:
        """Two that add up to this: the first gives just the part that shows, and the second flips and frames it."""
        shown = self.visible - twice(self.offset)
        start = np.where(self.flip, self.extent - shown[:, 2:], shown[:, :2]).clip(0, self.extent - 1)
        part = Geometry.identity(np.maximum(shown[:, 2:] - shown[:, :2], 1))
        return (
            replace(part, crop=self.crop, extent=self.extent, offset=-start, interpolation=self.interpolation),
            replace(
                self, crop=part.crop, extent=part.extent, offset=self.visible[:, :2], interpolation=part.interpolation
            ),
        )

    def __getitem__(self, rows: Array) -> "Geometry":
        return Geometry(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Geometry"]) -> "Geometry":
        most = max(part.frames.shape[1] for part in parts)
        if most:
            parts = [
                replace(p, frames=np.pad(p.frames, [(0, 0), (0, most - p.frames.shape[1]), (0, 0)])) for p in parts
            ]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))
