"""Puts a background behind transparent pixels."""

from typing import Literal

import cv2
import numpy as np

from prefetch.system.arrays import Array

Background = Literal["white", "black", "ignore"]  # a source's key `alpha`
Alpha = Background | Literal["band"]  # the last keeps it, as a band like any other


def split_alpha(pixels: Array) -> tuple[Array, Array | None]:
    """The grey or RGB of (..., C) pixels and, if C is 2 or 4, their alpha as (..., 1)."""
    if pixels.shape[-1] in (2, 4):
        return pixels[..., :-1], pixels[..., -1:]
    return pixels, None


def without_alpha(pixels: Array, background: Alpha, is_premultiplied: bool = False) -> Array:
    """Takes (..., C) with or without alpha, and gives its grey or RGB in the same dtype.

    Writers call any fourth band alpha, even infrared. So a deep image that is nowhere opaque keeps all its bands.
    """
    if background == "band":
        return pixels
    colours, alpha = split_alpha(pixels)
    if alpha is None or not pixels.size:
        return colours
    if pixels.dtype != np.uint8:
        return colours if background == "ignore" else _deep_on(background, pixels, is_premultiplied)
    *planes, alpha = cv2.split(pixels.reshape(-1, *pixels.shape[-2:]))
    if background != "ignore" and alpha.min() < 255:
        if not is_premultiplied:
            planes = [cv2.multiply(plane, alpha, scale=1 / 255) for plane in planes]
        if background == "white":
            planes = [cv2.add(plane, 255 - alpha) for plane in planes]
    return np.reshape(cv2.merge(planes), colours.shape)


def _deep_on(background: Background, pixels: Array, is_premultiplied: bool) -> Array:
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    is_float = colours.dtype.kind == "f"
    opaque = 1 if is_float else np.iinfo(colours.dtype).max
    if alpha.max() not in (0, opaque):
        return pixels
    if alpha.min() == opaque:
        return colours
    cover = alpha / opaque
    mixed = colours * (1 if is_premultiplied else cover) + (1 - cover) * (opaque if background == "white" else 0)
    return np.asarray(mixed if is_float else np.rint(mixed).clip(max=opaque), colours.dtype)
