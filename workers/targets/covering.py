"""What becomes of objects when something is pasted over them."""

from dataclasses import replace

import numpy as np

from prefetch.shard.geometry import clipped
from prefetch.shard.masks import Patch
from prefetch.workers.targets.mask_shapes import Bitmap
from prefetch.workers.targets.objects import Objects
from prefetch.workers.targets.outlines import Outlines

_HIDDEN, _SEEN = 1, 2  # a keypoint's visibility, as in COCO


def union(patches: list[Patch]) -> Patch | None:
    if not (patches := [patch for patch in patches if patch.pixels.size]):
        return None
    rectangles = np.array([patch.rectangle for patch in patches])
    (left, top), (right, bottom) = rectangles[:, :2].min(axis=0).tolist(), rectangles[:, 2:].max(axis=0).tolist()
    whole = Patch(left, top, np.zeros((bottom - top, right - left), np.uint8))
    for patch in patches:
        whole.within(patch.rectangle)[...] |= patch.pixels
    return whole


def covered(objects: Objects, cover: Patch) -> Objects:
    """For objects that were `moved`. A mask loses what is hidden, and its box shrinks. One that is all hidden goes."""
    boxes, left = objects.columns["boxes"].copy(), np.ones(len(objects))
    overlaps = clipped(np.rint(boxes).astype(np.int64), np.array(cover.rectangle))
    outlines = objects.outlines.drawn() if objects.outlines and objects.has_masks else None
    shapes = list(outlines.bitmaps.values()) if outlines else []
    for row in np.flatnonzero((overlaps[:, 2:] > overlaps[:, :2]).all(axis=1)).tolist():
        if isinstance(shape := shapes and shapes[row], Bitmap) and not shape.is_empty:
            patch_copy = shape.patch._replace(pixels=shape.patch.pixels.copy())
            both, before = (
                clipped(np.array(patch_copy.rectangle), np.array(cover.rectangle)).tolist(),
                np.count_nonzero(patch_copy.pixels),
            )
            patch_copy.within(both)[...] &= cover.within(both) ^ 1
            if (after := np.count_nonzero(patch_copy.pixels)) < before:
                shapes[row] = rest = Bitmap.of(patch_copy.pixels.view(bool), patch_copy.x, patch_copy.y)
                boxes[row], left[row] = rest.patch.rectangle, after / before
        else:
            area = np.prod(np.rint(boxes[row, 2:]) - np.rint(boxes[row, :2]))
            left[row] = 1 - np.count_nonzero(cover.within(overlaps[row].tolist())) / area
    columns = objects.columns | {"boxes": boxes, "area": (objects.columns["area"] * left).astype(np.float32)}
    if "keypoints" in columns:
        keypoints = columns["keypoints"] = columns["keypoints"].copy()
        x, y = (np.floor(keypoints[..., axis]).astype(np.int64) - cover[axis] + 1 for axis in (0, 1))
        framed = np.pad(cover.pixels, 1)
        is_hidden = framed[y.clip(0, len(framed) - 1), x.clip(0, framed.shape[1] - 1)] > 0
        keypoints[is_hidden & (keypoints[..., 2] == _SEEN), 2] = _HIDDEN
    outlines = Outlines.of(shapes) if outlines else objects.outlines
    return replace(objects, columns=columns, outlines=outlines, shares=objects.visibility * left).only(
        np.flatnonzero(left > 0)
    )
