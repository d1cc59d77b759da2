"""Puts a background behind transparent pixels."""

from typing import Literal

import cv2
import numpy as np

from prefetch.system.arrays import Array

Background = Literal["white", "black", "ignore"]  # a source's key `alpha`


def split_alpha(pixels: Array) -> tuple[Array, Array | None]:
    """The grey or RGB of (..., C) pixels and, if C is 2 or 4, their alpha as (..., 1)."""
    if pixels.shape[-1] in (2, 4):
        return pixels[..., :-1], pixels[..., -1:]
    return pixels, None


def without_alpha(pixels: Array, background: Background, is_premultiplied: bool = False) -> Array:
    """Takes (..., C) uint8 and gives its grey or RGB."""
    channels = pixels.shape[-1]
    if channels not in (2, 4) or not pixels.size:
        return split_alpha(pixels)[0]
    *planes, alpha = cv2.split(pixels.reshape(-1, *pixels.shape[-2:]))
    if background != "ignore" and alpha.min() < 255:
        if not is_premultiplied:
            planes = [cv2.multiply(plane, alpha, scale=1 / 255) for plane in planes]
        if background == "white":
            planes = [cv2.add(plane, 255 - alpha) for plane in planes]
    return np.reshape(cv2.merge(planes), (*pixels.shape[:-1], channels - 1))
