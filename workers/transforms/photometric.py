"""Transforms that change pixel values. They only draw their parameters: the renderer applies them."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.system.settings import Chance, Positive
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Blank, Tone
from prefetch.workers.transforms.base import BuiltInTransform, Context, Level, between, check_ranges, random_rectangles

_UNCHANGED = np.array([1.0, 1.0, 1.0, 0.0])

Strength = Annotated[float, Meta(ge=0, le=100)]
Sigma = Annotated[float, Meta(gt=0, le=100)]


class ColorJitter(BuiltInTransform, frozen=True, tag="color_jitter"):
    """Each gain is drawn from 1 - strength to 1 + strength, and the hue turns by up to `hue` of a full circle."""

    moves: ClassVar[bool] = False
    draws_its_chance: ClassVar[bool] = True

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    space: Literal["rgb", "hsv"] = "rgb"  # in `hsv`, brightness and saturation scale V and S, as in YOLO

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        strengths = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        low = np.maximum(_UNCHANGED - strengths, (0, 0, 0, -1))
        uniform = draws.uniform(5)
        values = between(np.array([low, _UNCHANGED + strengths]), uniform[:, :4])
        chosen = (uniform[:, 4] < self.chance) & strengths.any()
        return draft.where(chosen, lambda rows, part: part.narrowed().then(map(self._tones, values[rows].tolist())))

    def _tones(self, values: list[float]) -> list[Tone]:
        brightness, contrast, saturation, hue = values
        if self.space == "hsv":
            gains, turns = (1.0, contrast, 1.0), (hue, saturation, brightness)
        else:
            gains, turns = (brightness, contrast, saturation), (hue, 1, 1)
        return [Tone("enhance", gains)] * (gains != (1, 1, 1)) + [Tone("hsv", turns)] * (turns != (0, 1, 1))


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
    """One tone for each sample, which changes any fill too."""

    moves: ClassVar[bool] = False

    def tones(self, draws: Draws) -> list[Tone]:
        raise NotImplementedError

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return draft.flattened().then((tone,) for tone in self.tones(draws))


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

    def tones(self, draws: Draws) -> list[Tone]:
        sigmas = between(np.resize(self.sigma, 2), draws.uniform(1)[:, 0]).tolist()
        return [Tone("blur", (sigma, self.kernel // 2 if self.kernel else math.ceil(4 * sigma))) for sigma in sigmas]


class Grayscale(_OfTheCanvas, frozen=True, tag="grayscale"):
    """Makes all three channels the picture's grey."""

    @property
    def is_random(self) -> bool:
        return False

    def tones(self, draws: Draws) -> list[Tone]:
        return [Tone("grayscale")] * len(draws.keys)


class Solarize(_OfTheCanvas, frozen=True, tag="solarize"):
    """Inverts the levels from `threshold` up."""

    threshold: Level = 128

    @property
    def is_random(self) -> bool:
        return False

    def tones(self, draws: Draws) -> list[Tone]:
        return [Tone("solarize", (self.threshold,))] * len(draws.keys)


class ShuffleChannels(_OfTheCanvas, frozen=True, tag="shuffle_channels"):
    """Puts red, green and blue into a random order."""

    def tones(self, draws: Draws) -> list[Tone]:
        return [Tone("channels", order) for order in draws.uniform(3).argsort(axis=1).tolist()]
