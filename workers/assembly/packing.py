"""The last stage: puts each view's pixels together with its labels, targets and names, as a Batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefetch.config.streams import Stream
from prefetch.sampling.draws import Draws, Topic
from prefetch.shard.batch import Batch
from prefetch.shard.contents import Shard
from prefetch.shard.geometry import Homography
from prefetch.system.arrays import Array
from prefetch.workers.assembly.rendering import Pixels
from prefetch.workers.assembly.tasks import Task
from prefetch.workers.assembly.transforming import ViewDraft
from prefetch.workers.faults import UserCodeError
from prefetch.workers.index.table import Table, texts
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import Labelled
from prefetch.workers.transforms.chain import all_within

_UNLABELLED = -1
_NO_FRAME = -1  # for an image in a mix with videos


def pack(
    views: Sequence[ViewDraft], pixels: Sequence[Pixels], task: Task, stream: Stream, table: Table, recorder: Recorder
) -> Shard:
    """The first view is the shard itself, and holds the others."""
    shard = _pack_view(views[0].draft, pixels[0], task, stream, table, recorder)
    shard.views = {name: [] for name in stream.views}
    for view, arrays in zip(views[1:], pixels[1:], strict=True):
        shard.views[view.name].append(_pack_view(view.draft, arrays, task, stream, table, recorder))
    return shard


def _pack_view(draft: Draft, pixels: Pixels, task: Task, stream: Stream, table: Table, recorder: Recorder) -> Shard:
    rows, sizes, mapping = task.rows.part(task.delivered), draft.geometry.size, Homography(draft.mapping())
    objects_by_row, labels = draft.placed_objects(), _labels(draft, table)
    batch = Batch(
        images=pixels[None],
        maps={name: array for name, array in pixels.items() if name is not None},
        sizes=sizes[:, ::-1].copy(),
        original_sizes=draft.original_sizes[:, ::-1].copy(),
        scales=mapping.scale,
        indices=draft.indices,
        names=list(draft.names),
        ids=list(draft.ids),
        valid=rows.valid,
        substituted=draft.indices != rows.samples,
        labels=labels,
        soft_labels=None if labels is None else _soft_labels(draft, stream, len(table.classes)),
        targets=[{} if objects is None else objects.columns for objects in objects_by_row],
        extras=_extras(draft, labels, rows.draws, stream, table),
        epoch=task.epoch,
        step=task.step,
        _mapping=mapping,
        _mirrors=table.mirrored_keypoints,
        _tiles=table.tiles_of(draft.indices),
    )
    shard = Shard(batch, len(draft))
    for row, objects in enumerate(objects_by_row):
        if objects is not None:
            recorder.counts["boxes.dropped"] += objects.dropped
            if masks := objects.masks(sizes[row]):
                shard.masks[row] = masks
                recorder.progress.still_working()  # drawing many takes long
    channels = batch.images.shape[-3 if stream.output.layout == "CHW" else -1]
    recorder.counts["pixels.written"] += math.prod(batch.images.shape) // channels
    recorder.counts["pixels.used"] += int(sizes.prod(axis=1).sum())
    return shard


def _labels(draft: Draft, table: Table) -> Array | None:
    if table.label_rows is not None:
        return np.array(draft.labels, np.float32).reshape(-1, table.label_rows.shape[1])
    missing = draft.labels.count(None)
    has_labels = any(one.labels is not None or one.samples_have_labels for one in (table, *table.parts))
    if missing == len(draft) and (missing or not has_labels):
        return None
    labels = [_UNLABELLED if label is None else label for label in draft.labels] if missing else draft.labels
    return np.array(labels, np.int64)


def _soft_labels(draft: Draft, stream: Stream, classes: int) -> Array | None:
    smoothing = stream.output.label_smoothing
    if not smoothing and not any(transform.mixes_labels for transform in all_within(stream.transforms)):
        return None
    soft = np.full((len(draft), classes), smoothing / max(classes, 1), np.float32)
    for row in range(len(draft)):
        for label, share in draft.mixture(row).items():
            if isinstance(label, tuple):
                soft[row] += np.multiply(label, share * (1 - smoothing))
            elif 0 <= label < classes:
                soft[row, label] += share * (1 - smoothing)
            else:
                raise UserCodeError(
                    f"soft labels need labels below the number of classes, {classes}, and one is {label}. "
                    "Set the source's relabel or, for your own dataset, its `classes`"
                )
    return soft


def _extras(draft: Draft, labels: Array | None, draws: Draws, stream: Stream, table: Table) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    for name, column in table.extras.items():
        rows = column[draft.indices]
        is_text = rows.dtype.kind == "S"
        extras[name] = np.array(texts(rows.ravel()), object).reshape(rows.shape).tolist() if is_text else rows
    if labels is not None:
        extras |= {name: rows[labels] for name, rows in table.lookups.items()}
        extras |= stream.order.tables(labels, Draws(draws.keys[:1]).child(Topic.TABLES))
        if isinstance(stream.source, Labelled) and stream.source.one_hot:
            extras["one_hot"] = (labels[:, None] == np.arange(len(table.classes))).astype(np.float32)
    for name in dict.fromkeys(name for given in draft.extras for name in given):
        extras[name] = [given.get(name) for given in draft.extras]
    if table.clip_length:
        frames = [[_NO_FRAME] if numbers is None else numbers for numbers in draft.frames]
        extras["frames"] = np.array(frames, np.int64).reshape(len(draft), *table.clip_shape)
    return extras
