"""The functions that a `ColourOp` step names. Each takes (H, W, C) uint8, RGB or grey, and leaves it as it is."""

import math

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
    offset = 0.0 if contrast == 1 else brightness * (1 - contrast) * cv2.mean(_grey(pixels))[0]
    if saturation == 1 or pixels.shape[2] == 1:
        return _looked_up(pixels, _LEVELS * (brightness * contrast) + offset)
    mix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    return cv2.transform(pixels, np.column_stack([mix, np.full(3, offset)]))


def hsv(pixels: Array, hue: float, saturation: float, value: float) -> Array:
    """Turns the hue by a share of the circle, and scales S and V."""
    if pixels.shape[2] == 1:
        return enhance(pixels, value, 1, 1)
    steps = round(hue * 180)  # OpenCV's full turn
    # With red and blue swapped the hue runs backwards, so every turn is forwards. OpenCV takes hues past 180.
    there, back = (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB) if steps >= 0 else (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR)
    converted = cv2.cvtColor(pixels, there)
    if abs(steps) <= 255 - 179:  # three times as fast as a table
        converted = cv2.transform(
            converted, np.array([[1, 0, 0, abs(steps)], [0, saturation, 0, 0], [0, 0, value, 0]], float)
        )
    else:
        converted = _looked_up(
            converted, np.column_stack([(_LEVELS + abs(steps)) % 180, _LEVELS * saturation, _LEVELS * value])
        )
    return cv2.cvtColor(converted, back)


def linear(pixels: Array, gain: float, offset: float) -> Array:
    """It rounds down, as Albumentations does."""
    return _looked_up(pixels, np.floor(_LEVELS * gain + offset))


def shift_hsv(pixels: Array, hue: float, saturation: float, value: float) -> Array:
    """Adds to each, in OpenCV's units. What is grey stays grey."""
    table = np.column_stack([(_LEVELS + hue) % 180, (_LEVELS + saturation) * (_LEVELS > 0), _LEVELS + value])
    rgb = pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
    return cv2.cvtColor(_looked_up(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), np.floor(table)), cv2.COLOR_HSV2RGB)


def fill_rectangles(pixels: Array, red: int, green: int, blue: int, *corners: int) -> Array:
    result = np.array(np.broadcast_to(pixels, (*pixels.shape[:2], 3)), order="C")
    for x1, y1, x2, y2 in np.reshape(corners, (-1, 4)).tolist():
        result[y1:y2, x1:x2] = red, green, blue
    return result


def _looked_up(pixels: Array, table: Array) -> Array:
    """`table` is (256,), or (256, C) for each channel by itself."""
    return np.atleast_3d(cv2.LUT(pixels, _table(table)[None]))


def grayscale(pixels: Array) -> Array:
    return _grey(pixels)[..., None]


def channels(pixels: Array, *order: int) -> Array:
    return pixels if pixels.shape[2] == 1 else cv2.transform(pixels, np.eye(3)[list(order)])


def solarize(pixels: Array, threshold: float) -> Array:
    return _looked_up(pixels, np.where(threshold <= _LEVELS, 255 - _LEVELS, _LEVELS))


def lift_shadows(pixels: Array, amount: float) -> Array:
    return _looked_up(pixels, _LEVELS + amount * (_LEVELS < 128))


def posterize(pixels: Array, bits: int) -> Array:
    return pixels & np.uint8(0xFF00 >> bits & 0xFF)


def _histograms(pixels: Array) -> Array:
    """(256, C)."""
    counts = [cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel() for channel in range(pixels.shape[2])]
    return np.array(counts, np.int64).T


def autocontrast(pixels: Array) -> Array:
    used = _histograms(pixels) > 0
    low, high = used.argmax(axis=0), 255 - used[::-1].argmax(axis=0)
    stretched = (_LEVELS[:, None] - low) * 255 // np.maximum(high - low, 1)
    return _looked_up(pixels, np.where(high > low, stretched, _LEVELS[:, None]))


def equalize(pixels: Array) -> Array:
    counts = _histograms(pixels)
    brightest = counts[255 - (counts > 0)[::-1].argmax(axis=0), np.arange(pixels.shape[2])]
    step = (counts.sum(axis=0) - brightest) // 255
    spread = (counts.cumsum(axis=0) - counts + step // 2) // np.maximum(step, 1)
    return _looked_up(pixels, np.where(step > 0, spread, _LEVELS[:, None]))


def sharpen(pixels: Array, gain: float) -> Array:
    kernel = np.full((3, 3), (1 - gain) / 13, np.float32)
    kernel[1, 1] = gain + 5 * (1 - gain) / 13
    result = np.atleast_3d(cv2.filter2D(pixels, -1, kernel))
    result[[0, -1]], result[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return result


def blur(pixels: Array, sigma: float, reach: int) -> Array:
    reach = min(reach, math.ceil(3.3 * sigma - 0.5))  # what lies beyond adds up to a quarter of a level
    if not reach:
        return pixels
    taps = cv2.getGaussianKernel(2 * reach + 1, sigma, cv2.CV_32F)
    return np.atleast_3d(cv2.sepFilter2D(pixels, -1, taps, taps))
