"""Finds out what a stream's order needs to know about its samples. The user's dataset is read only if it must be."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from prefetch.config.sections import Output
from prefetch.config.streams import Stream
from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError
from prefetch.sampling.orders import Order, Population, Sequential
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.workers.assembly.mix_reading import reader_for
from prefetch.workers.assembly.reading import DatasetReader, no_cache
from prefetch.workers.assembly.statistics import picture_sizes
from prefetch.workers.faults import is_bad_sample, reason
from prefetch.workers.index.table import Table, texts
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of
from prefetch.workers.storage.unpacked import unpack_folder

_TRIES = 8


def marked(stream: Stream, table: Table, recorder: Recorder) -> Table:
    """The table of a `python` source, after a look at whether its dataset gives `Sample`s."""
    if table.gives_samples or not stream.source.user_code():
        return table
    reader = DatasetReader(source_of(stream), table, recorder, no_cache)
    for index in range(min(table.count, _TRIES)):
        with suppress(Exception):  # it is reported when its turn comes
            if not isinstance(reader.afresh(index, index), Sample):
                return table
            break
    return replace(table, gives_samples=True, named_labels=bool(table.classes))


def with_samples_known(stream: Stream, table: Table, recorder: Recorder) -> Table:
    """The table of a `python` source, marked if the stream needs `Sample`s and the dataset gives them."""
    has_work = (
        stream.transforms or stream.views or stream.output != Output() or stream.tail == "pad" or source_of(stream).maps
    )
    order = stream.order
    if table.gives_samples or not (has_work or order.needs_sizes or (_needs_labels(order) and table.labels is None)):
        return table
    if (table := marked(stream, table, recorder)).gives_samples:
        return table
    if has_work:
        raise ConfigError("a python source takes no transforms, output or tail: pad unless it gives prefetch.Samples.")
    if order.needs_sizes:
        raise ConfigError("a python source does not tell its sizes. Remove group_by_aspect, or give prefetch.Samples.")
    return table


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
    own = [part.packs.bounds + start for part, start in zip(parts, starts, strict=False) if part.packs]
    if len(own) < len(parts):
        return None
    bounds = np.concatenate(own)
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
    reader = reader_for(source_of(stream), table, own := Recorder())
    portrait, labels = np.zeros(table.count, bool), np.full(table.count, -1)
    objects: list[Array] = []
    for index in range(table.count):
        recorder.progress()
        try:
            draft = reader.read(np.array([index]), np.array([index]))
        except Exception as error:
            if is_bad_sample(error, from_user_code=True):
                continue  # it is reported when its turn comes
            raise ConfigError(f"{own.sample}: {reason(error, own.sample)}") from error
        reader.next_shard()
        portrait[index] = np.less(*draft.original_sizes[0])
        labels[index] = -1 if draft.labels[0] is None else draft.labels[0]
        if (found := draft.objects[0]) is not None:
            objects.append(np.stack(np.broadcast_arrays(index, found.columns["labels"])))
    return labels if (labels >= 0).any() else None, portrait, np.hstack(objects) if objects else None
