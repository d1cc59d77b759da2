"""`make_shard`: a shard as a pure function of (stream, data, epoch, step, rank, world size).

It turns a request into a task, runs the `Stages`, and deals with what goes wrong. Workers call it, and so does the
trainer with `workers: 0`. Everything else in the package is delivery.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from prefetch.config.sections import PictureCacheGb
from prefetch.config.streams import Stream
from prefetch.errors import SampleError
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.serialize import Memory
from prefetch.sampling.orders import Sequential
from prefetch.shard.contents import Shard
from prefetch.system.inputs import Inputs
from prefetch.system.object_storage import changed
from prefetch.system.user_code import with_torch_seeded
from prefetch.workers.assembly.commands import check_samples, fill_cache
from prefetch.workers.assembly.one_thread import one_opencv_thread
from prefetch.workers.assembly.stages import Stages
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.assembly.tasks import Planner, Task
from prefetch.workers.faults import SampleFailure, SampleRef, is_explained
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.indexing.stream_caches import StreamCaches
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.reading.base import Storage
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.python import PythonSource
from prefetch.workers.storage.recent import WorkerMemory

_Action = Callable[[Stages, Task, Substitutes, Memory], Shard]

_ACTIONS: dict[str, _Action] = {"batch": Stages.make, "check": check_samples, "cache": fill_cache}
_PAUSES = (0.05, 0.25, 1.0)  # seconds before each new try after a passing I/O error
_SAMPLES_LOOKED_AHEAD = 16  # of each shard, to find the next packs


class MeasuredShard(NamedTuple):
    shard: Shard
    figures: dict[str, float]
    slowest: tuple[float, str]


class Pipeline:
    def __init__(
        self,
        stream: Stream,
        index: StreamIndex,
        recorder: Recorder,
        shared: WorkerMemory | None = None,
        picture_cache_gb: PictureCacheGb = 0,
    ) -> None:
        _require_unchanged(index.info.pinned)
        self.recorder, self._stream, self._index = recorder, stream, index
        self._window = getattr(stream.order, "window", None)
        self._planner, self._caches = Planner(stream, index), StreamCaches(stream, index, recorder)
        self._picture_cache = PictureCache(recorder, picture_cache_gb, index.table.picture_count, index.info.data_hash)
        self._storage = Storage(recorder, self._caches.get, bool(self._window), self._picture_cache, index.form)
        self._stages = Stages(stream, index, self._storage, shared or WorkerMemory.private(workers=1))

    def make_shard(
        self,
        request: ShardRequest,
        rank: int,
        world_size: int,
        memory: Memory,
        is_traced: bool = False,
        is_awaited: bool = False,
    ) -> Shard:
        """`is_awaited` tells whether training waits for this stream. Afterwards the recorder has its figures."""
        self.recorder.begin_shard(is_traced)
        self._open_picture_cache(request, is_awaited)
        task = self._planner.task(request, rank, world_size)
        substitutes = Substitutes(self._stream, self._index, task.epoch)
        self._unpack_ahead(task)
        _require_unchanged(self._index.read_in_place)
        try:
            with one_opencv_thread:
                shard = self._run_with_retries(_ACTIONS[request.job], task, substitutes, memory)
        finally:
            self._storage.end_shard()
            _require_unchanged(self._index.read_in_place)  # a rewritten file may have given zeros, or an odd error
        self._caches.end_shard()
        if request.job == "cache":
            self._caches.require_stored()
        self.recorder.counts.update(samples=shard.samples, bad_samples=len(substitutes.bad))
        self._picture_cache.end_shard()
        shard.notes = self.recorder.warnings
        shard.bad_samples = {failure.sample.location: failure.reason for failure in substitutes.bad.values()}
        return shard

    def make_on_the_heap(self, request: ShardRequest, is_awaited: bool, rank: int, world_size: int) -> MeasuredShard:
        """For the backends that have no daemon."""
        cpu = time.thread_time()
        shard = self.make_shard(request, rank, world_size, Memory(), is_awaited=is_awaited)
        figures = self.recorder.figures() | {"cpu": time.thread_time() - cpu}
        return MeasuredShard(shard, figures, self.recorder.stopwatch.slowest())

    def _open_picture_cache(self, request: ShardRequest, is_awaited: bool) -> None:
        """A check has to decode. A cache of pixels on disk decodes each file only once, so it needs no other."""
        has_pixels_on_disk = self._stream.cache and self._stream.cache.holds == "decoded"
        is_read_again = request.epoch > 0 or self._stream.is_for_training
        self._picture_cache.begin_shard(request.job == "batch", not has_pixels_on_disk, is_awaited and is_read_again)

    def _run_with_retries(self, action: _Action, task: Task, substitutes: Substitutes, memory: Memory) -> Shard:
        """After a bad sample or a passing I/O error, the whole shard is made again."""
        source, pauses = self._stream.source, list(_PAUSES)
        runs_a_dataset = isinstance(source, PythonSource) or bool(source.user_code())
        whole_shard = SampleRef(None, f"A shard of {self._index.info.name}")

        def attempt() -> Shard:
            memory.clear()
            try:
                with self.recorder.working_on("transform"):
                    return action(self._stages, task, substitutes, memory)
            except Exception as error:
                if is_explained(error):
                    raise
                raise SampleFailure(whole_shard, error) from error

        while True:
            try:
                return with_torch_seeded(attempt)
            except SampleFailure as failure:
                if failure.is_bad_sample(runs_a_dataset):
                    substitutes.add(failure)
                elif isinstance(failure.error, OSError) and pauses:
                    time.sleep(pauses.pop(0))
                else:
                    raise SampleError(str(failure)) from failure.error

    @property
    def is_slow(self) -> bool:
        """Whether storage is slow enough to read ahead."""
        return self._storage.ahead.is_slow

    def read_ahead(self, request: ShardRequest, rank: int, world_size: int) -> None:
        """Starts to read a later shard's files."""
        with suppress(Exception):  # the task reports it when its turn comes
            self._stages.reader.read_ahead(self._planner.task(request, rank, world_size).rows.samples)

    def _unpack_ahead(self, task: Task) -> None:
        """Starts to unpack this shard's packs, and those of the next window or, in the source's order, the next one."""
        bounds, positions = self._index.population.packs, task.rows.positions
        goes_pack_by_pack = self._window or isinstance(self._stream.order, Sequential)
        if not goes_pack_by_pack or bounds is None or not task.is_planned or not len(positions):
            return
        pack_count = len(bounds) - 1
        window_length = bounds[-1] * min(self._window or 1, pack_count) // pack_count
        epochs, later = np.divmod(positions[:_SAMPLES_LOOKED_AHEAD] + window_length, task.plan().schedule.length)
        next_samples = task.rows_at(later[epochs == epochs[0]], int(epochs[0])).samples
        for index in [*task.rows.samples.tolist(), *next_samples.tolist()]:
            for needed in self._stages.reader.files(index):
                if needed.needs_data:
                    needed.file.unpack_ahead()


def _require_unchanged(inputs: Inputs) -> None:
    for path in inputs.changes({}):
        raise changed(path)
