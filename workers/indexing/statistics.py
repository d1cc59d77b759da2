"""What only a pass over the pictures can tell: their sizes, their mean and deviation, and what their maps mean."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import cv2
import numpy as np

from prefetch.config.normalization import Moments
from prefetch.config.streams import Stream
from prefetch.errors import SampleError
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError, SampleFailure
from prefetch.workers.index.table import Table
from prefetch.workers.pixels import deep_ops
from prefetch.workers.pixels.levels import ImageForm
from prefetch.workers.pixels.small import as_one_image
from prefetch.workers.reading.base import Storage
from prefetch.workers.reading.opening import open_source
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
    reader = open_source(source_of(stream), table, Storage(Recorder()))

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
    return replace(table, map_surveys=open_source(source, table, Storage(recorder)).survey_maps())


def with_maps_like(reference: Table, table: Table) -> Table:
    """Takes two surveyed tables, and lets the second read its maps as the first does."""
    if table.parts and len(table.parts) == len(reference.parts):
        return replace(table, parts=tuple(map(with_maps_like, reference.parts, table.parts)))
    if not table.map_surveys or not (theirs := reference.map_surveys):
        return table
    surveys = {name: survey.agreeing_with(theirs[name]) for name, survey in table.map_surveys.items() if name in theirs}
    return replace(table, map_surveys=table.map_surveys | surveys)


def _sums(pixels: Array, has_bands: bool) -> Array:
    """For each band, or for R, G, B and grey: the count, the sum and the sum of squares, and 1 if they are deep."""
    if pixels.dtype == np.uint8:
        planes = [pixels] if pixels.shape[2] == 1 else list(cv2.split(pixels))
        planes += [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)] if len(planes) == 3 and not has_bands else []
        return np.array([(plane.size, cv2.sumElems(plane)[0], cv2.norm(plane, cv2.NORM_L2SQR), 0) for plane in planes])
    planes = list(pixels.transpose(2, 0, 1))
    planes += [deep_ops.grey(pixels)] if len(planes) == 3 and not has_bands else []
    present = (plane[np.isfinite(plane)].astype(np.float64) for plane in planes)
    return np.array([(values.size, values.sum(), np.square(values).sum(), 1) for values in present])


def pixel_moments(stream: Stream, table: Table, form: ImageForm, recorder: Recorder) -> Moments:
    """Of the images in that form, before any transform. Missing pixels are left out."""
    reader = open_source(source_of(stream), table, Storage(Recorder(), form=form))
    shape = (len(form.bands) if form.bands else 4, 4)
    is_users = bool(stream.source.user_code())
    is_one_array = table.root is None and not table.parts and not table.tiling and table.sizes is not None
    is_serial = is_users or bool(table.parts)  # the user's code is seeded through global generators

    def sums(pixels: Array) -> Array:
        return np.broadcast_to(_sums(pixels, form.chooses_bands), shape)  # grey stands for every colour

    def of_one(index: int) -> Array:
        try:
            with reader.recorder.working_on("decode", reader.sample(index)):
                (image,) = reader.images(np.array([index]))
                return sums(image if isinstance(image, np.ndarray) else image.pixels())
        except SampleFailure as failure:
            if stream.on_error == "substitute" and failure.is_bad_sample(is_users):
                return np.zeros(shape)
            raise SampleError(f"{failure}.") from failure.error
        finally:
            if is_serial:
                reader.storage.end_shard()

    def chunk(indices: Array) -> Array:
        with suppress(SampleFailure):  # one by one, it is told what to do about it
            if is_one_array:
                return sums(as_one_image(np.asarray(reader.images(indices))))
        return np.asarray(sum([of_one(index) for index in indices.tolist()]))

    threads = 1 if is_serial else _THREADS
    count, total, squares, deep = np.sum(list(_in_chunks(chunk, table.used(), recorder, threads)), axis=0).T
    count = np.maximum(count, 1)
    return Moments(total / count / 255, squares / count / 255**2, bool(deep.any()))
