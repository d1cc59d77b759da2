"""Resizes the crop of one picture, in uint8."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from prefetch.shard.geometry import ANTIALIAS, NEAREST, Geometry
from prefetch.system.arrays import Array
from prefetch.workers.pixels.draft import Picture
from prefetch.workers.pixels.scratch import Scratch

_HALVE_FROM = 2.25  # the most shrinking that a three-tap blur can filter well


class Placement(NamedTuple):
    """One row of a `Geometry`, as Python numbers."""

    crop: list[int]
    extent: list[int]
    flip: list[bool]
    offset: list[int]
    visible: list[int]
    size: list[int]
    interpolation: int
    fill: int

    @property
    def crop_size(self) -> list[int]:
        return [self.crop[2] - self.crop[0], self.crop[3] - self.crop[1]]

    @property
    def is_blank(self) -> bool:
        return self.visible[0] >= self.visible[2] or self.visible[1] >= self.visible[3]

    @property
    def shown(self) -> list[int]:
        """The visible rectangle, in the resized and flipped crop."""
        return [corner - offset for corner, offset in zip(self.visible, self.offset * 2, strict=True)]

    def reduction(self, picture: Picture) -> int:
        """By how much the decoder may shrink the picture."""
        if self.interpolation != ANTIALIAS or not picture.reducible:
            return 1
        ratio = min(side / extent for side, extent in zip(self.crop_size, self.extent, strict=True))
        return next(reduction for reduction in (8, 4, 2, 1) if ratio >= 1.25 * reduction or reduction == 1)


def placements(geometry: Geometry) -> list[Placement]:
    return list(map(Placement, *(getattr(geometry, name).tolist() for name in Placement._fields)))


def within(pixels: Array, rectangle: list[int]) -> Array:
    return pixels[rectangle[1] : rectangle[3], rectangle[0] : rectangle[2]]


def flipped(pixels: Array, flip: list[bool], out: Array | None = None) -> Array:
    if not any(flip):
        return pixels
    return cv2.flip(pixels, -1 if all(flip) else int(flip[0]), dst=out).reshape(pixels.shape)


def resized(pixels: Array, reduction: int, place: Placement, scratch: Scratch) -> Array:
    """The crop at its extent and not yet flipped, (h, w, C). `pixels` were decoded at `reduction`."""
    if reduction == 1 and place.crop_size == place.extent:
        return within(pixels, place.crop)
    width, height = place.extent
    out = scratch.get("resized", (height, width, pixels.shape[2]))
    if place.interpolation == ANTIALIAS:
        _filtered(pixels, [corner / reduction for corner in place.crop], out, scratch)
    else:
        kernel = cv2.INTER_NEAREST_EXACT if place.interpolation == NEAREST else cv2.INTER_LINEAR
        cv2.resize(within(pixels, place.crop), (width, height), dst=out, interpolation=kernel)
    return out


def _sigma(ratio: float, variance: float) -> float:
    """Of the three-tap Gaussian that widens linear interpolation to a triangle filter of radius `ratio`, or 0."""
    side = ((ratio**2 - 1) / 6 - variance) / 2
    return math.sqrt(-0.5 / math.log(side / (1 - 2 * side))) if 0.01 < side < 1 / 3 else 0.0 if side <= 0.01 else 10.0


def _filtered(pixels: Array, crop: list[float], out: Array, scratch: Scratch) -> None:
    """Halves, blurs, then interpolates, each axis by itself. `crop` may cut through pixels."""
    height, width, channels = out.shape
    x, y = int(crop[0]), int(crop[1])
    pixels = within(pixels, [x, y, math.ceil(crop[2]), math.ceil(crop[3])])
    aligned = all(corner.is_integer() for corner in crop)
    start, span = [crop[0] - x, crop[1] - y], [crop[2] - crop[0], crop[3] - crop[1]]
    variance = [0.0, 0.0]  # of the blur that halving has brought, in square pixels

    for turn in range(16):
        size = list(pixels.shape[1::-1])
        axes = [axis for axis, extent in enumerate((width, height)) if span[axis] >= _HALVE_FROM * extent]
        if not axes:
            break
        for axis in axes:
            halved = (size[axis] + 1) // 2
            start[axis] *= halved / size[axis]
            span[axis] *= halved / size[axis]
            size[axis], variance[axis] = halved, (variance[axis] + 0.25) / 4
        smaller = scratch.get(f"halved{turn % 2}", (size[1], size[0], channels))
        cv2.resize(pixels, size, dst=smaller)
        pixels = smaller

    ratio_x, ratio_y = span[0] / width, span[1] / height
    sigma_x, sigma_y = _sigma(ratio_x, variance[0]), _sigma(ratio_y, variance[1])
    if sigma_x or sigma_y:
        blurred = scratch.get("blurred", pixels.shape)
        cv2.GaussianBlur(
            pixels, (3, 3), sigma_x or 0.1, dst=blurred, sigmaY=sigma_y or 0.1, borderType=cv2.BORDER_REPLICATE
        )
        pixels = blurred
    if aligned:
        cv2.resize(pixels, (width, height), dst=out)
    else:
        back = np.array([[ratio_x, 0, start[0] + (ratio_x - 1) / 2], [0, ratio_y, start[1] + (ratio_y - 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(pixels, back, (width, height), dst=out, flags=flags, borderMode=cv2.BORDER_REPLICATE)
