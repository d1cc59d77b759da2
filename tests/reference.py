"""What a program means: each step by itself, on the whole picture, in plain NumPy. Tests hold every fast path to it."""

from itertools import product

import numpy as np

from prefetch.shard.geometry import CUBIC, FILTERED, NEAREST, PILLOWS_CUBIC, Homography
from prefetch.system.arrays import Array
from prefetch.workers.pixels.program import PICK, Blank, Blend, ColourOp, Paste, Placement, Program, Warp, within
from tests import reference_colour_ops


def render(program: Program, name: str | None, blank: Array) -> Array:
    """The map `name` as (H, W, 1) or, for None, the image as (H, W, 3), in float64. `blank` is the erased colour."""
    plane = program.plane(name)
    is_image = plane.kind == "image"
    pixels = plane.picture.pixels() * np.ones(3 if is_image else 1)
    for step in program.steps:
        match step:
            case Placement():
                pixels = _placed(pixels, step.for_plane(plane))
            case ColourOp(function, values) if is_image:
                pixels = getattr(reference_colour_ops, function)(pixels, *values)
            case Blank(rectangle) if is_image:
                within(pixels, rectangle)[...] = blank
            case Warp():
                pixels = _warped(pixels, step.for_plane(plane))
            case Paste(other, rectangle, mask):
                where = True if mask is None else mask[..., None] > 0
                np.copyto(within(pixels, rectangle), render(other, name, blank), where=where)
            case Blend(other, share):
                share = share if is_image else float(share > 0.5)
                pixels = (1 - share) * pixels + share * render(other, name, blank)
        pixels = np.rint(pixels).clip(0, 255) if is_image else pixels
    return pixels


def _placed(pixels: Array, place: Placement) -> Array:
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


def _warped(pixels: Array, warp: Warp) -> Array:
    """Each pixel of the canvas takes what lies under its centre. All around the crop lies the fill."""
    crop = within(pixels, warp.crop)
    framed = np.full((len(crop) + 2, crop.shape[1] + 2, crop.shape[2]), warp.fill, float)
    framed[1:-1, 1:-1] = crop
    centres = np.dstack(np.meshgrid(*map(np.arange, warp.size))) + 0.5
    x, y = (Homography(warp.matrix).inverse().points(centres) - warp.crop[:2] + 1).transpose(2, 0, 1)

    def at(columns: Array, rows: Array) -> Array:
        return np.asarray(
            framed[rows.clip(0, len(framed) - 1).astype(int), columns.clip(0, framed.shape[1] - 1).astype(int)]
        )

    if warp.interpolation in (NEAREST, PICK):
        return at(x, y)
    result = np.zeros((*x.shape, crop.shape[2]))
    for across, down in product(range(-1, 3), repeat=2):
        columns, rows = np.floor(x - 0.5) + across, np.floor(y - 0.5) + down
        weights = _kernel(columns + 0.5 - x, warp.interpolation) * _kernel(rows + 0.5 - y, warp.interpolation)
        result += weights[..., None] * at(columns, rows)
    return result


def _kernel(distance: Array, interpolation: int) -> Array:
    x = abs(distance)
    if interpolation in (CUBIC, PILLOWS_CUBIC):
        return np.select([x < 1, x < 2], [1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2])
    return np.asarray(np.maximum(1 - x, 0))


def _weights(old: int, new: int, interpolation: int) -> Array:
    """(new, old): how much each old pixel of a row gives to each new one."""
    centres = (np.arange(new) + 0.5) * old / new
    if interpolation in (NEAREST, PICK):
        return np.asarray(np.eye(old)[centres.astype(int)])
    radius = max(old / new, 1) if interpolation in FILTERED else 1
    weights = _kernel((np.arange(old) + 0.5 - centres[:, None]) / radius, interpolation)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
