"""What the detection formats share: their settings, and the way from a list of objects to an `ObjectTable`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from prefetch.arrays import Array
from prefetch.geometry import ordered
from prefetch.workers.sources.base import Source
from prefetch.workers.table import ObjectTable, Ragged


class Detection(Source, frozen=True, kw_only=True):
    targets: tuple[Literal["boxes", "masks", "keypoints"], ...] = ("boxes",)
    keep_empty: bool = True  # whether images without an object are used

    def table_columns(
        self,
        image_count: int,
        images: Sequence[int],
        columns: dict[str, Any],
        outlines: Sequence[Array] = (),
        **details: Any,
    ) -> dict[str, Any]:
        """The `objects` and `members` of a Table. `images`, `outlines` and the columns have a row for each object."""
        image_of = np.array(images, np.int64)
        order = np.argsort(image_of, kind="stable")
        boxes = ordered(np.array(columns["boxes"], np.float32).reshape(-1, 4))
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        stated_areas = np.array(columns.get("area", box_areas), np.float32)
        columns = columns | {
            "boxes": boxes,
            "labels": np.array(columns["labels"], np.int64),
            "iscrowd": np.array(columns.get("iscrowd", np.zeros(len(boxes))), np.int64),
            "area": np.where(stated_areas > 0, stated_areas, box_areas),
        }
        objects = ObjectTable(
            np.searchsorted(image_of[order], np.arange(image_count + 1)),
            {name: np.asarray(column)[order] for name, column in columns.items()},
            Ragged.of([outlines[i] for i in order], np.float32) if "masks" in self.targets else None,
            **details,
        )
        real = (box_areas > 0) & (columns["iscrowd"] == 0)
        return {
            "objects": objects if self.targets else None,
            "members": None if self.keep_empty else np.unique(image_of[real]),
            "named_labels": True,
        }
