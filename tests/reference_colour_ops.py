"""What each `ColourOp` means, on (H, W, 3) float64 from 0 to 255. The caller rounds and clips the result."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prefetch.system.arrays import Array


def _grey(pixels: Array) -> Array:
    return np.asarray(pixels @ np.array([[0.299], [0.587], [0.114]]))


def _towards(pixels: Array, neutral: Array, gain: float) -> Array:
    return np.asarray(neutral + gain * (pixels - neutral))


def enhance(pixels: Array, brightness: float, contrast: float, saturation: float) -> Array:
    pixels = pixels * brightness
    pixels = _towards(pixels, _grey(pixels).mean(), contrast)
    return _towards(pixels, _grey(pixels), saturation)


def hsv(pixels: Array, hue: float, saturation: float, value: float) -> Array:
    red, green, blue = pixels.transpose(2, 0, 1)
    high, spread = pixels.max(axis=2), np.maximum(np.ptp(pixels, axis=2), 1e-9)
    sixths = np.select(
        [high == red, high == green], [(green - blue) / spread, 2 + (blue - red) / spread], 4 + (red - green) / spread
    )
    angles = (sixths[..., None] + 6 * hue + (5, 3, 1)) % 6
    share = np.minimum(saturation * spread / np.maximum(high, 1), 1)[..., None]
    return np.asarray(
        np.minimum(high * value, 255)[..., None] * (1 - share * np.minimum(angles, 4 - angles).clip(0, 1))
    )


def grayscale(pixels: Array) -> Array:
    return _grey(pixels).repeat(3, axis=2)


def channels(pixels: Array, *order: int) -> Array:
    return pixels[..., list(order)]


def solarize(pixels: Array, threshold: float) -> Array:
    """Inverts the levels from `threshold` up."""
    return np.where(pixels >= threshold, 255 - pixels, pixels)


def lift_shadows(pixels: Array, amount: float) -> Array:
    return np.where(pixels < 128, pixels + amount, pixels)


def posterize(pixels: Array, bits: int) -> Array:
    return np.asarray(pixels - pixels % 2 ** (8 - bits))


def autocontrast(pixels: Array) -> Array:
    """Stretches each channel to the full range."""
    low, spread = pixels.min(axis=(0, 1)), np.ptp(pixels, axis=(0, 1))
    return np.where(spread > 0, (pixels - low) * 255 // np.maximum(spread, 1), pixels)


def equalize(pixels: Array) -> Array:
    """Gives each level of each channel its rank, as Pillow does."""
    result = pixels.copy()
    for plane in result.transpose(2, 0, 1):
        if step := (plane < plane.max()).sum() // 255:
            plane[...] = (np.searchsorted(np.sort(plane, axis=None), plane) + step // 2) // step
    return result


def sharpen(pixels: Array, gain: float) -> Array:
    """Moves away from a smoothed picture, whose outermost pixels are the picture's own."""
    smooth = pixels.copy()
    if min(pixels.shape[:2]) > 2:
        smooth[1:-1, 1:-1] = (
            sliding_window_view(pixels, (3, 3), (0, 1)).sum(axis=(3, 4)) + 4 * pixels[1:-1, 1:-1]
        ) / 13
    return _towards(pixels, smooth, gain)


def blur(pixels: Array, sigma: float, reach: int) -> Array:
    """A Gaussian of 2 * `reach` + 1 taps, with the picture mirrored at its edges."""
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    pixels = np.pad(pixels, [(reach, reach), (reach, reach), (0, 0)], "reflect")
    for axis in (0, 1):
        pixels = sliding_window_view(pixels, len(taps), axis) @ (taps / taps.sum())
    return pixels
