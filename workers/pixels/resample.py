"""Resizes or warps the crop of one picture, in its own dtype."""

import math
from collections.abc import Callable
from functools import cache, partial

import cv2
import numpy as np
from PIL import Image

from prefetch.shard.geometry import CUBIC, FILTERED, NEAREST, PILLOWS_CUBIC, PILLOWS_LINEAR, ScaleShift
from prefetch.system.arrays import Array
from prefetch.workers.pixels import deep_ops
from prefetch.workers.pixels.program import PICK, Placement, Warp, within
from prefetch.workers.pixels.scratch import Scratch

# Resizes as Pillow does. It takes a crop, its placement, and the rectangle of the result that is wanted.
ExactResize = Callable[[Array, Placement, list[int]], Array]

_HALVE_FROM = 2.25  # the most shrinking that a three-tap blur can filter well
_HALVE_CUBIC_FROM = 3
_LARGEST_MADE_WHOLE = 1 << 25  # pixels of an enlarged crop. Of a larger one, only the part that shows is made.


def flipped(pixels: Array, flip: list[bool], out: Array | None = None) -> Array:
    if not any(flip):
        return pixels
    if pixels.dtype == np.float32:
        return deep_ops.flipped(pixels, flip)
    return cv2.flip(pixels, -1 if all(flip) else int(flip[0]), dst=out).reshape(pixels.shape)


def resized(pixels: Array, reduction: int, place: Placement, scratch: Scratch, exactly: ExactResize) -> Array:
    """The part of the resized crop that shows, not yet flipped. `pixels` were decoded at `reduction`."""
    if reduction == 1 and place.crop_size == place.extent:
        return within(within(pixels, place.crop), place.shown)
    if pixels.dtype == np.uint8 or place.interpolation == PICK:
        return _resampled(pixels, reduction, place, scratch, exactly)
    whole = place._replace(crop=[0, 0, *place.crop_size])

    def linear(band: Array, fill: float) -> Array:
        return _resampled(band, 1, whole, scratch, with_pillow)

    def nearest(band: Array) -> Array:
        return _resampled(band, 1, whole._replace(interpolation=PICK), scratch, with_pillow)

    return deep_ops.each_band(within(pixels, place.crop), lambda band, _: deep_ops.filtered(band, linear, nearest))


def _resampled(pixels: Array, reduction: int, place: Placement, scratch: Scratch, exactly: ExactResize) -> Array:
    is_huge = math.prod(place.extent) > max(_LARGEST_MADE_WHOLE, math.prod(place.crop_size))
    if place.interpolation == PICK or (is_huge and place.interpolation == NEAREST):
        x1, y1, x2, y2 = place.shown
        rows, columns = (
            place.crop[axis] + (2 * np.arange(*part) + 1) * place.crop_size[axis] // (2 * place.extent[axis])
            for axis, part in ((1, (y1, y2)), (0, (x1, x2)))
        )
        return pixels.take(rows, axis=0).take(columns, axis=1)
    if is_huge or place.interpolation in (PILLOWS_LINEAR, PILLOWS_CUBIC):
        made = place.shown if is_huge else [0, 0, *place.extent]
        part = (with_pillow if is_huge else exactly)(within(pixels, place.crop), place, made)
        return part if is_huge else within(part, place.shown)
    width, height = place.extent
    out = np.empty((height, width, pixels.shape[2]), pixels.dtype)
    if place.interpolation in FILTERED:
        _filtered(pixels, [corner / reduction for corner in place.crop], place.interpolation == CUBIC, out, scratch)
    else:
        kernel = cv2.INTER_NEAREST_EXACT if place.interpolation == NEAREST else cv2.INTER_LINEAR
        cv2.resize(within(pixels, place.crop), (width, height), dst=out, interpolation=kernel)
    return within(out, place.shown)


def with_pillow(crop: Array, place: Placement, rectangle: list[int]) -> Array:
    """A rectangle of the resized crop, and no more."""
    x1, y1, x2, y2 = rectangle
    (width, height), (new_width, new_height) = place.crop_size, place.extent
    box = x1 * width / new_width, y1 * height / new_height, x2 * width / new_width, y2 * height / new_height
    kernel = Image.Resampling.BICUBIC if place.interpolation in (CUBIC, PILLOWS_CUBIC) else Image.Resampling.BILINEAR
    image = Image.fromarray(crop[..., 0] if crop.shape[2] == 1 else crop)
    return np.atleast_3d(np.asarray(image.resize((x2 - x1, y2 - y1), kernel, box)))


def warped(pixels: Array, warp: Warp) -> Array:
    pixels = within(pixels, warp.crop)
    if pixels.shape[2] == 1 and len(set(warp.fill)) > 1:
        pixels = pixels.repeat(3, axis=2)
    bands = pixels.shape[2]
    fills: list[float] = [*warp.fill] if len(warp.fill) == bands else [sum(warp.fill) / len(warp.fill)] * bands
    if not pixels.size:
        return np.full((*warp.size[::-1], bands), fills, pixels.dtype)
    # OpenCV counts from the centre of the first pixel.
    before, after = (
        ScaleShift(np.ones(2), shift).matrices() for shift in (np.add(warp.crop[:2], 0.5), np.full(2, -0.5))
    )
    matrix = after @ warp.matrix @ before
    flags = {CUBIC: cv2.INTER_CUBIC, NEAREST: cv2.INTER_NEAREST, PICK: cv2.INTER_NEAREST}.get(
        warp.interpolation, cv2.INTER_LINEAR
    )

    def moved(values: Array, fill: float | list[float], flags: int = flags) -> Array:
        border = fill if isinstance(fill, list) else [fill]
        if matrix[2, :2].any():
            return cv2.warpPerspective(values, matrix, warp.size, flags=flags, borderValue=border)
        return cv2.warpAffine(values, matrix[:2], warp.size, flags=flags, borderValue=border)

    def moved_band(band: Array, number: int) -> Array:
        if flags == cv2.INTER_NEAREST:
            return moved(band, fills[number])
        nearest = partial(moved, fill=fills[number], flags=cv2.INTER_NEAREST)
        return deep_ops.filtered(band, moved, nearest, fills[number])

    return deep_ops.each_band(pixels, moved_band) if pixels.dtype == np.float32 else np.atleast_3d(moved(pixels, fills))


def _sigma(ratio: float, variance: float) -> float:
    """Of the three-tap Gaussian that widens linear interpolation to a triangle filter of radius `ratio`, or 0."""
    side = ((ratio**2 - 1) / 6 - variance) / 2
    return math.sqrt(-0.5 / math.log(side / (1 - 2 * side))) if 0.01 < side < 1 / 3 else 0.0 if side <= 0.01 else 10.0


@cache
def _cubic_taps(ratio: float) -> Array:
    """Pillow's bicubic kernel, widened by `ratio`, at whole pixels."""
    reach = math.ceil(2 * ratio) - 1 if ratio > 1 else 0
    x = abs(np.arange(-reach, reach + 1)) / max(ratio, 1)
    taps = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return np.asarray(taps / taps.sum(), np.float32)


def _filtered(pixels: Array, crop: list[float], is_cubic: bool, out: Array, scratch: Scratch) -> None:
    """Halves, blurs, then interpolates, each axis by itself. `crop` may cut through pixels."""
    height, width, channels = out.shape
    x, y = int(crop[0]), int(crop[1])
    pixels = within(pixels, [x, y, math.ceil(crop[2]), math.ceil(crop[3])])
    aligned = all(corner.is_integer() for corner in crop)
    start, span = [crop[0] - x, crop[1] - y], [crop[2] - crop[0], crop[3] - crop[1]]
    variance = [0.0, 0.0]  # of the blur that halving has brought, in square pixels

    most = _HALVE_CUBIC_FROM if is_cubic else _HALVE_FROM
    for halving in range(16):
        size = list(pixels.shape[1::-1])
        axes = [axis for axis, extent in enumerate((width, height)) if span[axis] >= most * extent]
        if not axes:
            break
        for axis in axes:
            halved = (size[axis] + 1) // 2
            start[axis] *= halved / size[axis]
            span[axis] *= halved / size[axis]
            size[axis], variance[axis] = halved, (variance[axis] + 0.25) / 4
        smaller = scratch.get(f"halved{halving % 2}", (size[1], size[0], channels), pixels.dtype)
        cv2.resize(pixels, size, dst=smaller)
        pixels = smaller

    ratio_x, ratio_y = span[0] / width, span[1] / height
    sigma_x, sigma_y = _sigma(ratio_x, variance[0]), _sigma(ratio_y, variance[1])
    if is_cubic and max(ratio_x, ratio_y) > 1.1:
        taps, blurred = (
            [_cubic_taps(round(ratio, 2)) for ratio in (ratio_x, ratio_y)],
            scratch.get("blurred", pixels.shape, pixels.dtype),
        )
        cv2.sepFilter2D(pixels, -1, taps[0], taps[1], dst=blurred, borderType=cv2.BORDER_REPLICATE)
        pixels = blurred
    elif not is_cubic and (sigma_x or sigma_y):
        blurred = scratch.get("blurred", pixels.shape, pixels.dtype)
        cv2.GaussianBlur(
            pixels, (3, 3), sigma_x or 0.1, dst=blurred, sigmaY=sigma_y or 0.1, borderType=cv2.BORDER_REPLICATE
        )
        pixels = blurred
    kernel = cv2.INTER_CUBIC if is_cubic else cv2.INTER_LINEAR
    if aligned:
        cv2.resize(pixels, (width, height), dst=out, interpolation=kernel)
    else:
        back = np.array([[ratio_x, 0, start[0] + (ratio_x - 1) / 2], [0, ratio_y, start[1] + (ratio_y - 1) / 2]])
        flags = kernel | cv2.WARP_INVERSE_MAP
        cv2.warpAffine(pixels, back, (width, height), dst=out, flags=flags, borderMode=cv2.BORDER_REPLICATE)
