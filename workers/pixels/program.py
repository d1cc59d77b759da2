"""A program: one sample's picture and maps, and the steps that turn them into its output.

Steps are plain data, in the order in which they apply. `render` runs them, and the tests hold it to a plain reference.
Pairs are (x, y), and rectangles are (x1, y1, x2, y2).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from prefetch.shard.geometry import ANTIALIAS, CUBIC, LINEAR, Geometry
from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleRef

Rectangle = Sequence[int]

PICK = -1  # the interpolation of labels and values: NEAREST, but exact where a centre lies between two pixels


class Picture(Protocol):
    """An image whose size is known, and whose pixels are decoded only when asked for."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""

    @property
    def most_reduction(self) -> int:
        """The largest that `pixels` takes, of 1, 2, 4 and 8."""

    @property
    def is_deep(self) -> bool:
        """False if `pixels` is sure to give grey or RGB as uint8."""

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        """(H, W, C). An image has uint8 or float32 levels, as `levels` describes them. Never write to it.

        What lies outside `needed`, a rectangle of the unreduced image, may be missing or unset.
        """


@dataclass(frozen=True)
class Decoded:
    array: Array
    no_data: float | None = None
    most_reduction = 1

    @property
    def is_deep(self) -> bool:
        return self.array.dtype != "uint8" or self.array.shape[2] not in (1, 3)

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[1], self.array.shape[0]

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        return self.array


def no_data_of(picture: Picture) -> float | None:
    """The level that its file gives to missing pixels, which are NaN on their way."""
    return getattr(picture, "no_data", None)


class Plane(NamedTuple):
    """The image, or a map that is aligned with it. Colour operations change only images."""

    picture: Picture
    kind: Literal["image", "labels", "values"] = "image"
    fill: int = 0  # of labels and values. An image takes the fill of each step.


class Placement(NamedTuple):
    """Crops, resizes, flips and frames. It is one row of a `Geometry`."""

    crop: list[int]
    extent: list[int]
    flip: list[bool]
    offset: list[int]
    visible: list[int]
    size: list[int]
    interpolation: int
    fill: int
    frames: list[list[int]]

    @classmethod
    def cropping(cls, rectangle: list[int]) -> "Placement":
        size = [rectangle[2] - rectangle[0], rectangle[3] - rectangle[1]]
        return cls(rectangle, size, [False, False], [0, 0], [0, 0, *size], size, LINEAR, 0, [])

    @property
    def crop_size(self) -> list[int]:
        return [self.crop[2] - self.crop[0], self.crop[3] - self.crop[1]]

    @property
    def is_blank(self) -> bool:
        return self.visible[0] >= self.visible[2] or self.visible[1] >= self.visible[3]

    @property
    def shown(self) -> list[int]:
        """The part of the resized crop that shows, before the flip."""
        (left, top, right, bottom), (x, y), (width, height) = self.visible, self.offset, self.extent
        x1, y1, x2, y2 = left - x, top - y, right - x, bottom - y
        x1, x2 = (width - x2, width - x1) if self.flip[0] else (x1, x2)
        y1, y2 = (height - y2, height - y1) if self.flip[1] else (y1, y2)
        return [x1, y1, x2, y2]

    @property
    def needed(self) -> list[int]:
        """The part of the picture that is looked at."""
        if self.crop_size != self.extent or self.is_blank:
            return self.crop
        (x1, y1, x2, y2), (x, y) = self.shown, self.crop[:2]
        return [x + x1, y + y1, x + x2, y + y2]

    def changes_nothing(self, size: Sequence[int]) -> bool:
        """In a picture of that size."""
        return self.crop == self.visible == [0, 0, *size] and self.extent == self.size == [*size] and not any(self.flip)

    def reduction(self, picture: Picture) -> int:
        """By how much the decoder may shrink the picture."""
        if self.interpolation not in (ANTIALIAS, CUBIC) or picture.most_reduction == 1:
            return 1
        ratio = min(side / extent for side, extent in zip(self.crop_size, self.extent, strict=True))
        margin = 1.5 if self.interpolation == CUBIC else 1.25
        return min(next((one for one in (8, 4, 2) if ratio >= margin * one), 1), picture.most_reduction)

    def for_plane(self, plane: Plane) -> "Placement":
        return self if plane.kind == "image" else self._replace(interpolation=PICK, fill=plane.fill, frames=[])


class Warp(NamedTuple):
    """Maps a crop onto a canvas of `size` by any homography, without filtering."""

    crop: Rectangle
    matrix: Array  # (3, 3) from the picture's coordinates to the canvas's
    size: Sequence[int]
    interpolation: int
    fill: Sequence[int]  # one level, or RGB

    def for_plane(self, plane: Plane) -> "Warp":
        return self if plane.kind == "image" else self._replace(interpolation=PICK, fill=[plane.fill])


class ColourOp(NamedTuple):
    """Changes colours, and moves nothing. `name` is a function of `colour_ops`."""

    name: str
    values: Sequence[float] = ()


class Blank(NamedTuple):
    """Erases a rectangle of an image, to the colour that normalising turns into 0."""

    rectangle: Rectangle


class Paste(NamedTuple):
    """Covers a rectangle with the result of another program, which has that size."""

    other: "Program"
    rectangle: Rectangle
    mask: Array | None = None  # (h, w) uint8, where only some of the rectangle is covered


class Blend(NamedTuple):
    """Mixes in a share of another program's result, which has the same size. Labels and values go by the majority."""

    other: "Program"
    share: float


@dataclass(frozen=True, eq=False)
class Memoize:
    """Changes nothing. It tells the renderer that several programs go on from here, so the result is worth keeping."""

    position: int | None = None  # in the epoch, if other shards will need it too
    reach: int = 0  # for how many positions they will
    kind: str = ""  # what tells it from other results for that position


Step = Placement | Warp | ColourOp | Blank | Paste | Blend | Memoize


class Program(NamedTuple):
    sample: SampleRef
    picture: Picture
    maps: Mapping[str, Plane]
    steps: tuple[Step, ...]

    def plane(self, name: str | None) -> Plane:
        """A map, or the image for None."""
        return Plane(self.picture) if name is None else self.maps[name]

    def with_partners(self) -> Iterator["Program"]:
        """Itself, and all whose results are mixed into it."""
        yield self
        for step in self.steps:
            if isinstance(step, Paste | Blend):
                yield from step.other.with_partners()


def places(geometry: Geometry) -> list[Placement]:
    return list(map(Placement, *(getattr(geometry, name).tolist() for name in Placement._fields)))


def within(pixels: Array, rectangle: Rectangle) -> Array:
    return pixels[rectangle[1] : rectangle[3], rectangle[0] : rectangle[2]]
