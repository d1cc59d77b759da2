"""Writes small pictures as a whole stack, since Python's cost for each would outweigh that of its pixels.

The bytes are exactly those of writing them one by one, so they do not depend on which samples share a shard.
"""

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


def write_stack(stack: Array, writer: PixelWriter, images: Array, scratch: Scratch) -> None:
    """`stack` holds the canvases, (N, h, w, C), and `images` is an (N, H, W, C) view."""
    count, height, width = stack.shape[:3]
    images[:, height:] = 0
    images[:, :, width:] = 0
    if stack.dtype != np.uint8:
        writer.write_deep(stack, images[:, :height, :width])
        return
    for channel, planes in enumerate(writer.planes(as_one_image(stack))):
        if writer.output.layout == "CHW" and images.shape[1:3] == (height, width):
            writer.write_plane(planes.reshape(count, -1), channel, images[..., channel].reshape(count, -1))
        else:
            values = scratch.get("values", (count, height * width), images.dtype)
            writer.write_plane(planes.reshape(count, -1), channel, values)
            images[:, :height, :width, channel] = values.reshape(count, height, width)


def gathered(stack: Array, geometry: Geometry, scratch: Scratch) -> Array:
    """The canvases, (N, h, w, C), cut from the pictures, (N, H, W, C), and framed with their fill."""
    count, height, width, channels = stack.shape
    size = geometry.size[0]
    # Where each canvas starts in the picture before its flip.
    starts = np.where(geometry.flip, geometry.offset + geometry.extent - size, -geometry.offset)
    starts = np.clip(starts, -size, (width, height))
    (left, top), (right, bottom) = (
        np.maximum(-starts.min(axis=0), 0),
        np.maximum(starts.max(axis=0) + size, (width, height)),
    )
    framed = scratch.get("framed", (count, top + bottom, left + right, channels), stack.dtype)
    framed.reshape(count, -1)[...] = geometry.fill.astype(np.uint8)[:, None]
    framed[:, top : top + height, left : left + width] = stack
    views = sliding_window_view(framed.reshape(count, top + bottom, -1), (size[1], size[0] * channels), axis=(1, 2))
    windows: Array = views[np.arange(count), starts[:, 1] + top, (starts[:, 0] + left) * channels]
    windows = windows.reshape(count, size[1], size[0], channels)
    across, down = geometry.flip.T
    if across.any() and channels > 4:
        windows[across] = windows[across, :, ::-1]
    elif across.any():
        windows[across] = cv2.flip(as_one_image(windows[across]), 1).reshape(-1, *windows.shape[1:])
    if down.any():
        windows[down] = windows[down, ::-1]
    return windows
