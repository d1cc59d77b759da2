"""Oriented boxes, as (n, 4, 2) corners. Each corner keeps its place in that order, whatever is done to the box.

Clipping the corners one by one would turn a box. So it is clipped as a polygon, and a rectangle is then fitted to what
is left, along the box's own axes.
"""

import numpy as np

from prefetch.shard.geometry import corners_of
from prefetch.system.arrays import Array

_NEXT = np.array([1, 2, 3, 0])
_QUARTER_TURN = np.array([-1.0, 1.0])
_TINY = 1e-9


def bounds_of(points: Array) -> Array:
    """(n, 4) around (n, k, 2) points, of which those that are NaN do not count."""
    return np.concatenate([np.fmin.reduce(points, axis=1), np.fmax.reduce(points, axis=1)], axis=1)


def side_lengths(corners: Array) -> Array:
    """(n, 2): from the first corner to the second, and from the second to the third."""
    sides = corners[:, 1:3] - corners[:, :2]
    return np.asarray(np.hypot(sides[..., 0], sides[..., 1]))


def clipped_polygons(corners: Array, rectangles: Array) -> Array:
    """(n, k, 2): the vertices of each box's part within its upright rectangle, in no order, with NaN to fill up."""
    low, high = rectangles[:, None, :2], rectangles[:, None, 2:]
    if ((corners >= low - 1e-3) & (corners <= high + 1e-3)).all():
        return corners
    # The stretch of each side that lies within the rectangle, after Liang and Barsky.
    sides = corners[:, _NEXT] - corners
    steps = np.where(abs(sides) < _TINY, _TINY, sides)
    at_low, at_high = (low - 1e-6 - corners) / steps, (high + 1e-6 - corners) / steps
    enters = np.maximum(np.minimum(at_low, at_high).max(axis=2, keepdims=True), 0)
    leaves = np.minimum(np.maximum(at_low, at_high).min(axis=2, keepdims=True), 1)
    sides_inside = np.where(enters <= leaves, sides, np.nan)
    # The rectangle's own corners count where they lie on the same hand of all four sides.
    frame = corners_of(rectangles)
    offsets = frame[:, :, None] - corners[:, None]
    hands = sides[:, None, :, 0] * offsets[..., 1] - sides[:, None, :, 1] * offsets[..., 0]
    is_inside = (hands.min(axis=2, keepdims=True) > 0) | (hands.max(axis=2, keepdims=True) < 0)
    ends = corners + enters * sides_inside, corners + leaves * sides_inside
    return np.concatenate([*ends, np.where(is_inside, frame, np.nan)], axis=1)


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.hypot(vectors[..., :1], vectors[..., 1:]), _TINY))


def fitted(points: Array, corners: Array, direction: Array | None = None) -> Array:
    """The rectangles around (n, k, 2) points, with their corners in the order of `corners`.

    One pair of sides runs along `direction`, (n, 2). By default that is the longer axis of `corners`.
    """
    own_axes = corners[:, 1:3] - corners[:, :2] + corners[:, 2:] - corners[:, ::3][:, ::-1]
    if direction is None:
        lengths = (own_axes * own_axes).sum(axis=2, keepdims=True)
        direction = np.where(lengths[:, 0] >= lengths[:, 1], own_axes[:, 0], own_axes[:, 1])
    along = _unit(direction)
    axes = np.stack([along, along[:, ::-1] * _QUARTER_TURN], axis=1)
    likeness = abs(_unit(own_axes) @ axes.swapaxes(1, 2))
    are_swapped = likeness[:, 0, 1] + likeness[:, 1, 0] > likeness[:, 0, 0] + likeness[:, 1, 1]
    axes = np.where(are_swapped[:, None, None], axes[:, ::-1], axes)
    axes = np.where((axes * own_axes).sum(axis=2, keepdims=True) < 0, -axes, axes)
    return np.asarray(corners_of(bounds_of(points @ axes.swapaxes(1, 2))) @ axes)


def rectangles_around(quadrilaterals: Array) -> Array:
    """The smallest rectangle around each. It has a side in common with the quadrilateral."""
    along = _unit(quadrilaterals[:, _NEXT] - quadrilaterals)
    lengths, widths = (
        np.ptp(axis @ quadrilaterals.swapaxes(1, 2), axis=2) for axis in (along, along[..., ::-1] * _QUARTER_TURN)
    )
    best = np.where(along.any(axis=2), lengths * widths, np.inf).argmin(axis=1)
    return fitted(quadrilaterals, quadrilaterals, along[np.arange(len(along)), best])
