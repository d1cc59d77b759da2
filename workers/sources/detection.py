"""What the detection formats share: their settings, and the way from a list of objects to an `ObjectTable`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from prefetch.errors import ConfigError
from prefetch.shard.geometry import areas, ordered
from prefetch.system.arrays import Array
from prefetch.system.resources import give_back_free_memory
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import ObjectTable, Ragged, Table
from prefetch.workers.sources.base import BuiltInSource

NO_OUTLINE = "objects without a segmentation, which make their image a bad sample"
ROTATED = "rotated boxes, delivered as the upright box around each"
FROM_OUTLINE = (math.nan,) * 8  # in place of an object's corners: they are fitted when its image's size is known

Target = Literal["boxes", "masks", "keypoints", "corners"]


def rotated_corners(box: Sequence[float], degrees: float) -> list[float]:
    """x and y of each corner of a box that is rotated clockwise about its centre, as CVAT states it."""
    x1, y1, x2, y2 = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y, across, down = (x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1) / 2, abs(y2 - y1) / 2
    offsets = (-across, -down), (across, -down), (across, down), (-across, down)
    return [value for dx, dy in offsets for value in (x + dx * cos - dy * sin, y + dx * sin + dy * cos)]


def box_around(polygon: Sequence[float]) -> tuple[float, ...]:
    """`polygon` has x and y of each point in turn."""
    return min(polygon[::2]), min(polygon[1::2]), max(polygon[::2]), max(polygon[1::2])


class Detection(BuiltInSource, frozen=True, kw_only=True):
    targets: tuple[Target, ...] = ("boxes",)
    keep_empty: bool = True  # whether images without an object are used

    def needs_outlines(self, scan_log: ScanLog) -> bool:
        return bool({"masks", "corners"} & set(self.targets)) or (scan_log.boxes_will_rotate and bool(self.targets))


def with_objects(
    table: Table,
    scan_log: ScanLog,
    images: Sequence[int] | Array,
    columns: dict[str, Any],
    box_form: str,
    outlines: Ragged | None = None,
    relative: bool = False,
    targets: Sequence[str] = ("boxes",),
    keep_empty: bool = True,
) -> Table:
    """`images`, `outlines` and the columns have a row for each object. `box_form` tells users how boxes were read."""
    image_of = np.array(images, np.int64)
    order = np.argsort(image_of, kind="stable")
    boxes = ordered(np.array(columns["boxes"], np.float32).reshape(-1, 4))
    box_areas = areas(boxes)
    stated_areas = np.array(columns.get("area", box_areas), np.float32)
    columns = columns | {
        "boxes": boxes,
        "labels": np.array(columns["labels"], np.int64),
        "iscrowd": np.array(columns.get("iscrowd", np.zeros(len(boxes))), np.int64),
        "area": np.where(stated_areas > 0, stated_areas, box_areas),
    }
    corners = columns.pop("corners", None)
    if "corners" in targets:
        columns["corners"] = np.array(corners, np.float32).reshape(-1, 4, 2)
    objects = ObjectTable(
        np.searchsorted(image_of[order], np.arange(table.count + 1)),
        {name: np.asarray(column)[order] for name, column in columns.items()},
        has_masks="masks" in targets,
        relative=relative,
    )
    if targets:
        sizes = np.zeros((len(order), 2)) if table.sizes is None else table.sizes[image_of[order]]
        sizes = np.ones_like(sizes) if relative else sizes
        _require_boxes_that_fit(table, image_of[order], objects, sizes, box_form)
        _count_odd_objects(table, scan_log, image_of[order], objects, sizes)
    if outlines and (len(order) or "masks" in targets):
        give_back_free_memory()  # the outlines are most of a large file, and are about to be held twice
        objects = replace(objects, outlines=outlines.taken(order))
    members = None
    if not keep_empty:
        members = np.unique(image_of[(box_areas > 0) & (columns["iscrowd"] == 0)])
        crowded = set(image_of[columns["iscrowd"] != 0].tolist())
        for image in np.setdiff1d(np.arange(table.count), members).tolist():
            kind = "with only crowds (iscrowd)" if image in crowded else "without an object"
            scan_log.count(f"images {kind}, left out by keep_empty: false", table.path(image))
    return replace(table, objects=objects if targets else None, members=members, named_labels=True)


def are_most(marks: Array) -> bool:
    """Whether so many boxes are marked that the fault is in how all are read. One or two may be slips."""
    return bool(marks.sum() >= 3 and marks.mean() > 0.5)


def _require_boxes_that_fit(table: Table, image_of: Array, objects: ObjectTable, sizes: Array, box_form: str) -> None:
    """`sizes` are those of each object's image, and 0 where unknown."""
    rows = np.flatnonzero(sizes.all(axis=1))
    boxes, sizes = objects.columns["boxes"][rows], sizes[rows]
    slack = 0.02 * sizes + (0 if objects.relative else 1)  # boxes that are drawn to the edge often pass it a little
    overruns = np.asarray(((boxes[:, :2] < -slack) | (boxes[:, 2:] > sizes + slack)).any(axis=1))
    if are_most(overruns):
        raise ConfigError(
            f"{overruns.sum():,} of {len(rows):,} boxes overrun their image, first in "
            f"{table.describe(image_of[rows[overruns][0]])}. They are in another form, or for images of another size: "
            f"{box_form}. If they are meant so, clip them in the annotations."
        )
    if not objects.relative and len(rows) >= 3 and boxes.max() <= 2 and (boxes % 1).any():
        raise ConfigError(f"every box lies within two pixels of the corner, as shares of the size would: {box_form}.")


def _count_odd_objects(table: Table, scan_log: ScanLog, image_of: Array, objects: ObjectTable, sizes: Array) -> None:
    boxes, labels = objects.columns["boxes"], objects.columns["labels"]
    visible = np.minimum(boxes[:, 2:], np.where(sizes > 0, sizes, np.inf)) - np.maximum(boxes[:, :2], 0)
    useless = ~(visible > 0).all(axis=1)
    rows = np.column_stack([image_of, labels, boxes])
    order = np.lexsort(rows.T[::-1])
    repeated = order[1:][(rows[order[1:]] == rows[order[:-1]]).all(axis=1)]
    for what, found in {
        "boxes that are empty or outside their image, dropped": np.flatnonzero(useless),
        "duplicate boxes of the same image and class, kept": repeated,
    }.items():
        if len(found):
            scan_log.warn(what, table.describe(image_of[found[0]]), len(found))
