"""Joins the results that overlapping tiles have for one object.

Two tiles see different parts of an object that an edge cuts, so their boxes may hardly overlap. But they see the same
within the area that both cover. So boxes are compared there. A tile's own results are never joined with each other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from prefetch.shard.geometry import areas, clipped, ious
from prefetch.shard.oriented_boxes import bounds_of, clipped_polygons, fitted
from prefetch.shard.run_lengths import united
from prefetch.system.arrays import Array

Record = Mapping[str, Any]

_ROUNDING = 0.01  # pixels
_SEAM = 2  # pixels from an edge, within which a box counts as reaching it


def merge_results(records: Iterable[Record], iou: float = 0.5) -> list[dict[str, Any]]:
    """One record for each object, from those of `coco_results`. It has the highest score of those that it joins.

    Records of one image and category are joined if their boxes overlap by `iou` or more where both tiles lie. Among
    records that are not from tiles, it keeps the best of those that overlap so.
    """
    if not 0 < iou <= 1:
        raise ValueError(f"iou is {iou}, and must be above 0 and at most 1.")
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: -record["score"]):
        image = record["image_id"], record.get("file_name")  # the sources of a mix may use the same ids
        groups[str(image), record["category_id"], "tile" in record].append(record)
    merged = []
    for (_, _, are_tiled), group in groups.items():
        boxes = np.array([record["bbox"] for record in group], float).reshape(-1, 2, 2).cumsum(axis=1).reshape(-1, 4)
        if are_tiled:
            merged += [_joined([group[row] for row in rows], boxes[rows]) for rows in _objects(group, boxes, iou)]
        else:
            merged += [dict(group[row]) for row in _best_of_overlapping(boxes, iou)]
    return merged


def _best_of_overlapping(boxes: Array, iou: float) -> Iterator[int]:
    is_open = np.ones(len(boxes), bool)
    for row in range(len(boxes)):
        if is_open[row]:
            is_open &= ious(boxes[row : row + 1], boxes)[0] < iou
            yield row


def _objects(records: list[Record], boxes: Array, iou: float) -> list[list[int]]:
    """The rows of each object, the best first."""
    tiles, tile_of = np.unique([record["tile"] for record in records], axis=0, return_inverse=True)
    tile_of = tile_of.reshape(-1)
    is_oriented = all("corners" in record for record in records)
    corners = np.reshape([record["corners"] for record in records], (-1, 4, 2)) if is_oriented else None
    objects = [{tile: row} for row, tile in enumerate(tile_of.tolist())]  # for each row, its object's row in each tile
    for *_, first, second in sorted(_matches(boxes, corners, tiles, tile_of, iou)):
        if not objects[first].keys() & objects[second].keys():
            both = objects[first] | objects[second]
            for row in both.values():
                objects[row] = both
    return [sorted(rows.values()) for row, rows in enumerate(objects) if row == min(rows.values())]


def _matches(
    boxes: Array, corners: Array | None, tiles: Array, tile_of: Array, iou: float
) -> Iterator[tuple[float, float, int, int]]:
    """Pairs of rows from two tiles. Each comes after its negative IoU and area, so that the best sort first."""
    rows_of = np.split(np.argsort(tile_of, kind="stable"), np.bincount(tile_of).cumsum()[:-1])

    def within(shared: Array, tile: int) -> tuple[Array, Array]:
        """The rows of a tile that reach into the shared area, and their boxes there."""
        rows, is_seam = rows_of[tile], np.tile(shared[:2] == shared[2:], 2)
        margin = is_seam * np.array([-_SEAM, -_SEAM, _SEAM, _SEAM])  # tiles without an overlap share only a line
        parts = clipped(boxes[rows], shared + margin)
        if corners is not None:
            parts = bounds_of(clipped_polygons(corners[rows], parts))
        reaches = areas(parts) > 0
        return rows[reaches], np.where(is_seam, shared + margin, parts[reaches])

    for tile, rectangle in enumerate(tiles):
        shared = np.hstack([np.maximum(tiles[:, :2], rectangle[:2]), np.minimum(tiles[:, 2:], rectangle[2:])])
        sides = shared[:, 2:] - shared[:, :2]
        for other in np.flatnonzero((sides.min(axis=1) >= 0) & sides.any(axis=1) & (np.arange(len(tiles)) > tile)):
            (ours, our_parts), (theirs, their_parts) = within(shared[other], tile), within(shared[other], int(other))
            overlaps = ious(our_parts, their_parts).round(4)
            for row, column in np.argwhere(overlaps >= iou).tolist():
                yield -overlaps[row, column], -float(areas(our_parts[row])), int(ours[row]), int(theirs[column])


def _joined(records: list[Record], boxes: Array) -> dict[str, Any]:
    """The best record whose tile holds the whole object or, if there is none, all the pieces together."""
    whole = np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
    holders = [one for one in records if abs(clipped(whole, np.array(one["tile"])) - whole).max() < _ROUNDING]
    best = (holders or records)[0]
    joined = {key: value for key, value in best.items() if key != "tile"} | {"score": records[0]["score"]}
    if "keypoints" in best:  # one may lie outside its box, and so outside the tile
        seen = np.reshape([one["keypoints"] for one in (best, *records)], (len(records) + 1, -1, 3))
        confidences = seen[..., 2] > 0 if holders else seen[..., 2]
        joined["keypoints"] = seen[confidences.argmax(axis=0), np.arange(seen.shape[1])].ravel().tolist()
    if holders:
        return joined
    joined["bbox"] = [*whole[:2].tolist(), *(whole[2:] - whole[:2]).tolist()]
    if "segmentation" in best:
        joined["segmentation"] = united([one["segmentation"] for one in records])
    if "corners" in best:
        corners = np.reshape([one["corners"] for one in records], (-1, 4, 2))
        joined["corners"] = fitted(corners.reshape(1, -1, 2), corners[[areas(boxes).argmax()]]).ravel().tolist()
    return joined
