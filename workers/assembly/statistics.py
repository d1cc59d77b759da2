"""What only a pass over the pictures can tell: their sizes, their mean and deviation, and what their maps mean."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import cv2
import numpy as np

from prefetch.config.streams import Stream
from prefetch.errors import SampleError
from prefetch.system.arrays import Array
from prefetch.workers.assembly.mix_reading import reader_for
from prefetch.workers.faults import BadSampleError, is_bad_sample, reason
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.small import as_one_image
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import BuiltInSource, source_of
from prefetch.workers.sources.mix import Mix

T = TypeVar("T")

_THREADS = 8
_CHUNK = 64


def _in_chunks(work: Callable[[Array], T], indices: Array, recorder: Recorder, count: int = _THREADS) -> Iterator[T]:
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(count) as threads:  # each has its turn later
        for result in threads.map(work, np.split(indices, range(_CHUNK, len(indices), _CHUNK))):
            recorder.progress()
            yield result


def picture_sizes(stream: Stream, table: Table, recorder: Recorder) -> Array:
    """(count, 2). A picture that cannot be read has size 0, and is reported when its turn comes."""
    sizes = np.zeros((table.count, 2), np.int64) if table.sizes is None else np.array(table.sizes)
    unknown = np.flatnonzero(~sizes.all(axis=1))
    reader = reader_for(source_of(stream), table, Recorder())

    def measure(indices: Array) -> None:
        for index in indices.tolist():
            with suppress(BadSampleError, FileNotFoundError, IsADirectoryError, NotADirectoryError):
                sizes[index] = reader.size(index)

    list(_in_chunks(measure, unknown, recorder))
    return sizes


def with_maps_surveyed(source: BuiltInSource, table: Table, recorder: Recorder) -> Table:
    if isinstance(source, Mix):
        pairs = zip(source.parts.values(), table.parts, strict=True)
        return replace(table, parts=tuple(with_maps_surveyed(*pair, recorder) for pair in pairs))
    if not table.maps and not table.gives_samples:
        return table
    return replace(table, map_surveys=reader_for(source, table, recorder).survey_maps())


def with_maps_like(reference: Table, table: Table) -> Table:
    """Takes two surveyed tables, and lets the second read its maps as the first does."""
    if table.parts and len(table.parts) == len(reference.parts):
        return replace(table, parts=tuple(map(with_maps_like, reference.parts, table.parts)))
    if not table.map_surveys or not (theirs := reference.map_surveys):
        return table
    surveys = {name: own.agreeing_with(theirs[name]) for name, own in table.map_surveys.items() if name in theirs}
    return replace(table, map_surveys=table.map_surveys | surveys)


def pixel_moments(stream: Stream, table: Table, recorder: Recorder) -> tuple[Array, Array]:
    """The mean and the mean square of R, G, B and grey, in units of 0 to 1, before any transform."""
    reader = reader_for(source_of(stream), table, Recorder())
    samples, is_users = reader.pictures, bool(stream.source.user_code())
    is_serial = is_users or bool(table.parts)  # the user's code is seeded through global generators

    def sums(pixels: Array) -> Array:
        planes = (
            [pixels] * 4 if pixels.shape[2] == 1 else [*cv2.split(pixels), cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)]
        )
        return np.array([(plane.size, cv2.sumElems(plane)[0], cv2.norm(plane, cv2.NORM_L2SQR)) for plane in planes])

    def one(index: int) -> Array:
        try:
            indices = np.array([index])
            pictures = reader.read(indices, indices).pictures if is_serial else samples.pictures(indices)
            if is_serial:
                reader.next_shard()
            return sums(pictures[0] if isinstance(pictures, np.ndarray) else pictures[0].pixels())
        except Exception as error:
            if stream.on_error == "substitute" and is_bad_sample(error, is_users):
                return np.zeros((4, 3))
            name = reader.describe(index)
            raise SampleError(f"{name}: {reason(error, name)}.") from error

    def chunk(indices: Array) -> Array:
        if samples.are_stacked:
            return sums(as_one_image(np.asarray(samples.pictures(indices))))
        return np.asarray(sum([one(index) for index in indices.tolist()]))

    threads = 1 if is_serial else _THREADS
    count, total, squares = np.sum(list(_in_chunks(chunk, table.used(), recorder, threads)), axis=0).T
    return total / count / 255, squares / count / 255**2
