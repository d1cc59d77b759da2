"""Finds out what a stream's order needs to know about its samples. The user's dataset is read only if it must be."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.config.sections import Output
from prefetch.config.streams import Stream
from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError
from prefetch.sampling.orders import Order, Population, Sequential
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.workers.faults import SampleFailure
from prefetch.workers.index.table import Table, texts
from prefetch.workers.indexing.statistics import picture_sizes
from prefetch.workers.pixels.levels import ImageForm
from prefetch.workers.pixels.planes import inferred_settings
from prefetch.workers.reading.base import Storage
from prefetch.workers.reading.dataset_reader import DatasetReader
from prefetch.workers.reading.opening import open_source
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of
from prefetch.workers.storage.unpacked import unpack_folder

_UNREADABLE = object()
_MOST_TRIED = 64  # samples, if the first ones cannot be read


def with_kind_of_items(stream: Stream, table: Table, recorder: Recorder) -> Table:
    """The table of a `python` source, after a look at whether its dataset gives `Sample`s."""
    source, order = source_of(stream), stream.order
    reader = open_source(source, table, Storage(recorder))
    if table.gives_samples and isinstance(reader, DatasetReader):
        return _with_form_of(_first_item(reader), table)
    if not isinstance(reader, DatasetReader):  # a mix, whose datasets may load something at their first sample too
        for start in np.cumsum([0, *(part.count for part in table.parts[:-1])]).tolist():
            with suppress(SampleFailure):
                reader.result(start, start)
        return table
    has_work = stream.transforms or stream.views or stream.output != Output() or stream.tail == "pad" or source.maps
    needs_samples = bool(has_work or order.needs_sizes or (_needs_labels(order) and table.labels is None))
    if not needs_samples and reader.dataset.collate:
        return table
    first = _first_item(reader)
    if isinstance(first, Sample) or (first is _UNREADABLE and needs_samples):
        table = _with_form_of(first, table)
        # A checkpoint's hash of the data has the classes in it only if they are used as names.
        return replace(table, gives_samples=True, named_labels=needs_samples and bool(table.classes))
    if has_work:
        raise ConfigError("a python source takes no transforms, output or tail: pad unless it gives prefetch.Samples.")
    if order.needs_sizes:
        raise ConfigError("a python source does not tell its sizes. Remove group_by_aspect, or give prefetch.Samples.")
    return table


def _first_item(reader: DatasetReader) -> Any:
    for index in range(min(reader.table.count, _MOST_TRIED)):
        with suppress(SampleFailure):  # it is reported when its turn comes
            return reader.result(index, index)
    return _UNREADABLE


def _with_form_of(sample: Any, table: Table) -> Table:
    if not isinstance(sample, Sample):
        return table
    kinds: dict[str, str] = {
        name: inferred_settings(np.atleast_3d(given)).kind if isinstance(given, np.ndarray) else "labels"
        for name, given in sample.maps.items()
    }
    return replace(table, samples_have_labels=sample.label is not None, sample_map_kinds=kinds)


def population_of(stream: Stream, table: Table, recorder: Recorder) -> Population:
    order = stream.order
    used = slice(None) if table.members is None else table.members
    labels, portrait, objects = table.labels, None, None
    if table.gives_samples and (order.needs_sizes or (_needs_labels(order) and labels is None)):
        labels, portrait, objects = _of_samples(stream, table, recorder)
    elif order.needs_sizes:
        portrait = np.less(*picture_sizes(stream, table, recorder).T)
    if order.needs_labels and table.objects and objects is None:
        images = np.repeat(np.arange(table.count), np.diff(table.objects.bounds))
        objects = np.stack([images, table.objects.columns["labels"]])
    if objects is not None and table.members is not None:
        objects = objects[:, np.isin(objects[0], table.members)]
        objects[0] = np.searchsorted(table.members, objects[0])
    labels, portrait = (None if column is None else column[used] for column in (labels, portrait))
    groups = _groups(order.column, table, labels) if order.column else (None, ())
    _require_room_to_unpack(order, table)
    return Population(table.used_count, labels, portrait, objects, _pack_bounds(table), *groups)


def _needs_labels(order: Order) -> bool:
    return order.needs_labels or order.column == "class"


def _groups(column: str, table: Table, labels: Array | None) -> tuple[Array, tuple[str, ...]]:
    if column == "class":
        if labels is None:
            raise ConfigError("order.by: class needs one label an image. For objects, use the order repeat_factor.")
        values, groups = np.unique(labels, return_inverse=True)
        return groups, tuple(str(table.classes[v] if 0 <= v < len(table.classes) else v) for v in values.tolist())
    if column not in table.extras:
        raise ConfigError(
            f"order.by is {column!r}, which is not among the source's extras. "
            + suggestion(column, ["class", *table.extras])
        )
    values, groups = np.unique(table.extras[column][table.used()], return_inverse=True)
    if groups.ndim > 1 or values.dtype.kind == "f":
        raise ConfigError(f"order.by is {column!r}, which needs one name or whole number a sample, to group them by.")
    return groups, tuple(texts(values) if values.dtype.kind == "S" else map(str, values.tolist()))


def _pack_bounds(table: Table) -> Array | None:
    """Among the samples that are used."""
    parts = table.parts or (table,)
    starts = np.cumsum([0, *(part.count for part in parts)])
    part_bounds = [part.packs.bounds + start for part, start in zip(parts, starts, strict=False) if part.packs]
    if len(part_bounds) < len(parts):
        return None
    bounds = np.concatenate(part_bounds)
    return np.unique(bounds if table.members is None else np.searchsorted(table.members, bounds))


def _require_room_to_unpack(order: Order, table: Table) -> None:
    """Without it, each sample would unpack a whole file."""
    window = getattr(order, "window", None)
    packs = [pack for part in table.parts or (table,) if part.packs for pack in part.packs.files]
    sizes = sorted(pack.size for pack in packs if pack.kind != "plain" or (window and is_url(pack.path)))
    if not sizes or isinstance(order, Sequential):
        return
    # The window in use, the one that slow ranks still read, and the next.
    needed, folder = sum(sizes[-3 * window :] if window else sizes), unpack_folder()
    if needed > folder.limit:
        raise ConfigError(
            f"its order needs {needed / 1e9:.3g} GB of unpacked files at once, and {folder.variable} allows "
            f"{folder.limit / 1e9:g}. Raise that, or shuffle with a {'smaller ' * bool(window)}window."
        )


def _of_samples(stream: Stream, table: Table, recorder: Recorder) -> tuple[Array | None, Array, Array | None]:
    """The labels, which pictures are upright, and the sample and the class of each object."""
    reader = open_source(source_of(stream), table, Storage(Recorder(), form=ImageForm(keeps_stored=True)))
    portrait, labels = np.zeros(table.count, bool), np.full(table.count, -1)
    objects: list[Array] = []
    for index in range(table.count):
        recorder.progress()
        try:
            draft = reader.read(np.array([index]), np.array([index]))
        except SampleFailure as failure:
            if failure.is_bad_sample(from_user_code=True):
                continue  # it is reported when its turn comes
            raise ConfigError(str(failure)) from failure.error
        reader.storage.end_shard()
        portrait[index] = np.less(*draft.original_sizes[0])
        labels[index] = -1 if draft.labels[0] is None else draft.labels[0]
        if (found := draft.objects[0]) is not None:
            objects.append(np.stack(np.broadcast_arrays(index, found.columns["labels"])))
    return labels if (labels >= 0).any() else None, portrait, np.hstack(objects) if objects else None
