"""`make_shard`: a shard as a pure function of (stream, data, epoch, step, rank, world size).

Workers run it, and so does the trainer with `workers: 0`. Everything else in the package is delivery.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import cv2
import numpy as np

from prefetch.config.loading import Stream
from prefetch.errors import PrefetchError, SampleError
from prefetch.ipc.arena import NoRoomError
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.sampling.draws import Draws, Topic
from prefetch.sampling.plan import Plan, Rows
from prefetch.shard.contents import Inspection, Shard
from prefetch.system.inputs import Inputs
from prefetch.system.user_code import with_torch_seeded
from prefetch.workers.assembly.batch_builder import BatchBuilder, Builder, CollatingBuilder
from prefetch.workers.assembly.indexing import StreamIndex
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.faults import is_bad_sample, reason
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources import PythonSource
from prefetch.workers.storage.cache import Cache
from prefetch.workers.storage.pictures import PictureReader
from prefetch.workers.transforms import schedule_edges

_PAUSES = (0.05, 0.25, 1.0)  # seconds before each new try after a passing I/O error


def _require_unchanged(inputs: Inputs) -> None:
    for path in inputs.changes({}):
        raise SampleError(f"{path} has changed while in use. Make a new Loader, or restart the daemon.")


@contextmanager
def _one_thread() -> Iterator[None]:
    """OpenCV's float resize rounds differently for each number of threads."""
    threads = cv2.getNumThreads()
    if threads > 1:
        cv2.setNumThreads(0)
    try:
        yield
    finally:
        if threads > 1:
            cv2.setNumThreads(threads)


class Pipeline:
    def __init__(self, stream: Stream, index: StreamIndex, recorder: Recorder) -> None:
        _require_unchanged(index.info.pinned)
        self._stream, self._index, self._recorder = stream, index, recorder
        settings = stream.cache if index.cache_key else None
        self._cache = Cache(settings, index.cache_key, index.table.count, recorder) if settings else None
        self.samples = PictureReader(stream.source, index.table, recorder)
        self.builder: Builder = (
            CollatingBuilder(stream.source, self.samples, self._cache)
            if isinstance(stream.source, PythonSource)
            else BatchBuilder(stream, index, self.samples, self._cache)
        )
        order, schedule = stream.order, index.info.schedule
        self._plan = cache(lambda ranks: Plan(order, index.population, schedule(ranks), stream.seed, ranks))

    def _rows(self, want: Want, rank: int, world_size: int) -> Rows:
        if want.indices is None:
            rows = self._plan(world_size).shard(want.epoch, want.step, rank)
        else:
            samples = self._stream.source.keys(want.indices)
            count = len(samples)
            draws = Draws.keyed(self._stream.seed, want.epoch, Topic.TRANSFORMS, want.step, np.arange(count))
            rows = Rows(samples, np.ones(count, bool), draws)
        members = self._index.table.members
        return rows if members is None else rows._replace(samples=members[rows.samples])

    def expect(self, want: Want, rank: int, world_size: int) -> None:
        """Starts to read a later shard's files, if storage is slow."""
        if self.samples.files.is_slow and not self._cache:
            with suppress(Exception):  # the task reports it when its turn comes
                self.samples.expect(self._rows(want, rank, world_size).samples)

    def make_shard(self, want: Want, rank: int, world_size: int, memory: Memory) -> Shard:
        recorder = self._recorder
        recorder.begin()
        recorder.at("transform", "")
        rows = self._rows(want, rank, world_size)
        substitutes = Substitutes(self._stream, self._index, want.epoch)

        def attempt() -> Shard:
            memory.clear()
            if want.job == "batch":
                return self.builder.make(want, rows, substitutes, memory)
            if want.job == "check":
                return Shard(self._inspect(rows), len(rows.samples))
            self.builder.fill_cache(rows.samples, substitutes)
            return Shard(None, len(rows.samples))

        _require_unchanged(self._index.read_in_place)
        try:
            with _one_thread():
                shard = self._persevere(attempt, substitutes)
        finally:
            _require_unchanged(self._index.read_in_place)  # a rewritten file may have given zeros, or an odd error
        if self._cache:
            self._cache.publish()
            if self._cache.trouble and want.job == "cache":
                raise SampleError(self._cache.trouble)
        recorder.at("transport", "")
        recorder.counts.update(samples=shard.samples, bad_samples=len(substitutes.bad))
        shard.notes, shard.bad_samples = recorder.notes, dict(substitutes.bad.values())
        return shard

    def _persevere(self, attempt: Callable[[], Shard], substitutes: Substitutes) -> Shard:
        pauses = list(_PAUSES)
        while True:
            try:
                return with_torch_seeded(attempt)
            except (PrefetchError, NoRoomError):
                raise
            except Exception as error:
                self.samples.files.forget()
                name, index = self._recorder.sample or f"A shard of {self._index.info.name}", self._recorder.index
                if index is not None and is_bad_sample(error, isinstance(self.builder, CollatingBuilder)):
                    remedy = self._why_not_substituted(substitutes)
                    if remedy:
                        raise SampleError(f"{name}: {reason(error, name)}. {remedy}") from error
                    substitutes.bad[index] = name, reason(error, name)
                elif isinstance(error, OSError) and pauses:
                    time.sleep(pauses.pop(0))
                else:
                    raise SampleError(f"{name}: {reason(error, name)}") from error

    def _why_not_substituted(self, substitutes: Substitutes) -> str:
        if self._stream.on_error == "fail":
            return "Repair or remove it, or set on_error: substitute on a training stream."
        if len(substitutes.bad) >= self._stream.error_budget:
            return f"That is more bad samples than the error_budget of {self._stream.error_budget}."
        return ""

    def _inspect(self, rows: Rows) -> Inspection:
        """Reads each sample whole, and then takes it through every schedule of the transforms."""
        found = Inspection(Counter(), {}, {}, {})
        for row, index in enumerate(rows.samples.tolist()):
            name = self.samples.describe(index)
            try:
                labels, dropped, content = self.builder.inspect(index)
                found.labels.update(labels)
                found.dropped_boxes.update({name: dropped} if dropped else {})
                found.contents[hashlib.sha1(content).digest()[:8]] = name
                alone = Rows(rows.samples[row : row + 1], rows.valid[:1], Draws(rows.draws.keys[row : row + 1]))
                for epoch in schedule_edges(self._stream.transforms) if self._stream.transforms else ():
                    self.builder.make(Want(epoch, 0), alone, Substitutes(self._stream, self._index, epoch), Memory())
            except Exception as error:
                name = self._recorder.sample or name  # a mosaic fails on its partner
                found.errors[name] = reason(error, name)
        return found
