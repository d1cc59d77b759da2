"""Transforms that change pixel values. They only draw their parameters: the renderer applies them."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.system.settings import Chance, Positive
from prefetch.workers.pixels.draft import Colours, Draft
from prefetch.workers.transforms.base import Context, Transform, between, check_ranges, random_rectangles

UNCHANGED_COLOURS = np.array([1.0, 1.0, 1.0, 0.0])

Strength = Annotated[float, Meta(ge=0, le=100)]


class ColorJitter(Transform, frozen=True, tag="color_jitter"):
    """Each gain is drawn from 1 - strength to 1 + strength, and the hue turns by up to `hue` of a full circle."""

    brightness: Strength = 0.0
    contrast: Strength = 0.0
    saturation: Strength = 0.0
    hue: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    space: Literal["rgb", "hsv"] = "rgb"  # in `hsv`, brightness and saturation scale V and S, as in YOLO
    chance: Chance = 1.0

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        strengths = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        low = np.maximum(UNCHANGED_COLOURS - strengths, (0, 0, 0, -1))
        uniform = draws.uniform(5)
        values = between(np.array([low, UNCHANGED_COLOURS + strengths]), uniform[:, :4])
        values = np.where(uniform[:, 4:] < self.chance, values, UNCHANGED_COLOURS)
        return replace(draft, colours=(*draft.colours, Colours(values, self.space == "hsv")))


class Erase(Transform, frozen=True, tag="erase"):
    """Sets a random rectangle of the output to 0."""

    chance: Chance = 0.5
    scale: tuple[Positive, Positive] = (0.02, 0.33)
    ratio: tuple[Positive, Positive] = (0.3, 3.3)

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale, ratio=self.ratio)

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        start, size, fits = random_rectangles(draft.geometry.size, self.scale, self.ratio, draws)
        chosen = fits[:, None] & (draws.uniform(1) < self.chance)
        return replace(draft, erased=(*draft.erased, np.hstack([start, start + size]) * chosen))
