"""Resizes the crop of one picture, in its own dtype."""

import math

import cv2
import numpy as np

from prefetch.shard.geometry import ANTIALIAS, NEAREST
from prefetch.system.arrays import Array
from prefetch.workers.pixels.program import PICK, Place, within
from prefetch.workers.pixels.scratch import Scratch

_HALVE_FROM = 2.25  # the most shrinking that a three-tap blur can filter well


def flipped(pixels: Array, flip: list[bool], out: Array | None = None) -> Array:
    if not any(flip):
        return pixels
    return cv2.flip(pixels, -1 if all(flip) else int(flip[0]), dst=out).reshape(pixels.shape)


def resized(pixels: Array, reduction: int, place: Place, scratch: Scratch) -> Array:
    """The part of the resized crop that shows, not yet flipped. `pixels` were decoded at `reduction`."""
    if reduction == 1 and place.crop_size == place.extent:
        return within(within(pixels, place.crop), place.shown)
    if place.interpolation == PICK:
        x1, y1, x2, y2 = place.shown
        rows, columns = (
            place.crop[axis] + (2 * np.arange(*part) + 1) * place.crop_size[axis] // (2 * place.extent[axis])
            for axis, part in ((1, (y1, y2)), (0, (x1, x2)))
        )
        return pixels.take(rows, axis=0).take(columns, axis=1)
    width, height = place.extent
    out = np.empty((height, width, pixels.shape[2]), pixels.dtype)
    if place.interpolation == ANTIALIAS:
        _filtered(pixels, [corner / reduction for corner in place.crop], out, scratch)
    else:
        kernel = cv2.INTER_NEAREST_EXACT if place.interpolation == NEAREST else cv2.INTER_LINEAR
        cv2.resize(within(pixels, place.crop), (width, height), dst=out, interpolation=kernel)
    return within(out, place.shown)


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
