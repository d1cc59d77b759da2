"""What each `Tone` means, on (H, W, 3) float64 from 0 to 255. The caller rounds and clips the result."""

import numpy as np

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
