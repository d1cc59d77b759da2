"""What a program means: each step by itself, on the whole picture, in plain NumPy. Tests hold every fast path to it."""

import numpy as np

from prefetch.shard.geometry import ANTIALIAS, NEAREST
from prefetch.system.arrays import Array
from prefetch.workers.pixels import reference_tones
from prefetch.workers.pixels.program import PICK, Blank, Paste, Place, Program, Tone, within


def render(program: Program, name: str | None, blank: Array) -> Array:
    """The map `name` as (H, W, 1) or, for None, the image as (H, W, 3), in float64. `blank` is the erased colour."""
    plane = program.plane(name)
    is_image = plane.kind == "image"
    pixels = plane.picture.pixels() * np.ones(3 if is_image else 1)
    for step in program.steps:
        match step:
            case Place():
                pixels = _placed(pixels, step.for_plane(plane))
            case Tone(function, values) if is_image:
                pixels = getattr(reference_tones, function)(pixels, *values)
            case Blank(rectangle) if is_image:
                within(pixels, rectangle)[...] = blank
            case Paste(other, rectangle):
                within(pixels, rectangle)[...] = render(other, name, blank)
        pixels = np.rint(pixels).clip(0, 255) if is_image else pixels
    return pixels


def _placed(pixels: Array, place: Place) -> Array:
    picture = within(pixels, place.crop)
    for axis in (0, 1):
        weights = _weights(picture.shape[axis], place.extent[1 - axis], place.interpolation)
        weights = weights[::-1] if place.flip[1 - axis] else weights
        picture = np.moveaxis(np.tensordot(weights, picture, (1, axis)), 0, axis)
    canvas = np.full((place.size[1], place.size[0], pixels.shape[2]), float(place.fill))
    for *rectangle, level in place.frames:
        within(canvas, rectangle)[...] = level
    if not place.is_blank:
        within(canvas, place.visible)[...] = within(picture, np.subtract(place.visible, place.offset * 2).tolist())
    return canvas


def _weights(old: int, new: int, interpolation: int) -> Array:
    """(new, old): how much each old pixel of a row gives to each new one."""
    centres = (np.arange(new) + 0.5) * old / new
    if interpolation in (NEAREST, PICK):
        return np.asarray(np.eye(old)[centres.astype(int)])
    radius = max(old / new, 1) if interpolation == ANTIALIAS else 1
    weights = np.maximum(1 - abs(np.arange(old) + 0.5 - centres[:, None]) / radius, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
