"""Transforms that only change the geometry."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import PILLOWS_CUBIC, PILLOWS_LINEAR, Geometry, Interpolation, rounded
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance, Pixels, Positive, Size
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.base import (
    BuiltInTransform,
    Context,
    Level,
    Zoom,
    between,
    check_ranges,
    random_rectangles,
    width_height,
)

Padding = Annotated[int, Meta(ge=0, le=32768)]
Growth = Annotated[float, Meta(ge=1, le=16)]


def scaled(sizes: Array, scale: Array) -> Array:
    """Each (width, height) times its own scale."""
    return np.maximum(rounded(sizes * scale[:, None]), 1)


class Resize(BuiltInTransform, frozen=True, tag="resize"):
    """Scales to a short edge, or to one drawn from a list, or stretches to `size`."""

    short_edge: Pixels | Annotated[tuple[Pixels, ...], Meta(min_length=1)] | None = None
    max_size: Pixels | None = None
    size: Size | None = None
    interpolation: Interpolation = "linear"
    per: Literal["sample", "step"] = "sample"  # with `step`, all samples of a step draw the same short edge
    rounding: Literal["nearest", "torchvision"] = "nearest"  # torchvision's: the long edge down, the pixels as Pillow

    def __post_init__(self) -> None:
        if (self.size is None) == (self.short_edge is None) or (self.size and self.max_size):
            raise ValueError("give either short_edge (with max_size, if you like) or size")

    @property
    def is_random(self) -> bool:
        return np.size(self.short_edge or 0) > 1

    def _fitted(self, sizes: Array, short_edges: Array) -> Array:
        if self.rounding == "torchvision":
            short, long = short_edges + 0 * sizes[:, 0], short_edges * sizes.max(axis=1) // sizes.min(axis=1)
            if self.max_size:
                short, long = (
                    np.where(long > self.max_size, self.max_size * short // long, short),
                    np.minimum(long, self.max_size),
                )
            pairs = np.maximum(np.column_stack([short, long]), 1)
            return np.asarray(np.where(sizes[:, :1] <= sizes[:, 1:], pairs, pairs[:, ::-1]))
        scale = np.minimum(short_edges / sizes.min(axis=1), (self.max_size or np.inf) / sizes.max(axis=1))
        return scaled(sizes, scale)

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        choices = np.array(self.short_edge or 0, ndmin=1)
        size = (
            width_height(self.size)
            if self.size
            else self._fitted(geometry.size, choices[draws.integers(len(choices))[:, 0]])
        )
        geometry = geometry.resized(size, self.interpolation)
        pillows = {"antialias": PILLOWS_LINEAR, "cubic": PILLOWS_CUBIC}.get(self.interpolation)
        is_exact = pillows and self.rounding == "torchvision"
        return replace(geometry, interpolation=np.full(len(geometry), pillows)) if is_exact else geometry

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return super().apply(draft, context.step_draws if self.per == "step" else draws, context)

    def shape(self, size: Array | None) -> Array | None:
        if self.size is not None:
            return width_height(self.size)
        return None if size is None or self.is_random else self._fitted(size[None], np.array(self.short_edge))[0]


class Flip(BuiltInTransform, frozen=True, tag="flip"):
    """Mirrors by these chances."""

    horizontal: Chance = 0.5
    vertical: Chance = 0.0

    @property
    def is_random(self) -> bool:
        return not {self.horizontal, self.vertical} <= {0, 1}

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        return geometry.flipped(draws.uniform(2) < (self.horizontal, self.vertical))


class _ToSize(BuiltInTransform, frozen=True):
    size: Size

    def shape(self, size: Array | None) -> Array | None:
        return width_height(self.size)


class RandomCrop(_ToSize, frozen=True, tag="random_crop"):
    """With `max_size`, each side is drawn between the two sizes and never exceeds the picture's, as in DETR."""

    padding: Padding = 0
    fill: Level = 0
    max_size: Size | None = None

    def __post_init__(self) -> None:
        if self.max_size and (width_height(self.max_size) < width_height(self.size)).any():
            raise ValueError("max_size is smaller than size")

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        size, padded = width_height(self.size), geometry.size + 2 * self.padding
        if self.max_size:
            low, high = np.minimum(size, padded), np.minimum(width_height(self.max_size), padded)
            size = low + draws.child(0).integers(high - low + 1, 2)
        slack = padded - size  # negative for a picture smaller than the crop, which then lies anywhere inside it
        start = draws.integers(abs(slack) + 1, 2) * np.sign(slack) - self.padding
        return geometry.window(start, size, self.fill)

    def shape(self, size: Array | None) -> Array | None:
        return None if self.max_size else width_height(self.size)


class CenterCrop(_ToSize, frozen=True, tag="center_crop"):
    """Crops the middle, and pads a smaller picture."""

    fill: Level = 0
    rounding: Literal["torchvision", "down"] = "torchvision"  # of half an odd margin; Albumentations rounds down

    @property
    def is_random(self) -> bool:
        return False

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        size = width_height(self.size)
        half = (geometry.size - size) / 2
        start = np.where(half > 0, np.floor(half) if self.rounding == "down" else np.rint(half), np.ceil(half))
        return geometry.window(start.astype(np.int64), size, self.fill)


class RandomResizedCrop(_ToSize, frozen=True, tag="random_resized_crop"):
    """Crops a random share of the area at a random aspect, and resizes it to `size`."""

    scale: tuple[Positive, Positive] = (0.08, 1.0)
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "linear"

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale, ratio=self.ratio)

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        sizes = geometry.size
        start, size, fits = random_rectangles(sizes, self.scale, self.ratio, draws)
        # Where no try fitted: the largest centred crop of an allowed aspect.
        central = np.clip(rounded(sizes[:, ::-1] * (self.ratio[1], 1 / self.ratio[0])), 1, sizes)
        start, size = np.where(fits[:, None], start, (sizes - central) // 2), np.where(fits[:, None], size, central)
        return geometry.window(start, size).resized(width_height(self.size), self.interpolation)


class Letterbox(_ToSize, frozen=True, tag="letterbox"):
    """Fits the whole picture into `size`, centred."""

    fill: Level = 114
    interpolation: Interpolation = "linear"

    @property
    def is_random(self) -> bool:
        return False

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        size = width_height(self.size)
        fitted = scaled(geometry.size, (size / geometry.size).min(axis=1))
        return geometry.resized(fitted, self.interpolation).window(-((size - fitted) // 2), size, self.fill)


class ScaleJitter(_ToSize, frozen=True, tag="scale_jitter"):
    """Large-scale jitter: fits the picture into `size` times a random scale, then crops or pads it to `size`."""

    scale: tuple[Zoom, Zoom] = (0.1, 2.0)
    fill: Level = 128
    interpolation: Interpolation = "linear"

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale)

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        size = width_height(self.size)
        scale = (size / geometry.size).min(axis=1) * between(self.scale, draws.child(0).uniform(1)[:, 0])
        fitted = scaled(geometry.size, scale)
        start = draws.child(1).integers(np.maximum(fitted - size, 0) + 1, 2)
        return geometry.resized(fitted, self.interpolation).window(start, size, self.fill)


class Pad(BuiltInTransform, frozen=True, tag="pad"):
    """Adds `padding` on every side, and then what is needed to reach `size`, with the picture in the middle."""

    padding: Padding | Annotated[tuple[Padding, ...], Meta(min_length=2, max_length=4)] = (
        0  # or x, y; or left, top, right, bottom
    )
    size: Size | None = None
    fill: Level = 0

    def __post_init__(self) -> None:
        if np.size(self.padding) == 3:
            raise ValueError("padding is one number, [x, y], or [left, top, right, bottom]")

    @property
    def is_random(self) -> bool:
        return False

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        before, after = np.resize(self.padding, (2, 2))
        padded = geometry.size + before + after
        size = np.maximum(padded, width_height(self.size or 1))
        return geometry.window(-before - (size - padded) // 2, size, self.fill)

    def shape(self, size: Array | None) -> Array | None:
        return None if size is None else self.place(Geometry.identity(size[None]), Draws.keyed()).size[0]


class ZoomOut(BuiltInTransform, frozen=True, tag="zoom_out"):
    """Puts the picture at a random place on a canvas whose sides are `scale` times its own."""

    scale: tuple[Growth, Growth] = (1.0, 4.0)
    fill: Level = 0

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale)

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        uniform = draws.uniform(3)
        size = (geometry.size * between(self.scale, uniform[:, :1])).astype(np.int64)
        return geometry.window(-((size - geometry.size) * uniform[:, 1:]).astype(np.int64), size, self.fill)

    def shape(self, size: Array | None) -> Array | None:
        return None
