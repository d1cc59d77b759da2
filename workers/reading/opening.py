"""Puts together the reader of a source, or of a whole stream."""

from dataclasses import replace

from prefetch.config.streams import Stream
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.reading.base import Reader, Storage, no_cache
from prefetch.workers.reading.clip_reader import ClipReader
from prefetch.workers.reading.dataset_reader import DatasetReader
from prefetch.workers.reading.materialized import MaterializedReader
from prefetch.workers.reading.mix_reader import MixReader
from prefetch.workers.reading.table_reader import TableReader
from prefetch.workers.reading.tile_reader import TileReader
from prefetch.workers.sources.base import BuiltInSource, source_of
from prefetch.workers.sources.mix import Mix
from prefetch.workers.sources.python import PythonSource
from prefetch.workers.transforms.chain import all_within, before_materialize


def open_source(source: BuiltInSource, table: Table, storage: Storage) -> Reader:
    if isinstance(source, Mix):
        storage = replace(storage, form=source.image_form(storage.form))
        parts = zip(source.parts.items(), table.parts, strict=True)
        return MixReader(
            [open_source(one, part, storage.for_part(name)) for (name, one), part in parts], table, storage
        )
    if isinstance(source, PythonSource):
        return DatasetReader(source, table, storage)
    if table.clips:
        return ClipReader(source, table, storage)
    return (TileReader if table.tiling else TableReader)(source, table, storage)


def open_stream(stream: Stream, table: Table, writer: PixelWriter, storage: Storage) -> Reader:
    """It gives samples as they are after any `materialize`."""
    chain = before_materialize(stream.transforms)
    mixes = any(transform.mixes for transform in all_within(stream.transforms))
    renders_again = bool(stream.views) or mixes or getattr(stream.order, "repeats", 1) > 1
    storage = replace(storage, is_for_training=stream.is_for_training, renders_again=renders_again)
    if chain is None:
        return open_source(source_of(stream), table, storage)
    # The cache holds the results at that point, and nothing from before it.
    source_reader = open_source(source_of(stream), table, replace(storage, cache=no_cache))
    return MaterializedReader(source_reader, chain, writer, storage)
