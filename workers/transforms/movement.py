"""Tells from what a user's function has returned whether it left the pixels in their places.

Only then can `to_original` map through it. A resize of the whole image counts as leaving them in place. Each test here
is exact, and where none of them shows it, the answer is no.
"""

import cv2
import numpy as np

from prefetch.shard.geometry import twice
from prefetch.system.arrays import Array

_COMPARED_LINES = 96  # of each direction
_BOX_TOLERANCE = 0.51  # pixels, since code may round its boxes


def is_rearranged(before: Array, after: Array) -> bool:
    """Whether `after` has the very pixels of `before` in other places, as after a flip or a quarter turn."""
    if before.dtype != np.uint8:
        is_changed = before.size == after.size and not np.array_equal(before, after, equal_nan=True)
        return is_changed and np.array_equal(np.sort(before, None), np.sort(after, None), equal_nan=True)
    if before.size != after.size or cv2.sumElems(before) != cv2.sumElems(after) or np.array_equal(before, after):
        return False
    return np.array_equal(np.bincount(before.ravel()), np.bincount(after.ravel()))


def is_recoloured(before: Array, after: Array) -> bool:
    """Whether each channel of `after` follows from one channel of `before`, level by level."""
    if before.shape[:2] != after.shape[:2]:
        return False
    rows, columns = (max(side // _COMPARED_LINES, 1) for side in before.shape[:2])
    old_channels, new_channels = (image[::rows, ::columns].transpose(2, 0, 1) for image in (before, after))
    return all(any(_follows_from(old, new) for old in old_channels) for new in new_channels)


def _follows_from(old: Array, new: Array) -> bool:
    if old.dtype != np.uint8:  # where no level occurs twice, only their order tells
        is_there = np.isfinite(old) & np.isfinite(new)
        steps = np.diff(new[is_there][np.argsort(old[is_there])])
        return bool((steps >= 0).all() or (steps <= 0).all())
    table = np.zeros(256, np.uint8)
    table[old] = new
    return np.array_equal(table[old], new)


def left_in_place(before: Array, after: Array, old_boxes: Array, new_boxes: Array) -> bool:
    """The images are (H, W, C), and the boxes (n, 4)."""
    if is_rearranged(before, after):
        return False
    size = np.array(after.shape[1::-1])
    expected = old_boxes * twice(size / before.shape[1::-1])
    if expected.shape != new_boxes.shape or (abs(expected - new_boxes) > _BOX_TOLERANCE).any():
        distances = abs(expected[None] - new_boxes[:, None]).max(axis=2)  # it may only have dropped some
        if (distances.min(axis=1, initial=np.inf) > _BOX_TOLERANCE).any():
            return False
    # A side on the image's edge may only have been clipped to it, and a box in the middle is its own mirror image.
    is_inside = (new_boxes[:, :2] > 0) & (new_boxes[:, 2:] < size)
    is_off_centre = abs(new_boxes[:, :2] + new_boxes[:, 2:] - size) > 2 * _BOX_TOLERANCE
    return bool(is_inside.all(axis=1).any() and is_off_centre.any(axis=0).all()) or is_recoloured(before, after)
