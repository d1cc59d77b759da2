"""The operations on deep images, which are (H, W, C) float32 levels. They are neither rounded nor clipped.

They go band by band, since OpenCV takes only a few channels at once. A missing pixel, which is NaN or infinite, counts
for nothing in its neighbours or in a mean.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np

from prefetch.system.arrays import Array

LUMA = (0.299, 0.587, 0.114)

_LEAST_WEIGHT = 0.05  # of the pixels that are there. Below it a cubic kernel's negative parts may rule.


def has_missing(levels: Array) -> bool:
    return bool(levels.size) and not (math.isfinite(levels.min()) and math.isfinite(levels.max()))


def each_band(pixels: Array, change: Callable[[Array, int], Array]) -> Array:
    """`change` takes a band as (H, W, 1), and its number. The results lie one after the other in memory."""
    bands = (np.ascontiguousarray(pixels[..., band : band + 1]) for band in range(pixels.shape[2]))
    results = [np.atleast_3d(change(values, band))[..., 0] for band, values in enumerate(bands)]
    return (results[0][None] if len(results) == 1 else np.stack(results)).transpose(1, 2, 0)


def filtered(
    band: Array, linear: Callable[[Array, float], Array], nearest: Callable[[Array], Array], fill: float = 0
) -> Array:
    """Applies a `linear` filter, which takes a band and its fill. What is missing is decided by the `nearest` pixel."""
    if not has_missing(band):
        return linear(band, fill)
    is_there, picked = np.isfinite(band), np.atleast_3d(nearest(band))
    total = np.atleast_3d(linear(np.where(is_there, band, np.float32(0)), fill))
    weight = np.atleast_3d(linear(is_there.astype(np.float32), 1))
    return np.asarray(np.divide(total, weight, out=picked.copy(), where=np.isfinite(picked) & (weight > _LEAST_WEIGHT)))


def flipped(pixels: Array, flip: list[bool]) -> Array:
    if flip[0]:
        planes = pixels.transpose(2, 0, 1)
        pixels = cv2.flip(planes.reshape(-1, planes.shape[2]), 1).reshape(planes.shape).transpose(1, 2, 0)
    return pixels[::-1] if flip[1] else pixels


def grey(pixels: Array) -> Array:
    """(..., 1) from RGB."""
    return np.asarray(sum(pixels[..., band : band + 1] * weight for band, weight in enumerate(LUMA)))


def _mean(band: Array) -> float:
    values = band[np.isfinite(band)] if has_missing(band) else np.ascontiguousarray(band)
    return float(values.mean(dtype=np.float64)) if values.size else 0.0


def _enhance(pixels: Array, brightness: float, contrast: float) -> Array:
    """Contrast blends RGB with its mean grey, as for 8 bits, and any other band with its own mean."""
    result = pixels * np.float32(brightness * contrast)
    if contrast != 1:
        means = np.array([_mean(pixels[..., band]) for band in range(pixels.shape[2])])
        result += np.asarray(brightness * (1 - contrast) * (means @ LUMA if len(means) == 3 else means), np.float32)
    return result


def _blur(pixels: Array, sigma: float, reach: int) -> Array:
    taps = cv2.getGaussianKernel(2 * reach + 1, sigma, cv2.CV_32F)

    def blurred(band: Array, fill: float) -> Array:
        return cv2.sepFilter2D(band, -1, taps, taps)

    return each_band(pixels, lambda band, _: filtered(band, blurred, lambda same: same))


def colour_op(pixels: Array, name: str, values: list[float]) -> Array | None:
    """As the function of that name in `colour_ops`. None for one that only makes sense for 8 bits."""
    match name, values:
        case "enhance", [brightness, contrast, 1]:
            return _enhance(pixels, brightness, contrast)
        case "hsv", [0, 1, brightness]:
            return _enhance(pixels, brightness, 1)
        case "blur", [sigma, reach]:
            return _blur(pixels, sigma, int(reach))
    return None
