"""Changes of colour, on a stack of pictures: (N, H, W, C) uint8, RGB or grey."""

import cv2
import numpy as np

from prefetch.system.arrays import Array

_LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256)


def as_one_image(stack: Array) -> Array:
    """The pictures one below the other, so that one OpenCV call treats them all."""
    return stack.reshape(-1, *stack.shape[2:])


def converted(stack: Array, code: int) -> Array:
    return cv2.cvtColor(as_one_image(stack), code).reshape(*stack.shape[:3], -1)


def recoloured(stack: Array, values: Array, hsv: bool) -> Array:
    """`values` and `hsv` are those of `Colours`."""
    brightness, contrast, saturation, hue = values.T
    one = np.ones(len(stack))
    if stack.shape[3] == 1:
        return _blended(stack, brightness, contrast, one)
    if hsv:
        return _shifted(_blended(stack, one, contrast, one), hue, saturation, brightness)
    return _shifted(_blended(stack, brightness, contrast, saturation), hue, one, one)


def _blended(stack: Array, brightness: Array, contrast: Array, saturation: Array) -> Array:
    """Blends with black, the mean grey and each pixel's own grey. All three are linear, so one matrix does it."""
    if (brightness == 1).all() and (contrast == 1).all() and (saturation == 1).all():
        return stack
    count, channels = len(stack), stack.shape[3]
    luma = _LUMA if channels == 3 else np.ones(1)
    grey = converted(stack, cv2.COLOR_RGB2GRAY) if channels == 3 else stack
    means = cv2.reduce(grey.reshape(count, -1), 1, cv2.REDUCE_AVG, dtype=cv2.CV_64F)[:, 0]
    mixes = saturation[:, None, None] * np.eye(channels) + (1 - saturation)[:, None, None] * luma
    matrices = (brightness * contrast)[:, None, None] * mixes
    offsets = brightness * (1 - contrast) * means
    if count == 1:
        matrix = np.column_stack([matrices[0], np.full(channels, offsets[0])])
        return cv2.transform(stack[0], matrix).reshape(stack.shape)
    mixed = stack.reshape(count, -1, channels).astype(np.float32) @ matrices.transpose(0, 2, 1).astype(np.float32)
    mixed += offsets[:, None, None].astype(np.float32) + 0.5
    return np.asarray(mixed.clip(0, 255, out=mixed).astype(np.uint8).reshape(stack.shape))


def _shifted(stack: Array, hue: Array, saturation: Array, value: Array) -> Array:
    """Turns the hue and scales S and V, through a table for each picture."""
    if not hue.any() and (saturation == 1).all() and (value == 1).all():
        return stack
    hues = (_LEVELS + np.rint(hue[:, None] * 180)) % 180  # OpenCV's full turn
    gains = [np.rint(_LEVELS * gain[:, None]).clip(0, 255) for gain in (saturation, value)]
    tables = np.stack([hues, *gains], axis=-1).astype(np.uint8)
    hsv = converted(stack, cv2.COLOR_RGB2HSV)
    for picture, table in zip(hsv, tables, strict=True):
        cv2.LUT(picture, table[None], dst=picture)
    touched = (hue != 0) | (saturation != 1) | (value != 1)  # the way to HSV and back is not quite lossless
    result = converted(hsv, cv2.COLOR_HSV2RGB)
    result[~touched] = stack[~touched]
    return result
