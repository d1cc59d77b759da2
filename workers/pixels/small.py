"""Writes small pictures as a whole stack, since Python's cost for each would outweigh that of its pixels.

The bytes are exactly those of writing them one by one, so they do not depend on which samples share a shard.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prefetch.shard.geometry import Geometry, twice
from prefetch.system.arrays import Array
from prefetch.workers.pixels.draft import Draft, sizes_of
from prefetch.workers.pixels.scratch import Scratch
from prefetch.workers.pixels.writer import PixelWriter

LARGEST = 64 * 64  # pixels


def as_one_image(stack: Array) -> Array:
    """The pictures one below the other, so that one OpenCV call treats them all."""
    return stack.reshape(-1, *stack.shape[2:])


def stacked(pictures: list[Array]) -> Array:
    is_mixed = len({picture.shape for picture in pictures}) > 1  # some grey and some RGB
    return np.array(np.broadcast_arrays(*pictures) if is_mixed else pictures)


def are_small_and_alike(geometry: Geometry) -> bool:
    sizes = geometry.size
    return bool(len(sizes) and sizes[0].prod() <= LARGEST and (sizes == sizes[0]).all())


def can_gather(draft: Draft) -> bool:
    """Whether the pictures are only shifted and flipped, and nothing but the canvas's edge cuts them."""
    geometry = draft.geometry
    if not are_small_and_alike(geometry) or any(draft.steps) or geometry.frames.size:
        return False
    sizes = np.hstack([sizes_of(draft.pictures), geometry.crop_size, geometry.extent]).reshape(-1, 2)
    uncut = np.clip(np.hstack([geometry.offset, geometry.offset + geometry.extent]), 0, twice(geometry.size))
    return bool((sizes == sizes[0]).all() and sizes[0].prod() <= LARGEST and (uncut == geometry.visible).all())


def write_gathered(stack: Array, geometry: Geometry, writer: PixelWriter, images: Array, scratch: Scratch) -> None:
    write_stack(stack, writer, images, scratch, lambda planes: _windows(planes, geometry, scratch))


def write_stack(
    stack: Array, writer: PixelWriter, images: Array, scratch: Scratch, canvases: Callable[[Array], Array] = np.asarray
) -> None:
    """`canvases` takes one channel of the pictures, (N, H, W), to that channel of their canvases."""
    for channel, plane in enumerate(writer.planes(as_one_image(stack))):
        planes = canvases(plane.reshape(stack.shape[:3]))
        count, height, width = planes.shape
        if writer.output.layout == "CHW" and images.shape[1:3] == (height, width):
            writer.write_plane(planes.reshape(count, -1), channel, images[..., channel].reshape(count, -1))
        else:
            values = scratch.get("values", (count, height * width), images.dtype)
            writer.write_plane(planes.reshape(count, -1), channel, values)
            images[:, :height, :width, channel] = values.reshape(planes.shape)
    images[:, height:] = 0
    images[:, :, width:] = 0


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
