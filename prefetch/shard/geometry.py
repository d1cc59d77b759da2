"""Where each picture of a shard lands in its output image. No pixel moves here.

      picture                        canvas (`size`)
    +-----------+                 +------------------+
    |  +-----+  |   resize to     |  offset          |
    |  | crop|  |   `extent`,     |    +--------+    |    Only the `visible` part of the resized crop shows.
    |  +-----+  |   then `flip`   |    |        |    |    The rest of the canvas holds `fill`.
    +-----------+                 +----+--------+----+

Pairs are (x, y) and rectangles are (x1, y1, x2, y2), one row a sample. A pixel spans [i, i + 1).
"""

from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

import numpy as np

from prefetch.system.arrays import Array

Interpolation = Literal["linear", "antialias", "nearest"]
LINEAR, ANTIALIAS, NEAREST = range(3)


def rounded(values: Array) -> Array:
    return np.floor(values + 0.5).astype(np.int64)


def twice(pairs: Array) -> Array:
    """(..., 2) to (..., 4), to combine a pair with both corners of a rectangle."""
    return np.concatenate([pairs, pairs], axis=-1)


def ordered(rectangles: Array) -> Array:
    """The same rectangles with x1 <= x2 and y1 <= y2."""
    first, second = rectangles[..., :2], rectangles[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


@dataclass  # not frozen, since Lightning refuses a batch that holds a frozen dataclass
class Affine:
    """point * scale + shift, with a negative scale for a flip. Either one pair each, or one pair a sample."""

    scale: Array
    shift: Array

    @classmethod
    def identity(cls, count: int) -> "Affine":
        return cls(np.ones((count, 2)), np.zeros((count, 2)))

    def __getitem__(self, row: int) -> "Affine":
        return Affine(self.scale[row], self.shift[row])

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.scale * other.scale, other.points(self.shift))

    def inverse(self) -> "Affine":
        return Affine(1 / self.scale, -self.shift / self.scale)

    def points(self, points: Array) -> Array:
        return np.asarray(points * self.scale + self.shift)

    def boxes(self, boxes: Array) -> Array:
        return ordered(boxes * twice(self.scale) + twice(self.shift))


@dataclass(frozen=True)
class Geometry:
    crop: Array  # (N, 4) int, in the picture
    extent: Array  # (N, 2) int
    flip: Array  # (N, 2) bool
    offset: Array  # (N, 2) int, in the canvas; negative where the canvas cuts the picture
    visible: Array  # (N, 4) int, in the canvas
    size: Array  # (N, 2) int
    interpolation: Array  # (N,) LINEAR, ANTIALIAS or NEAREST
    fill: Array  # (N,) grey level

    @classmethod
    def identity(cls, sizes: Array) -> "Geometry":
        zero = np.zeros_like(sizes)
        whole = np.concatenate([zero, sizes], axis=1)
        return cls(whole, sizes, zero.astype(bool), zero, whole, sizes, zero[:, 0] + LINEAR, zero[:, 0])

    def __len__(self) -> int:
        return len(self.size)

    @property
    def crop_size(self) -> Array:
        return self.crop[:, 2:] - self.crop[:, :2]

    def affine(self) -> Affine:
        """From the picture's coordinates to the canvas's."""
        scale = self.extent / self.crop_size * np.where(self.flip, -1, 1)
        return Affine(scale, self.offset + self.extent * self.flip - self.crop[:, :2] * scale)

    def resized(self, size: Array, interpolation: Interpolation) -> "Geometry":
        """Stretches the canvas to `size`. What shows is snapped to whole pixels, so one resize still does it all."""
        size = np.broadcast_to(size, self.size.shape)
        shown = rounded(self.affine().inverse().boxes(self.visible))
        start = np.clip(shown[:, :2], self.crop[:, :2], self.crop[:, 2:] - 1)
        stop = np.clip(shown[:, 2:], start + 1, self.crop[:, 2:])
        visible = rounded(self.visible * twice(size / self.size))
        return replace(
            self,
            crop=np.concatenate([start, stop], axis=1),
            extent=np.maximum(visible[:, 2:] - visible[:, :2], 1),
            offset=visible[:, :2],
            visible=visible,
            size=size,
            interpolation=np.full(len(self), get_args(Interpolation).index(interpolation)),
        )

    def window(self, start: Array, size: Array, fill: int | None = None) -> "Geometry":
        """Makes a rectangle of the canvas the new canvas: a crop where it lies inside, padding where outside."""
        size = np.broadcast_to(size, self.size.shape)
        return replace(
            self,
            offset=self.offset - start,
            visible=np.clip(self.visible - twice(start), 0, twice(size)),
            size=size,
            fill=self.fill if fill is None else np.full(len(self), fill),
        )

    def flipped(self, axes: Array) -> "Geometry":
        """Mirrors the canvas along the axes marked in `axes`, (N, 2) bool."""
        return replace(
            self,
            flip=self.flip ^ axes,
            offset=np.where(axes, self.size - self.offset - self.extent, self.offset),
            visible=ordered(np.where(twice(axes), twice(self.size) - self.visible, self.visible)),
        )

    def where(self, rows: Array, other: "Geometry") -> "Geometry":
        """This geometry in the marked rows, and `other` in the rest."""
        return Geometry(*(np.where(rows, getattr(self, f.name).T, getattr(other, f.name).T).T for f in fields(self)))
