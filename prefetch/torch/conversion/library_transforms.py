"""Transforms that do just what a library's step does, where none of the public ones does. No config can name them."""

from typing import Any, ClassVar

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import NEAREST, Geometry, number_of
from prefetch.transforms import Affine, CenterCrop, ColorJitter, RandomCrop
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import ColourOp
from prefetch.workers.transforms.base import BuiltInTransform, Context, between, width_height
from prefetch.workers.transforms.warps import matrices, rotations, shifts

Range = tuple[float, float]

UNCHANGED = {"brightness": 1.0, "contrast": 1.0, "saturation": 1.0, "hue": 0.0}


class NoEqualError(Exception):
    """No transform of ours does what this step does with these arguments."""


def need(condition: object) -> None:
    if not condition:
        raise NoEqualError


class _Unnamed(BuiltInTransform, frozen=True):
    def stated(self) -> Any:
        """The nearest public transform, for `write_config`."""
        raise NoEqualError


class KeepApart(_Unnamed, frozen=True):
    """Without it, the steps around it would join into one, whose result is sharper than the library's."""

    moves: ClassVar[bool] = False

    @property
    def is_random(self) -> bool:
        return False

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return draft.flattened()

    def stated(self) -> Any:
        return Affine(interpolation="nearest").stated()


class _Recolouring(_Unnamed, frozen=True):
    """It changes the whole canvas, any fill included."""

    moves: ClassVar[bool] = False

    ranges: tuple[Range, ...]


class Jitter(_Recolouring, frozen=True):
    """Changes the brightness, the contrast, the saturation and the hue, in a random order."""

    draws_its_chance: ClassVar[bool] = True

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        uniform, orders = draws.uniform(5), draws.child(0).uniform(4).argsort(axis=1).tolist()
        values = between(np.transpose(self.ranges), uniform[:, :4]).tolist()

        def operations(row: int) -> list[ColourOp]:
            brightness, contrast, saturation, hue = values[row]
            gains = (brightness, 1, 1), (1, contrast, 1), (1, 1, saturation)
            each = [*(ColourOp("enhance", gain) for gain in gains), ColourOp("hsv", (hue, 1, 1))]
            return [each[one] for one in orders[row] if values[row][one] != (one < 3)]

        return draft.where(uniform[:, 4] < self.chance, lambda rows, part: part.flattened().then(map(operations, rows)))

    def stated(self) -> Any:
        strengths = {}
        for (name, middle), (low, high) in zip(UNCHANGED.items(), self.ranges, strict=True):
            need(np.isclose(low, max(2 * middle - high, 0) if middle else -high))
            strengths[name] = round(high - middle, 9)
        return ColorJitter(**strengths, chance=self.chance).stated()  # type: ignore[arg-type]


class Recolour(_Recolouring, frozen=True):
    """A function of `colour_ops`, with a value from each range."""

    function: str

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        values = between(np.transpose(self.ranges), draws.uniform(len(self.ranges))).tolist()
        return draft.flattened().then((ColourOp(self.function, one),) for one in values)


class Holes(_Recolouring, frozen=True):
    """Fills some rectangles. The ranges are of their width and height, in pixels or as shares of the image's."""

    counts: tuple[int, int]
    fill: tuple[int, ...]

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        (fewest, most), (low, high) = self.counts, np.transpose(self.ranges)
        size = draft.geometry.size[:, None]
        sides, places = (draws.child(part).uniform(2 * most).reshape(len(draft), most, 2) for part in (0, 1))
        if high[1] >= 1:  # in pixels
            holes = (low + (np.minimum(high, size) + 1 - low) * sides).astype(np.int64)
        else:
            holes = (size * (low + (high - low) * sides)).astype(np.int64)
        starts = (places * (size - holes + 1)).astype(np.int64)
        counts = fewest + draws.child(2).integers(most - fewest + 1)[:, 0]
        rectangles = np.concatenate([starts, starts + holes], axis=2)
        return draft.flattened().then(
            (ColourOp("fill_rectangles", [*self.fill, *some[:count].ravel().tolist()]),)
            for some, count in zip(rectangles, counts, strict=True)
        )


class Transpose(_Unnamed, frozen=True):
    @property
    def is_random(self) -> bool:
        return False

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        swap = matrices(len(draft), xx=0, xy=1, yx=1, yy=0)
        return draft.warped(swap, draft.geometry.size[:, ::-1], NEAREST, [0])


class WholePixelAffine(_Unnamed, frozen=True):
    """As `affine`, but it shifts by whole pixels, which blurs nothing."""

    plain: Affine  # with ranges, and without its shift
    translate: tuple[Range, Range]
    as_albumentations: bool = False  # which zooms each axis by itself, and rounds a shift towards 0

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        plain: Any = self.plain
        size, uniform, more = draft.geometry.size, draws.child(0).uniform(3), draws.child(1).uniform(2)
        zoom_x = between(plain.scale, uniform[:, 0])
        zoom_y = between(plain.scale, more[:, 1]) if self.as_albumentations else zoom_x
        shift = size * between(np.transpose(self.translate), uniform[:, 1:])
        middle = size / 2 + (np.trunc(shift) if self.as_albumentations else np.rint(shift))
        turn = rotations(between(plain.degrees, more[:, 0])) @ matrices(len(size), xx=zoom_x, yy=zoom_y)
        moves = shifts(middle) @ turn @ shifts(-size / 2)
        return draft.warped(moves, size, number_of(plain.interpolation), np.ravel(plain.fill).tolist())

    def stated(self) -> Any:
        need(self.translate[0] == self.translate[1] and not self.as_albumentations)
        return self.plain.stated() | {"translate": self.translate[0], "chance": self.chance}


class CropWithin(_Unnamed, frozen=True):
    """A crop that fails on an image that is too small, so that the library gets to raise its own error."""

    crop: RandomCrop | CenterCrop

    @property
    def is_random(self) -> bool:
        return self.crop.is_random

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        need((geometry.size + 2 * getattr(self.crop, "padding", 0) >= width_height(self.crop.size)).all())
        return self.crop.place(geometry, draws)

    def stated(self) -> Any:
        return self.crop.stated() | ({"chance": self.chance} if self.chance < 1 else {})
