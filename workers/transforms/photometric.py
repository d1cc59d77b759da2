"""Transforms that change pixel values. They only draw their parameters: the renderer applies them."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.system.settings import Chance, Positive
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Blank, ColourOp
from prefetch.workers.transforms.base import BuiltInTransform, Context, Level, between, check_ranges, random_rectangles

_UNCHANGED = np.array([1.0, 1.0, 1.0, 0.0])

Strength = Annotated[float, Meta(ge=0, le=100)]
Sigma = Annotated[float, Meta(gt=0, le=100)]


class ColorJitter(BuiltInTransform, frozen=True, tag="color_jitter"):
    """Each gain is drawn from 1 - strength to 1 + strength, and the hue shifts by up to `hue` of a full circle."""

    moves: ClassVar[bool] = False
    draws_its_chance: ClassVar[bool] = True

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    space: Literal["rgb", "hsv"] = "rgb"  # in `hsv`, brightness and saturation scale V and S, as in YOLO

    @property
    def needs_8_bits(self) -> str:
        return f"the {'hue' if self.hue else 'saturation'} of color_jitter" if self.hue or self.saturation else ""

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        strengths = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        low = np.maximum(_UNCHANGED - strengths, (0, 0, 0, -1))
        uniform = draws.uniform(5)
        values = between(np.array([low, _UNCHANGED + strengths]), uniform[:, :4])
        chosen = (uniform[:, 4] < self.chance) & strengths.any()
        return draft.where(
            chosen, lambda rows, part: part.narrowed().then(map(self._colour_ops, values[rows].tolist()))
        )

    def _colour_ops(self, values: list[float]) -> list[ColourOp]:
        brightness, contrast, saturation, hue = values
        if self.space == "hsv":
            gains, hsv_changes = (1.0, contrast, 1.0), (hue, saturation, brightness)
        else:
            gains, hsv_changes = (brightness, contrast, saturation), (hue, 1, 1)
        return [ColourOp("enhance", gains)] * (gains != (1, 1, 1)) + [ColourOp("hsv", hsv_changes)] * (
            hsv_changes != (0, 1, 1)
        )


class Erase(BuiltInTransform, frozen=True, tag="erase"):
    """Sets a random rectangle of the output to 0."""

    moves: ClassVar[bool] = False
    draws_its_chance: ClassVar[bool] = True

    chance: Chance = 0.5
    scale: tuple[Positive, Positive] = (0.02, 0.33)
    ratio: tuple[Positive, Positive] = (0.3, 3.3)

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale, ratio=self.ratio)

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        start, size, fits = random_rectangles(draft.geometry.size, self.scale, self.ratio, draws)
        erased = list(draft.erased)
        rectangles = np.hstack([start, start + size]).tolist()
        for row in np.flatnonzero(fits & (draws.uniform(1)[:, 0] < self.chance)).tolist():
            erased[row] += (Blank(rectangles[row]),)
        return replace(draft, erased=erased)


class _OfTheCanvas(BuiltInTransform, frozen=True):
    """One operation for each sample, which changes any fill too."""

    moves: ClassVar[bool] = False

    def colour_ops(self, draws: Draws) -> list[ColourOp]:
        raise NotImplementedError

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return draft.flattened().then((operation,) for operation in self.colour_ops(draws))


class Blur(_OfTheCanvas, frozen=True, tag="blur"):
    """A Gaussian blur, whose `sigma` in pixels is drawn from a range."""

    sigma: Sigma | Annotated[tuple[Sigma, ...], Meta(min_length=2, max_length=2)] = (0.1, 2.0)
    kernel: Annotated[int, Meta(ge=1, le=999)] | None = None  # its width in pixels; by default all that matters

    def __post_init__(self) -> None:
        check_ranges(sigma=tuple(np.resize(self.sigma, 2)))
        if self.kernel and not self.kernel % 2:
            raise ValueError(f"kernel is {self.kernel}, and must be odd")

    @property
    def is_random(self) -> bool:
        return bool(np.ptp(self.sigma))

    def colour_ops(self, draws: Draws) -> list[ColourOp]:
        sigmas = between(np.resize(self.sigma, 2), draws.uniform(1)[:, 0]).tolist()
        return [
            ColourOp("blur", (sigma, self.kernel // 2 if self.kernel else math.ceil(4 * sigma))) for sigma in sigmas
        ]


class Grayscale(_OfTheCanvas, frozen=True, tag="grayscale"):
    """Makes all three channels the picture's grey."""

    is_for_8_bits: ClassVar[bool] = True

    @property
    def is_random(self) -> bool:
        return False

    def colour_ops(self, draws: Draws) -> list[ColourOp]:
        return [ColourOp("grayscale")] * len(draws.keys)


class Solarize(_OfTheCanvas, frozen=True, tag="solarize"):
    """Inverts the levels from `threshold` up."""

    is_for_8_bits: ClassVar[bool] = True

    threshold: Level = 128

    @property
    def is_random(self) -> bool:
        return False

    def colour_ops(self, draws: Draws) -> list[ColourOp]:
        return [ColourOp("solarize", (self.threshold,))] * len(draws.keys)


class ShuffleChannels(_OfTheCanvas, frozen=True, tag="shuffle_channels"):
    """Puts red, green and blue into a random order."""

    is_for_8_bits: ClassVar[bool] = True

    def colour_ops(self, draws: Draws) -> list[ColourOp]:
        return [ColourOp("channels", order) for order in draws.uniform(3).argsort(axis=1).tolist()]
