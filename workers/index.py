"""Builds the index: all that a worker knows about the streams before it reads a picture. It is made once a machine."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from prefetch.arrays import Array
from prefetch.config import Config, Stream, digest, stamp
from prefetch.errors import ConfigError
from prefetch.normalization import normalization
from prefetch.orders import Population, RepeatFactor
from prefetch.settings import stated
from prefetch.shard import Stamps, StreamInfo
from prefetch.workers.journal import Journal
from prefetch.workers.labels import numbered, with_subset
from prefetch.workers.sources import PythonSource
from prefetch.workers.survey import picture_sizes, pixel_moments
from prefetch.workers.table import Table
from prefetch.workers.transforms import final_size, split_chain


@dataclass(frozen=True)
class StreamIndex:
    info: StreamInfo
    table: Table
    population: Population
    data_stamps: Stamps  # from before the files were read
    cache_key: str


@contextmanager
def _about(stream: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot read {error.filename}: {error.strerror}" if error.filename else str(error)
        raise ConfigError(f"streams.{stream}.source: {problem}.") from None
    except ConfigError as error:
        raise ConfigError(f"streams.{stream}.source: {error.message}") from error.__cause__


def _stamps(paths: Iterable[Path | None]) -> Stamps:
    return {path: stamp(path) for path in paths if path}


def build_index(config: Config, journal: Journal, names: Iterable[str] = ()) -> dict[str, StreamIndex]:
    """For the named streams, or for all."""

    @cache
    def scanned(name: str) -> tuple[Table, list[str], Stamps, Stamps]:
        stream = config.streams[name]
        with _about(name):
            data_stamps, named = _stamps(stream.source.files()), _stamps(code.file() for code in stream.user_code())
            journal.begin()
            journal.at("index", stream.source.origin())
            for code in stream.user_code():
                code.load()
            table = with_subset(stream.source.scan(journal), stream.source)
            if not len(table.used()):
                raise ConfigError(f"{stream.source.origin()} gives no samples.")
        imported = _stamps(file for code in stream.user_code() for file in code.loaded_files())
        return table, journal.notes, data_stamps, imported | named

    @cache
    def moments(name: str) -> tuple[Array, Array]:
        if isinstance(config.streams[name].source, PythonSource):
            raise ConfigError(f"normalize: dataset cannot measure the reference stream {name}, a python source.")
        return pixel_moments(config.streams[name], scanned(name)[0], journal)

    def indexed(name: str) -> StreamIndex:
        stream, reference = config.streams[name], config.reference or name
        table, notes, data_stamps, code_stamps = scanned(name)
        reference_table = scanned(reference)[0]
        with _about(name):
            table = numbered(table, reference_table, stream.source)
            population = _population(stream, table, journal)
        try:
            length = stream.order.length(population, stream.batch_size)
        except ValueError as error:
            raise ConfigError(f"streams.{name}.order: {error}.") from None
        info = StreamInfo(
            name=name,
            samples=population.count,
            order=stream.order,
            length=length,
            batch_size=stream.batch_size,
            tail=stream.resolved_tail,
            error_budget=stream.error_budget,
            classes=table.classes,
            category_ids=table.category_ids or list(range(len(table.classes))),
            image_shape=_image_shape(stream, table),
            output=stream.output,
            normalization=normalization(stream.output, lambda: moments(reference)),
            settings=stream.portable(),
            data_hash=table.hash(),
            code_stamps=code_stamps,
            notes=notes,
        )
        if not stream.order.follows_world_size:
            info.schedule(1)  # to refuse now what no number of ranks can use
        cache_key = _cache_key(stream, info, data_stamps) if stream.cache else ""
        return StreamIndex(info, table, population, data_stamps, cache_key)

    return {name: indexed(name) for name in names or config.streams}


def _population(stream: Stream, table: Table, journal: Journal) -> Population:
    used = table.used()
    portrait = object_classes = None
    if stream.order.needs_sizes:
        if isinstance(stream.source, PythonSource):
            raise ConfigError("a python source does not tell its sizes. Remove group_by_aspect.")
        width, height = picture_sizes(stream, table, journal)[used].T
        portrait = height > width
    if isinstance(stream.order, RepeatFactor) and table.objects:
        images = np.repeat(np.arange(table.count), np.diff(table.objects.bounds))
        kept = np.isin(images, used)
        object_classes = np.stack([np.searchsorted(used, images[kept]), table.objects.columns["labels"][kept]])
    labels = table.labels if table.labels is None or table.members is None else table.labels[used]
    return Population(len(used), labels, portrait, object_classes)


def _image_shape(stream: Stream, table: Table) -> tuple[int, int, int] | None:
    sizes = table.sizes
    common = sizes[0] if sizes is not None and sizes[0].all() and (sizes == sizes[0]).all() else None
    size = final_size(stream.transforms, common)
    return None if size is None else stream.output.shape(int(size[1]), int(size[0]))


def _cache_key(stream: Stream, info: StreamInfo, data_stamps: Stamps) -> str:
    assert stream.cache
    fixed = split_chain(stream.transforms)[0]
    files = [code.file() for part in (stream.source, *(fixed or ())) for code in part.user_code()]
    code = [file.read_bytes() for file in files if file]
    stamps = list(data_stamps.values())
    return digest(stated([stream.source, fixed]), stamps, info.data_hash, code, stream.cache.version, cv2.__version__)
