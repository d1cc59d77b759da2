"""`make_shard`: a shard as a pure function of (stream, data, epoch, step, rank, world size).

Workers run it, and so does the trainer with `workers: 0`. Everything else in the package is delivery.
"""

import hashlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import cv2

from prefetch.config.streams import Stream
from prefetch.errors import ConfigError, PrefetchError, SampleError
from prefetch.ipc.arena import NoRoomError
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.sampling.orders import Sequential
from prefetch.sampling.plan import Plan
from prefetch.shard.contents import Inspection, Shard
from prefetch.system.inputs import LINK, Inputs, digest
from prefetch.system.object_storage import changed
from prefetch.system.posix import register_at_fork
from prefetch.system.user_code import with_torch_seeded
from prefetch.workers.assembly.assignment import Assignment
from prefetch.workers.assembly.batch_builder import BatchBuilder
from prefetch.workers.assembly.collating_builder import CollatingBuilder, GivesSamplesError
from prefetch.workers.assembly.indexing import StreamIndex
from prefetch.workers.assembly.mix_reading import reader_for
from prefetch.workers.assembly.reading import FILES, DatasetReader, no_cache
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.faults import is_bad_sample, reason
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of
from prefetch.workers.storage.cache import CacheFile, file_state
from prefetch.workers.storage.recent import RecentPictures
from prefetch.workers.storage.results import IS_RANDOM
from prefetch.workers.transforms.chain import schedule_edges, split_chain

_FORESEEN = 16  # samples of each shard
_PAUSES = (0.05, 0.25, 1.0)  # seconds before each new try after a passing I/O error


def _require_unchanged(inputs: Inputs) -> None:
    for path in inputs.changes({}):
        raise changed(path)


def open_cache(stream: Stream, index: StreamIndex, key: str, recorder: Recorder, reads_old: bool = True) -> CacheFile:
    """All samples depend on where the source's links lead. Those in arrays also depend on the source's own files."""
    assert stream.cache
    pinned = index.read_in_place.stamps
    links = {path.removeprefix(LINK): target for path, target in pinned.items() if path.startswith(LINK)}
    has_arrays = any(table.root is None and not table.packs for table in index.table.parts or [index.table])
    states = [file_state(str(path)) for path in (*source_of(stream).files(), *pinned)] if has_arrays else []
    times = [state.ctime_ns for state in states if state]
    times += [os.lstat(link).st_mtime_ns for link in links if not link.startswith("/proc/")]  # its times mean nothing
    changed = max(times, default=0) if reads_old else math.inf
    return CacheFile(stream.cache, key, index.table.count, recorder, (states, list(links.values())), changed)


class _OneThread:
    """Keeps OpenCV to one thread while any shard is made, since its float resize rounds differently for each number."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if (threads := cv2.getNumThreads()) > 1:
                self._before = threads
                cv2.setNumThreads(0)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._before > 1:
                cv2.setNumThreads(self._before)
                self._before = 1


_one_thread = _OneThread()
register_at_fork(after_in_child=_one_thread.__init__)  # type: ignore[misc]


class Pipeline:
    def __init__(
        self,
        stream: Stream,
        index: StreamIndex,
        recorder: Recorder,
        recent: RecentPictures | None = None,
        workers: int = 1,
    ) -> None:
        """About that many `workers` share the `recent` pictures."""
        self._recent = recent or RecentPictures(), workers
        _require_unchanged(index.info.pinned)
        self._stream, self._index, self._recorder = stream, index, recorder
        self._caches: dict[str, CacheFile] = {}
        # With `materialize`, the cache holds the results at that point, and nothing from before it.
        self._is_fixed = split_chain(stream.transforms)[0] is not None
        self.reader = reader_for(source_of(stream), index.table, recorder, no_cache if self._is_fixed else self._cache)
        self.builder: BatchBuilder | CollatingBuilder = (
            CollatingBuilder(self.reader)
            if isinstance(self.reader, DatasetReader) and not index.table.gives_samples
            else self._batch_builder()
        )
        order, schedule = stream.order, index.info.schedule
        self._window = getattr(order, "window", None)
        self._packs = [reader.pictures.packs for reader in self.reader.readers if reader.pictures.packs]
        for packs in self._packs:
            packs.downloads = bool(self._window)
        self._plan = cache(lambda ranks: Plan(order, index.population, schedule(ranks), stream.seed, ranks))

    def _cache(self, purpose: str) -> CacheFile | None:
        key = self._index.cache_key
        if not self._stream.cache or (
            self._stream.cache.holds == "encoded" and not purpose.endswith(FILES) and "map " not in purpose
        ):
            return None
        info, may_hold_results = self._index.info, not purpose.rpartition("/")[2]
        if may_hold_results and info.freezes_draws:
            return None
        if key and purpose not in self._caches:
            key = digest(key, purpose) if purpose else key
            reads_old = info.adopts_old_results or not may_hold_results
            self._caches[purpose] = open_cache(self._stream, self._index, key, self._recorder, reads_old)
        return self._caches.get(purpose)

    def _batch_builder(self) -> BatchBuilder:
        return BatchBuilder(
            self._stream, self._index, self.reader, self._cache("") if self._is_fixed else None, *self._recent
        )

    @property
    def is_slow(self) -> bool:
        """Whether storage is slow enough to read ahead."""
        return self.reader.pictures.ahead.is_slow

    def record(self, index: int, key: int) -> object:
        """What the cache would hold of the user's results, with `key` as their seed."""
        if self._is_fixed and isinstance(self.builder, BatchBuilder):
            return self.builder.drafter.fixed_afresh(index, key).record()
        return self.reader.afresh(index, key)

    def assignment(self, want: Want, rank: int, world_size: int) -> Assignment:
        return Assignment.of(want, rank, world_size, self._stream, self._index.table, partial(self._plan, world_size))

    def expect(self, want: Want, rank: int, world_size: int) -> None:
        """Starts to read a later shard's files, if storage is slow."""
        if self.is_slow and isinstance(self.builder, BatchBuilder):
            with suppress(Exception):  # the task reports it when its turn comes
                self.builder.drafter.expect(self.assignment(want, rank, world_size).rows.samples)

    def _foresee(self, assignment: Assignment) -> None:
        """Starts to fetch the packs of the next window or, in the source's own order, the next pack."""
        packs, positions = self._index.population.packs, assignment.rows.positions
        is_local = self._window or isinstance(self._stream.order, Sequential)
        if is_local and packs is not None and assignment.want.indices is None and len(positions):
            self.reader.foresee(assignment.rows.samples)
            reach = packs[-1] * min(self._window or 1, len(packs) - 1) // (len(packs) - 1)
            self.reader.foresee(assignment.later(positions[:_FORESEEN] + reach))

    def make_shard(self, want: Want, rank: int, world_size: int, memory: Memory) -> Shard:
        recorder = self._recorder
        recorder.begin()
        recorder.at("transform", "")
        self.reader.next_shard()
        assignment = self.assignment(want, rank, world_size)
        rows = assignment.rows
        self._foresee(assignment)
        substitutes = Substitutes(self._stream, self._index, want.epoch)

        def attempt() -> Shard:
            memory.clear()
            if want.job == "batch":
                return self.builder.make(assignment, substitutes, memory)
            if want.job == "check":
                return Shard(self._inspect(assignment), len(rows.samples))
            self.builder.fill_cache(rows.samples, substitutes)
            return Shard(None, len(rows.samples))

        _require_unchanged(self._index.read_in_place)
        try:
            with _one_thread:
                shard = self._persevere(attempt, substitutes)
        finally:
            for packs in self._packs:
                packs.end_shard()
            _require_unchanged(self._index.read_in_place)  # a rewritten file may have given zeros, or an odd error
        for file in self._caches.values():
            file.end_shard()
            if file.trouble and want.job == "cache":
                raise SampleError(file.trouble)
        if want.job == "cache" and (
            IS_RANDOM in recorder.notes or (self._index.info.freezes_draws and not self._caches)
        ):
            raise SampleError(IS_RANDOM)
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
            except GivesSamplesError:
                self.builder = self._batch_builder()
            except Exception as error:
                name, index = self._recorder.sample or f"A shard of {self._index.info.name}", self._recorder.index
                if index is not None and is_bad_sample(
                    error, any(isinstance(one, DatasetReader) for one in self.reader.readers)
                ):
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

    def _inspect(self, assignment: Assignment) -> Inspection:
        """Reads each sample whole, and then takes it through every schedule of the transforms."""
        found = Inspection(Counter(), {}, {}, {}, Counter())
        transforms = self._stream.every_transform().values()
        for row, index in enumerate(assignment.rows.samples.tolist()):
            name = self.reader.describe(index)
            try:
                content = self.builder.inspect(index, found)
                found.contents[hashlib.sha1(content).digest()[:8]] = self.reader.describe(index)
                for epoch in schedule_edges(transforms) if transforms else ():
                    self.builder.make(
                        assignment.alone(row, epoch), Substitutes(self._stream, self._index, epoch), Memory()
                    )
            except (GivesSamplesError, ConfigError):
                raise
            except Exception as error:
                name = self._recorder.sample or name  # a mosaic fails on its partner
                found.errors[name] = reason(error, name)
        return found
