"""Turns predictions into COCO result records, in the original images' pixels."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from prefetch.shard.batch import Batch
from prefetch.shard.geometry import clipped, ious
from prefetch.shard.masks import Patch
from prefetch.shard.oriented_boxes import bounds_of, fitted
from prefetch.shard.run_lengths import encoded
from prefetch.shard.way_back import WayBack
from prefetch.system.arrays import Array, as_array

_FROM_ONE = "If the model's labels start at 1, as those of for_torchvision() do, pass first_label=1."


def coco_results(
    batch: Batch,
    predictions: Sequence[Mapping[str, Any]],
    category_ids: Sequence[Any],
    *,
    first_label: Literal[0, 1] | None = None,
) -> list[dict[str, Any]]:
    """Records in COCO's results format, ready for `json.dump`. Filler samples are left out.

    `predictions` has a dict for each sample, of lists, arrays or tensors in output pixels: `labels`, `scores`, `boxes`
    (xyxy), and perhaps `masks`, `keypoints` and `corners`. `category_ids` is the Loader's. `first_label` is the model's
    label for the first of them. By default it is 0, and labels that seem to start at 1 are an error.
    """
    if len(predictions) != len(batch):
        raise ValueError(f"There are predictions for {len(predictions)} images, and the batch has {len(batch)}.")
    has_a_background = batch._legend is not None and len(category_ids) == len(batch._legend.classes) + 1
    if first_label is None and not has_a_background:
        _refuse_shifted_labels(batch, predictions)
    records = []
    for i in np.flatnonzero(batch.valid.tolist()).tolist():
        labels, way = _labels(predictions[i], len(category_ids), first_label or 0), batch._way_back(i)
        columns = {
            "category_id": [category_ids[label] for label in labels.tolist()],
            **(_shapes(predictions[i], labels, way) if len(labels) else {}),
            "score": as_array(predictions[i]["scores"]).tolist(),
        }
        if wrong := [f"{len(column)} for {key}" for key, column in columns.items() if len(column) != len(labels)]:
            raise ValueError(
                f"The prediction for {batch.names[i]} has {len(labels)} labels, but {' and '.join(wrong)}."
            )
        image = {"image_id": batch.ids[i], "file_name": batch.names[i]} | ({"tile": way.tile} if way.tile else {})
        records += [image | dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return records


def _labels(prediction: Mapping[str, Any], classes: int, first: int) -> Array:
    """From 0."""
    labels = as_array(prediction["labels"]).reshape(-1)
    for label in labels[(labels < first) | (labels >= classes + first) | (labels % 1 != 0)][:1].tolist():
        hint = _FROM_ONE if label == classes else "Pass the category_ids of the Loader that the model was trained on."
        raise ValueError(f"A prediction has the label {label}, and there are {classes} categories from {first}. {hint}")
    return np.asarray(labels.astype(np.int64) - first)


def _refuse_shifted_labels(batch: Batch, predictions: Sequence[Mapping[str, Any]]) -> None:
    """Where the batch has true objects: if several classes are found well, and each with the label of the next."""
    pairs = []
    for target, prediction in zip(batch.targets, predictions, strict=True):
        if len(target.get("boxes", ())) and (boxes := as_array(prediction.get("boxes", ()))).shape[1:] == (4,):
            overlaps, truths = ious(boxes, as_array(target["boxes"])), as_array(target["labels"]).tolist()
            scores, labels = (as_array(prediction[key]).reshape(-1).tolist() for key in ("scores", "labels"))
            matches = zip(overlaps.max(axis=1), overlaps.argmax(axis=1), scores, labels, strict=False)
            pairs += [(truths[row], label) for iou, row, score, label in matches if iou > 0.8 and score > 0.5]
    shifted = [truth for truth, label in pairs if label == truth + 1]
    if len(shifted) >= max(3, 0.9 * len(pairs)) and len(set(shifted)) > 1:
        raise ValueError(
            f"{len(shifted)} of {len(pairs)} well-placed predictions have a label that is 1 above the true one. "
            f"{_FROM_ONE} If they do start at 0, pass first_label=0."
        )


def _shapes(prediction: Mapping[str, Any], labels: Array, way: WayBack) -> dict[str, list[Any]]:
    """By the keys of a record. Without `boxes`, those are the bounds of the corners or of the masks."""
    columns, boxes, (width, height) = dict[str, list[Any]](), None, way.original_size
    if "masks" in prediction:
        masks = as_array(prediction["masks"])
        patches = list(map(way.patch, masks[:, 0] if masks.ndim == 4 and masks.shape[1] == 1 else masks))
        columns["segmentation"] = [encoded(patch, height, width) for patch in patches]
        boxes = np.array(list(map(_bounds, patches)), float)
    if "keypoints" in prediction:
        keypoints = as_array(prediction["keypoints"]).astype(float)
        keypoints = np.dstack([keypoints, np.ones(keypoints.shape[:2])]) if keypoints.shape[2:] == (2,) else keypoints
        columns["keypoints"] = way.coordinates(keypoints, labels).reshape(len(keypoints), -1).tolist()
    if "corners" in prediction:
        corners = way.coordinates(as_array(prediction["corners"]).astype(float).reshape(-1, 4, 2))
        columns["corners"], boxes = fitted(corners, corners).reshape(-1, 8).tolist(), bounds_of(corners)
    if "boxes" in prediction or boxes is None:
        boxes = way.coordinates(as_array(prediction["boxes"]).astype(float))
    boxes = clipped(boxes.astype(np.float32), np.array(way.tile or [0, 0, width, height]))
    return {"bbox": np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist(), **columns}


def _bounds(patch: Patch) -> list[int]:
    columns, rows = (
        np.flatnonzero(patch.pixels.any(axis=0)) + patch.x,
        np.flatnonzero(patch.pixels.any(axis=1)) + patch.y,
    )
    return [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0] * 4
