"""The objects of one picture, and how they follow its geometry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prefetch.shard.geometry import Homography, ScaleShift, areas, clipped, corners_of, twice
from prefetch.shard.masks import PackedMasks, Patch
from prefetch.shard.oriented_boxes import bounds_of, clipped_polygons, fitted, rectangles_around, side_lengths
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.index.table import ObjectTable
from prefetch.workers.targets.box_outlines import BoxOutlines
from prefetch.workers.targets.keypoints import flipped_keypoints, keypoints_at
from prefetch.workers.targets.mask_shapes import Bitmap, outline_of
from prefetch.workers.targets.outlines import Outlines, read_rows

_THINNEST = 1e-3  # pixels; rounding can leave a sliver of a box that only touches the edge


def _overlap(corners: Array, rectangles: Array) -> Array:
    """Whether each rotated box, (n, 4, 2), reaches into its rectangle: none of its sides has the rectangle outside."""
    sides = np.roll(corners, -1, axis=1) - corners
    normals = sides[..., ::-1] * (1, -1)
    normals *= np.sign(((corners.mean(axis=1, keepdims=True) - corners) * normals).sum(axis=2, keepdims=True))
    depths = normals @ corners_of(rectangles).swapaxes(1, 2) - (normals * corners).sum(axis=2, keepdims=True)
    return np.asarray((depths.max(axis=2) > 0).all(axis=1))


def _require_masks(outlines: Outlines, columns: dict[str, Array], size: Array) -> None:
    for row in np.flatnonzero(outlines.are_empty).tolist():
        box = columns["boxes"][row]
        if row not in outlines.bitmaps and areas(clipped(box, np.array([0, 0, *size]))) > 0:  # other boxes are dropped
            raise BadSampleError(
                f"masks are among its targets, and its object at {box.round().tolist()} has no segmentation"
            )


def _oriented_boxes(stated: Array, boxes: Array, outlines: Outlines | None) -> Array:
    """Rectangles, from four corners each. Where those are NaN, it is the smallest around the outline, or the box."""
    corners = stated.astype(np.float64)
    for row in np.flatnonzero(np.isnan(stated[:, 0, 0])).tolist():
        around = outlines.smallest_rectangle(row) if outlines else None
        corners[row] = corners_of(boxes[row : row + 1]) if around is None else around
    return rectangles_around(corners).astype(np.float32)


def _given_corners(corners: Any) -> Array:
    given = np.asarray(corners, np.float64)
    if given.size and (given.shape[1:] != (4, 2) or not np.isfinite(given).all()):
        raise ValueError(f"its corners must be numbers in the shape (objects, 4, 2), and have the shape {given.shape}")
    return given.reshape(-1, 4, 2)


@dataclass(frozen=True)
class Objects:
    columns: dict[str, Array]  # a row for each object, as in `ObjectTable`
    outlines: Outlines | None = None
    shares: Array | None = None  # of each box's area that crops have left; None where nothing was cropped
    mirrors: Array | None = None  # (classes, K): the keypoint that each one becomes in a mirror
    has_masks: bool = False  # whether the outlines are delivered, and do not only serve to fit rotated boxes
    dropped: int = 0  # how many others were empty, or have left the picture
    frame: ScaleShift | None = None  # from the current picture's coordinates to theirs, where those differ
    rotated: Array | None = None  # (n, 4, 2): the corners of the upright boxes as labelled, once those have rotated

    @property
    def _box_corners(self) -> Array:
        return corners_of(self.columns["boxes"]) if self.rotated is None else self.rotated

    @property
    def visibility(self) -> Array:
        return np.ones(len(self)) if self.shares is None else self.shares

    def __len__(self) -> int:
        return len(self.columns["boxes"])

    @classmethod
    def of(cls, table: ObjectTable, index: int, size: Array, mirrors: Array | None) -> "Objects":
        first, last = table.bounds[index : index + 2].tolist()
        columns = {name: column[first:last] for name, column in table.columns.items()}
        scale = size if table.relative else np.ones(2)
        if table.relative:
            columns |= {"boxes": columns["boxes"] * twice(scale), "area": columns["area"] * scale.prod()}
            if "keypoints" in columns:
                columns["keypoints"] = columns["keypoints"] * np.append(scale, 1)
        rows = table.outlines
        outlines = read_rows(rows, first, last, scale, size, table.has_masks) if rows else None
        if outlines and table.has_masks:
            _require_masks(outlines, columns, size)
        if "corners" in columns:
            columns["corners"] = _oriented_boxes(columns["corners"] * scale, columns["boxes"], outlines)
            outlines = outlines if table.has_masks else None  # rotated boxes are fitted to the corners instead
        return cls(columns, outlines, mirrors=mirrors, has_masks=table.has_masks)

    @classmethod
    def of_sample(cls, sample: Sample, labels: Array | None, size: Array, mirrors: Array | None) -> "Objects | None":
        """`labels` are the sample's, as numbers, and `size` is its picture's (width, height)."""
        if sample.boxes is None and sample.masks is None and sample.corners is None:
            if sample.labels is not None or sample.keypoints is not None:
                raise ValueError("its labels or keypoints need boxes or masks. The picture's own class is `label`")
            return None
        masks: Any = sample.masks
        outlines = None if masks is None else Outlines.of([outline_of(mask, size) for mask in masks])
        corners = None if sample.corners is None else _given_corners(sample.corners)
        if sample.boxes is not None:
            boxes = np.asarray(sample.boxes, np.float32)
        else:
            boxes = outlines.bounds() if outlines else bounds_of(_given_corners(corners)).astype(np.float32)
        if boxes.size and (boxes.shape[1:] != (4,) or not (boxes[:, 2:] >= boxes[:, :2]).all()):
            raise ValueError(f"its boxes must be rows of x1, y1, x2, y2, and they are {boxes.tolist()!s:.80}")
        boxes = boxes.reshape(-1, 4)
        zeros = np.zeros(len(boxes), np.int64)
        columns = {
            "boxes": boxes,
            "labels": zeros if labels is None else labels,
            "iscrowd": zeros,
            "area": areas(boxes),
        }
        if corners is not None:
            columns["corners"] = rectangles_around(corners).astype(np.float32)
        if sample.keypoints is not None:
            keypoints = np.asarray(sample.keypoints, np.float32)
            if keypoints.size and keypoints.shape[2:] != (3,):
                raise ValueError(f"its keypoints have the shape {keypoints.shape}, and need (objects, points, 3)")
            columns["keypoints"] = (
                keypoints
                if keypoints.ndim == 3
                else keypoints.reshape(0, 0 if mirrors is None else mirrors.shape[1], 3)
            )
        lengths = {name: len(column) for name, column in columns.items()} | {
            "masks": len(boxes if masks is None else masks)
        }
        if wrong := [f"{length} {name}" for name, length in lengths.items() if length != len(boxes)]:
            raise ValueError(f"it has {len(boxes)} boxes but {', '.join(wrong)}")
        has_masks = masks is not None and not isinstance(masks, BoxOutlines)
        if outlines and has_masks:
            _require_masks(outlines, columns, size)
        return cls(columns, outlines, mirrors=mirrors, has_masks=has_masks)

    @classmethod
    def joined(cls, given: Sequence["Objects | None"]) -> "Objects | None":
        present = [part for part in given if part is not None]
        parts = [part for part in present if len(part)] or present[:1]
        if not parts:
            return None
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        are_rotated = any(part.rotated is not None for part in parts)
        return replace(
            parts[0],
            columns=columns,
            rotated=np.concatenate([part._box_corners for part in parts]) if are_rotated else None,
            outlines=parts[0].outlines and Outlines.joined([part.outlines for part in parts if part.outlines]),
            shares=np.concatenate([part.visibility for part in parts]),
            dropped=sum(part.dropped for part in present),
        )

    def reframed(self, affine: ScaleShift) -> "Objects":
        """For a picture that `affine` has made of theirs. They themselves move later, and only once."""
        return replace(self, frame=affine.inverse().then(self.frame) if self.frame else affine.inverse())

    def moved(self, affine: ScaleShift, window: Array) -> "Objects":
        """The objects after `affine`, clipped to `window`. One with nothing left is dropped from every column."""
        affine = self.frame.inverse().then(affine) if self.frame else affine
        whole = affine.boxes(self.columns["boxes"])
        outlines = self.outlines and self.outlines.moved(affine, window)
        rotated = None if self.rotated is None else affine.points(self.rotated)
        return self._mapped(affine, whole, clipped(whole, window), outlines, rotated, window)

    def warped(self, warp: Homography, canvas: Array) -> "Objects":
        """The same for objects that were `moved`. A box that rotates is fitted to its outline, if it has one."""
        whole, outlines = warp.boxes(self.columns["boxes"]), self.outlines and self.outlines.warped(warp, canvas)
        if is_oriented := "corners" in self.columns:
            polygons = clipped_polygons(self.columns["corners"].astype(np.float64), self.columns["boxes"])
            whole = bounds_of(warp.points(polygons))
        boxes = clipped(whole, canvas)
        if self.outlines and outlines and not warp.keeps_boxes_upright:
            has_shape = ~self.outlines.are_empty[:, None]
            whole = np.where(has_shape, outlines.bounds(whole=True), whole)
            boxes = np.where(has_shape, outlines.bounds(), boxes)
        are_tight = is_oriented or (self.rotated is None and warp.keeps_boxes_upright)
        return self._mapped(warp, whole, boxes, outlines, None if are_tight else warp.points(self._box_corners), canvas)

    def _mapped(
        self,
        mapping: ScaleShift | Homography,
        whole: Array,
        boxes: Array,
        outlines: Outlines | None,
        rotated: Array | None,
        window: Array,
    ) -> "Objects":
        """`whole` and `boxes` are the new boxes before and after clipping."""
        changed, has_an_area = {"boxes": boxes.astype(np.float32)}, np.True_
        if "corners" in self.columns:
            corners = mapping.points(self.columns["corners"])
            polygons = clipped_polygons(corners, boxes)
            changed["corners"] = fitted(polygons, corners).astype(np.float32)
            changed["boxes"] = clipped(bounds_of(polygons), boxes).astype(np.float32)
            has_an_area = side_lengths(changed["corners"]).min(axis=1) > _THINNEST
        boxes = changed["boxes"]
        shows = (boxes[:, 2:] - boxes[:, :2] > _THINNEST).all(axis=1) & has_an_area
        # The upright box around a rotated one has empty corners, and those may be all that is left of it.
        kept = np.flatnonzero(shows if rotated is None else shows & _overlap(rotated, boxes))
        columns: dict[str, Array] = {name: column[kept] for name, column in (self.columns | changed).items()}
        share = areas(columns["boxes"]) / areas(whole[kept])
        columns["area"] = (columns["area"] * abs(mapping.growth) * share).astype(np.float32)
        if "keypoints" in columns:
            keypoints = columns["keypoints"]
            if mapping.growth < 0:
                keypoints = flipped_keypoints(keypoints, columns["labels"], self.mirrors)
            points = mapping.points(keypoints[..., :2])
            columns["keypoints"] = keypoints_at(points, keypoints[..., 2], window).astype(np.float32)
        shares = share if self.shares is None else share * self.shares[kept]
        dropped = self.dropped + len(self) - len(kept)
        return Objects(
            columns,
            outlines and outlines[kept],
            shares,
            self.mirrors,
            self.has_masks,
            dropped,
            rotated=None if rotated is None else rotated[kept],
        )

    def only(self, rows: Array) -> "Objects":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(
            self,
            columns=columns,
            outlines=self.outlines and self.outlines[rows],
            shares=self.visibility[rows],
            rotated=None if self.rotated is None else self.rotated[rows],
        )

    def with_drawn_masks(self) -> "Objects":
        """Without those whose masks are empty. Only for objects that were `moved`."""
        assert self.outlines
        outlines = self.outlines.drawn()
        return replace(self, outlines=outlines).only(np.flatnonzero(~outlines.are_empty))

    def fitted_to_masks(self) -> "Objects":
        """Each box becomes the bounds of its mask, and so empty if that is. Only for objects that were `moved`."""
        if not (self.outlines and self.has_masks):
            raise ValueError("from_masks needs masks. Add them to the source's targets")
        outlines = self.outlines.drawn()
        return replace(self, columns=self.columns | {"boxes": outlines.bounds()}, outlines=outlines)

    def patches(self) -> list[Patch] | None:
        """Only for objects that were `moved` onto a canvas."""
        return self.outlines.patches() if self.outlines and self.has_masks else None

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
            name: np.asarray(target[name])
            .astype(column.dtype)
            .reshape(-1 if np.size(target[name]) else 0, *column.shape[1:])
            for name, column in self.columns.items()
            if name in target
        }
        if missing := {"boxes", "labels", *["masks"] * self.has_masks, *self.columns.keys() & {"corners"}} - set(
            target
        ):
            raise ValueError(f"the target that it returned lacks {' and '.join(sorted(missing))}")
        count = len(columns["boxes"])
        columns.setdefault("area", areas(columns["boxes"]))
        for name, column in self.columns.items():
            columns.setdefault(name, np.zeros((count, *column.shape[1:]), column.dtype))
        lengths = {name: len(column) for name, column in columns.items()}
        outlines = None
        if self.has_masks:
            masks = [np.asarray(mask) for mask in target["masks"]]
            if any(mask.shape != tuple(size[::-1]) for mask in masks):
                raise ValueError("the masks that it returned do not have its image's size")
            outlines, lengths["masks"] = Outlines.of(list(map(Bitmap.of, masks))), len(masks)
        if wrong := [f"{length} {name}" for name, length in lengths.items() if length != count]:
            raise ValueError(f"it returned {count} boxes but {', '.join(wrong)}. Filter those too, or leave them out")
        has_old_corners = "corners" in columns and np.array_equal(columns["corners"], self.columns["corners"])
        if has_old_corners and (abs(columns["boxes"] - self.columns["boxes"]) > 1).any():
            raise ValueError("it has moved the boxes and left their corners behind. Move those too")
        return Objects(columns, outlines, None, self.mirrors, self.has_masks, self.dropped)
