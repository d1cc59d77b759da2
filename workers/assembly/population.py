"""Finds out what a stream's order needs to know about its samples. The user's dataset is read only if it must be."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from prefetch.config.sections import Output
from prefetch.config.streams import Stream
from prefetch.errors import ConfigError
from prefetch.sampling.orders import Population
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.workers.assembly.reading import DatasetReader, no_cache, reader_for
from prefetch.workers.assembly.statistics import picture_sizes
from prefetch.workers.faults import is_bad_sample, reason
from prefetch.workers.index.table import Table
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of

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
    if table.gives_samples or not (has_work or order.needs_sizes or (order.needs_labels and table.labels is None)):
        return table
    if (table := marked(stream, table, recorder)).gives_samples:
        return table
    if has_work:
        raise ConfigError("a python source takes no transforms, output or tail: pad unless it gives prefetch.Samples.")
    if order.needs_sizes:
        raise ConfigError("a python source does not tell its sizes. Remove group_by_aspect, or give prefetch.Samples.")
    return table


def population_of(stream: Stream, table: Table, recorder: Recorder) -> Population:
    used, order = table.used(), stream.order
    if table.gives_samples and (order.needs_sizes or (order.needs_labels and table.labels is None)):
        return _of_samples(stream, table, recorder)
    portrait = object_classes = None
    if order.needs_sizes:
        width, height = picture_sizes(stream, table, recorder)[used].T
        portrait = height > width
    if order.needs_labels and table.objects:
        images = np.repeat(np.arange(table.count), np.diff(table.objects.bounds))
        kept = np.isin(images, used)
        object_classes = np.stack([np.searchsorted(used, images[kept]), table.objects.columns["labels"][kept]])
    labels = table.labels if table.labels is None or table.members is None else table.labels[used]
    return Population(len(used), labels, portrait, object_classes)


def _of_samples(stream: Stream, table: Table, recorder: Recorder) -> Population:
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
        reader.pictures.paths.clear()
        portrait[index] = np.less(*draft.original_sizes[0])
        labels[index] = -1 if draft.labels[0] is None else draft.labels[0]
        if (found := draft.objects[0]) is not None:
            objects.append(np.stack(np.broadcast_arrays(index, found.columns["labels"])))
    return Population(
        table.count, labels if (labels >= 0).any() else None, portrait, np.hstack(objects) if objects else None
    )
