"""Moves the pixels of a draft, once: picture by picture, or small ones as a whole stack."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prefetch.shard.geometry import NEAREST, Geometry, twice
from prefetch.system.arrays import Array
from prefetch.workers.pixels.colour import as_one_image, recoloured
from prefetch.workers.pixels.draft import Draft, sizes_of
from prefetch.workers.pixels.resample import Placement, flipped, placements, resized, within
from prefetch.workers.pixels.scratch import Scratch
from prefetch.workers.pixels.writer import PixelWriter

_SMALL = 64 * 64  # up to here, Python's cost for each picture outweighs its pixels'

# `Picture.pixels`, for a row of a draft. The pipeline passes it in, to time the decoding and to name the sample.
Decode = Callable[[Draft, int, int, int | None], Array]


class Renderer:
    def __init__(self, decode: Decode, scratch: Scratch) -> None:
        self._decode, self._scratch = decode, scratch

    def _shown(self, draft: Draft, row: int, place: Placement, pixels: Array, reduction: int) -> Array:
        """The part that shows, recoloured and not yet flipped."""
        pixels = resized(pixels, reduction, place, self._scratch)
        x1, y1, x2, y2 = place.shown
        width, height = place.extent
        x1, x2 = (width - x2, width - x1) if place.flip[0] else (x1, x2)
        y1, y2 = (height - y2, height - y1) if place.flip[1] else (y1, y2)
        pixels = within(pixels, [x1, y1, x2, y2])
        for colours in draft.colours:
            pixels = recoloured(pixels[None], colours.values[row : row + 1], colours.hsv)[0]
        return pixels

    def paste(self, draft: Draft, row: int, place: Placement, canvas: Array | None = None) -> Array:
        """Draws one picture on a uint8 canvas: by default a new one, of its fill."""
        reduction = place.reduction(draft.picture(row))
        pixels = self._decode(draft, row, reduction, place.crop[3])
        if canvas is None:
            canvas = np.full((place.size[1], place.size[0], pixels.shape[2]), place.fill, np.uint8)
        if not place.is_blank:
            within(canvas, place.visible)[...] = flipped(self._shown(draft, row, place, pixels, reduction), place.flip)
        return canvas

    def write(self, draft: Draft, writer: PixelWriter, images: Array) -> None:
        """Fills every byte of `images`, an (N, H, W, C) view."""
        if _is_stackable(draft):
            self._write_stack(draft, writer, images)
        else:
            for row, place in enumerate(placements(draft.geometry)):
                self._write_one(draft, row, place, writer, images[row])
        for rectangles in draft.erased:
            for row in np.flatnonzero(rectangles[:, 2]).tolist():
                within(images[row], rectangles[row].tolist())[...] = 0

    def _write_one(self, draft: Draft, row: int, place: Placement, writer: PixelWriter, image: Array) -> None:
        reduction = place.reduction(draft.picture(row))
        pixels = self._decode(draft, row, reduction, place.crop[3])
        width, height = place.size
        if not place.is_blank:
            out = within(image, place.visible)
            whole = place.shown == [0, 0, *place.extent]
            grows = place.extent[0] > place.crop_size[0] and place.extent[1] > place.crop_size[1]
            if writer.is_float_planes and whole and grows and place.interpolation != NEAREST and not draft.colours:
                writer.write_enlarged(within(pixels, place.crop), place.flip, out)
            else:
                writer.write(self._shown(draft, row, place, pixels, reduction), place.flip, out)
        _frame(image[:height, :width], place.visible, writer.levels[place.fill])
        _frame(image, [0, 0, width, height], 0)

    def _write_stack(self, draft: Draft, writer: PixelWriter, images: Array) -> None:
        geometry = draft.geometry
        stack = draft.pictures
        if not isinstance(stack, np.ndarray):
            stack = _stacked([self._decode(draft, row, 1, None) for row in range(len(draft))])
        if (geometry.crop_size != stack.shape[2:0:-1]).any() or (geometry.extent != geometry.crop_size).any():
            places = placements(geometry)
            stack = np.array(
                [resized(one, 1, place, self._scratch).copy() for one, place in zip(stack, places, strict=True)]
            )
        for colours in draft.colours:
            stack = recoloured(stack, colours.values, colours.hsv)

        count, (width, height) = len(stack), geometry.size[0].tolist()
        planes = [plane.reshape(stack.shape[:3]) for plane in writer.planes(as_one_image(stack))]
        direct = writer.output.layout == "CHW" and images.shape[1:3] == (height, width)
        for channel, plane in enumerate(planes):
            windows = _windows(plane, geometry, self._scratch).reshape(count, -1)
            if direct:
                writer.write_plane(windows, channel, images[..., channel].reshape(count, -1))
            else:
                values = self._scratch.get("values", windows.shape, images.dtype)
                writer.write_plane(windows, channel, values)
                images[:, :height, :width, channel] = values.reshape(count, height, width)
        images[:, height:] = 0
        images[:, :, width:] = 0


def _stacked(pictures: list[Array]) -> Array:
    return np.stack(np.broadcast_arrays(*pictures))  # a user's function may return grey for some and RGB for others


def _frame(image: Array, rectangle: list[int], value: Array | int) -> None:
    """Fills all but the rectangle."""
    x1, y1, x2, y2 = rectangle
    for strip in (image[:y1], image[y2:], image[y1:y2, :x1], image[y1:y2, x2:]):
        if strip.size:
            strip[...] = value


def _is_stackable(draft: Draft) -> bool:
    """Whether all pictures are small and alike, and nothing but the canvas's edge cuts them."""
    geometry = draft.geometry
    if not len(draft) or geometry.size[0].prod() > _SMALL:
        return False
    sizes = np.hstack([sizes_of(draft.pictures), geometry.extent, geometry.size])
    uncut = np.clip(np.hstack([geometry.offset, geometry.offset + geometry.extent]), 0, twice(geometry.size))
    return bool(
        (sizes == sizes[0]).all()
        and sizes[0].reshape(3, 2).prod(axis=1).max() <= _SMALL
        and (uncut == geometry.visible).all()
    )


def _windows(planes: Array, geometry: Geometry, scratch: Scratch) -> Array:
    """Each canvas of one channel, (N, h, w), gathered from the pictures, (N, H, W), framed with their fill."""
    count, height, width = planes.shape
    size = geometry.size[0]
    # Where each canvas starts in the picture before its flip.
    starts = np.where(geometry.flip, geometry.offset + geometry.extent - size, -geometry.offset)
    starts = np.clip(starts, -size, (width, height))
    (left, top), (right, bottom) = (
        np.maximum(-starts.min(axis=0), 0),
        np.maximum(starts.max(axis=0) + size, (width, height)),
    )
    framed = scratch.get("framed", (count, top + bottom, left + right))
    framed[...] = geometry.fill[:, None, None]
    framed[:, top : top + height, left : left + width] = planes
    views = sliding_window_view(framed, (size[1], size[0]), axis=(1, 2))
    windows: Array = views[np.arange(count), starts[:, 1] + top, starts[:, 0] + left]
    across, down = geometry.flip.T
    if across.any():
        windows[across] = cv2.flip(as_one_image(windows[across]), 1).reshape(-1, *windows.shape[1:])
    windows[down] = windows[down, ::-1]
    return windows
