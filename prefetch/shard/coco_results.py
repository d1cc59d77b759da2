"""Turns predictions into COCO result records, in the original images' pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prefetch.shard.batch import Batch
from prefetch.system.arrays import as_list


def coco_results(
    batch: Batch, predictions: Sequence[Mapping[str, Any]], category_ids: Sequence[Any]
) -> list[dict[str, Any]]:
    """Records in COCO's results format, ready for `json.dump`. Filler samples are left out.

    `predictions` has `boxes` (xyxy, in output pixels), `labels` and `scores` for each sample, as lists, arrays or
    tensors. `category_ids` is the Loader's.
    """
    records = []
    for i, (prediction, valid) in enumerate(zip(predictions, batch.valid.tolist(), strict=True)):
        boxes, labels, scores = (as_list(prediction[key]) for key in ("boxes", "labels", "scores"))
        corners = np.clip(batch.to_original(i, boxes), 0, np.tile(batch.original_sizes[i].tolist()[::-1], 2))
        corners[:, 2:] -= corners[:, :2]
        records += [
            {"image_id": batch.ids[i], "category_id": category_ids[label], "bbox": box, "score": score}
            for box, label, score in zip(corners.tolist(), labels, scores, strict=True)
            if valid
        ]
    return records
