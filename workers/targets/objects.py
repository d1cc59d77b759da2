"""The objects of one picture, and how they follow its geometry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prefetch.shard.geometry import Affine, twice
from prefetch.shard.masks import PackedMasks, Patch
from prefetch.system.arrays import Array
from prefetch.workers.index.table import ObjectTable
from prefetch.workers.targets.mask_shapes import Bitmap, Outline, read_row

_THINNEST = 1e-3  # pixels; rounding can leave a sliver of a box that only touches the edge


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


@dataclass(frozen=True)
class Objects:
    columns: dict[str, Array]  # a row for each object, as in `ObjectTable`
    outlines: list[Outline] | None = None
    shares: Array | None = None  # of each box's area that crops have left; None where nothing was cropped
    frame: Affine | None = None  # the part of their picture's geometry that they have gone through already

    @property
    def visibility(self) -> Array:
        return np.ones(len(self)) if self.shares is None else self.shares

    def __len__(self) -> int:
        return len(self.columns["boxes"])

    @classmethod
    def of(cls, table: ObjectTable, index: int, size: Array) -> "Objects":
        first, last = table.bounds[index : index + 2].tolist()
        columns = {name: column[first:last] for name, column in table.columns.items()}
        scale = size if table.relative else np.ones(2)
        if table.relative:
            columns |= {"boxes": columns["boxes"] * twice(scale), "area": columns["area"] * scale.prod()}
        rows = table.outlines
        return cls(columns, [read_row(rows[i], scale, size) for i in range(first, last)] if rows else None)

    @classmethod
    def joined(cls, parts: Sequence["Objects"]) -> "Objects":
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        outlines = [outline for part in parts for outline in part.outlines or []]
        return cls(
            columns,
            None if parts[0].outlines is None else outlines,
            np.concatenate([part.visibility for part in parts]),
        )

    def moved(self, affine: Affine, window: Array, mirrored_keypoints: Array | None) -> "Objects":
        """The objects after `affine`, clipped to `window`. One with nothing left is dropped from every column."""
        affine = self.frame.inverse().then(affine) if self.frame else affine
        whole = affine.boxes(self.columns["boxes"])
        boxes = np.minimum(np.maximum(whole, twice(window[:2])), twice(window[2:])).astype(np.float32)
        kept = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] > _THINNEST).all(axis=1))
        columns: dict[str, Array] = {name: column[kept] for name, column in (self.columns | {"boxes": boxes}).items()}
        growth = affine.scale[0] * affine.scale[1]
        share = _areas(columns["boxes"]) / _areas(whole[kept])
        columns["area"] = (columns["area"] * abs(growth) * share).astype(np.float32)
        if "keypoints" in columns:
            keypoints = columns["keypoints"]
            if growth < 0 and mirrored_keypoints is not None:
                keypoints = np.take_along_axis(keypoints, mirrored_keypoints[columns["labels"]][..., None], axis=1)
            points = affine.points(keypoints[..., :2])
            seen = (keypoints[..., 2] > 0) & ((points >= window[:2]) & (points <= window[2:])).all(axis=-1)
            columns["keypoints"] = np.where(seen[..., None], np.dstack([points, keypoints[..., 2]]), 0).astype(
                np.float32
            )
        shares = share if self.shares is None else share * self.shares[kept]
        if self.outlines is None:
            return Objects(columns, None, shares)
        return Objects(columns, [Bitmap(self.outlines[i].draw(affine, window)) for i in kept], shares)

    def only(self, rows: Array) -> "Objects":
        outlines = None if self.outlines is None else [self.outlines[row] for row in rows]
        return Objects({name: column[rows] for name, column in self.columns.items()}, outlines, self.visibility[rows])

    def fitted_to_masks(self) -> "Objects":
        """Each box becomes the bounds of its mask, and so empty if that is. Only for objects that were `moved`."""
        patches = self.patches()
        if patches is None:
            raise ValueError("from_masks needs masks. Add them to the source's targets")
        boxes = np.zeros((len(self), 4), np.float32)
        for box, (x, y, pixels) in zip(boxes, patches, strict=True):
            columns, rows = np.flatnonzero(pixels.any(axis=0)), np.flatnonzero(pixels.any(axis=1))
            if len(rows):
                box[:] = x + columns[0], y + rows[0], x + columns[-1] + 1, y + rows[-1] + 1
        return replace(self, columns=self.columns | {"boxes": boxes})

    def patches(self) -> list[Patch] | None:
        """Only for objects that were `moved` onto a canvas."""
        return None if self.outlines is None else [one.patch for one in self.outlines if isinstance(one, Bitmap)]

    def masks(self, size: Array) -> PackedMasks | None:
        patches = self.patches()
        return None if patches is None else PackedMasks.of(patches, int(size[1]), int(size[0]))

    def for_user(self, size: Array) -> dict[str, Array]:
        masks = self.masks(size)
        return {name: column.copy() for name, column in self.columns.items()} | (
            {"masks": masks.unpack()} if masks else {}
        )

    def from_user(self, target: Mapping[str, Any], size: Array) -> "Objects":
        """What a user's function made of `for_user`, for a picture that now has this (width, height)."""
        columns = {
            name: np.asarray(target[name]).astype(column.dtype).reshape(-1, *column.shape[1:])
            for name, column in self.columns.items()
            if name in target
        }
        if missing := {"boxes", "labels"} - set(columns):
            raise ValueError(f"the target that it returned lacks {' and '.join(sorted(missing))}")
        count = len(columns["boxes"])
        columns.setdefault("area", _areas(columns["boxes"]))
        for name, column in self.columns.items():
            columns.setdefault(name, np.zeros((count, *column.shape[1:]), column.dtype))
        lengths = {name: len(column) for name, column in columns.items()}
        outlines: list[Outline] | None = None
        if self.outlines is not None:
            masks = [np.asarray(mask) for mask in target["masks"]]
            if any(mask.shape != tuple(size[::-1]) for mask in masks):
                raise ValueError("the masks that it returned do not have its image's size")
            outlines, lengths["masks"] = [Bitmap.of(mask) for mask in masks], len(masks)
        if wrong := [f"{length} {name}" for name, length in lengths.items() if length != count]:
            raise ValueError(f"it returned {count} boxes but {', '.join(wrong)}. Filter those too, or leave them out")
        return Objects(columns, outlines)
