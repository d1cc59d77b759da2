"""The functions that a `Tone` step names. Each takes (H, W, C) uint8, RGB or grey, and leaves it as it is."""

import cv2
import numpy as np

from prefetch.system.arrays import Array

_LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256)


def _grey(pixels: Array) -> Array:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels[..., 0]


def _table(levels: Array) -> Array:
    return np.asarray(np.rint(levels).clip(0, 255).astype(np.uint8))


def enhance(pixels: Array, brightness: float, contrast: float, saturation: float) -> Array:
    """Blends with black, the mean grey and each pixel's own grey. All three are linear, so one matrix does it."""
    channels = pixels.shape[2]
    offset = 0.0 if contrast == 1 else brightness * (1 - contrast) * cv2.mean(_grey(pixels))[0]
    if saturation == 1 or channels == 1:
        return cv2.LUT(pixels, _table(_LEVELS * (brightness * contrast) + offset)).reshape(pixels.shape)
    mix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    return cv2.transform(pixels, np.column_stack([mix, np.full(3, offset)]))


def hsv(pixels: Array, hue: float, saturation: float, value: float) -> Array:
    """Turns the hue by a share of the circle, and scales S and V."""
    if pixels.shape[2] == 1:
        return enhance(pixels, value, 1, 1)
    hues = (_LEVELS + round(hue * 180)) % 180  # OpenCV's full turn
    table = _table(np.stack([hues, _LEVELS * saturation, _LEVELS * value], axis=-1))
    converted = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    cv2.LUT(converted, table[None], dst=converted)
    return cv2.cvtColor(converted, cv2.COLOR_HSV2RGB, dst=converted)
