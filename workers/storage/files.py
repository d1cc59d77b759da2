"""Reads whole files: one by one from fast storage, and ahead of time, many at once, from slow storage."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from prefetch.system import object_storage
from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp, stamp
from prefetch.system.threads import SLOW, THREADS
from prefetch.workers.faults import BadSampleError

MAX_FILE_BYTES = 1 << 30

# Indices to encoded images, or to a stack of pixels, (N, H, W, C) uint8.
Reader = Callable[[Array], Sequence[bytes] | Array]
Job = tuple[Callable[[Any], Any], Hashable]  # a function that waits for storage, and its argument

T = TypeVar("T")

_ABSENT = (-1, -1)
_MOST_STARTED = 512
_LIFE = 10  # shards, after which a result that nobody has taken is dropped


def read_file(path: str, expected: Stamp = None, any_size: bool = False) -> bytes:
    """`expected` is the stamp that an object in object storage was listed with."""
    limit = math.inf if any_size else MAX_FILE_BYTES
    too_large = f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes"
    if object_storage.is_url(path):
        if expected and expected[0] > limit:
            raise BadSampleError(too_large)
        return object_storage.read(path, expected)
    with open(path, "rb", buffering=0) as file:
        if file.seekable() and (file.seek(0, 2) > limit or file.seek(0)):
            raise BadSampleError(too_large)
        return file.readall()


def current_stamp(path: str) -> Stamp:
    """For a cache. It costs a request for a URL, and raises if that gets no answer, since any record might fit then."""
    return (object_storage.head(path) or _ABSENT) if object_storage.is_url(path) else stamp(path)


class ReadAhead:
    def __init__(self) -> None:
        self._latency = 0.0
        self._threads = ThreadPoolExecutor(THREADS, "read")  # it starts them only when needed
        self._waiting: dict[Job, int] = {}  # with the number of the shard in which each was announced
        self._started: dict[Job, tuple[Future[Any], int]] = {}
        self._taken: dict[Job, Any] = {}  # in this shard, which may name a file again
        self._shards = 0

    @property
    def is_slow(self) -> bool:
        return self._latency > SLOW

    def _timed(self, function: Callable[[Any], T], argument: Hashable) -> T:
        start, cpu = time.perf_counter(), time.thread_time()
        result = function(argument)
        waited = time.perf_counter() - start - (time.thread_time() - cpu)
        # Capped, so that one lost time slice does not pass for slow storage.
        self._latency += (min(waited, 4 * SLOW) - self._latency) / 8
        return result

    def expect(self, jobs: Iterable[Job]) -> None:
        """Says what will be needed soon."""
        for job in jobs if self.is_slow else ():
            if job not in self._started and job not in self._taken:
                self._waiting[job] = self._shards
        self._start()

    def _start(self) -> None:
        while self._waiting and len(self._started) < _MOST_STARTED:
            job = next(iter(self._waiting))
            self._started[job] = self._threads.submit(self._timed, job[0], job[1]), self._waiting.pop(job)

    def get(self, function: Callable[[Any], T], argument: Hashable) -> T:
        job = function, argument
        self._waiting.pop(job, None)
        if started := self._started.pop(job, None):
            self._start()
            self._taken[job] = started[0].result()
        result: T = self._taken[job] if job in self._taken else self._timed(function, argument)
        return result

    def next_shard(self) -> None:
        self._shards += 1
        self._taken.clear()
        self._started = {job: one for job, one in self._started.items() if self._shards - one[1] < _LIFE}
        self._waiting = {job: shard for job, shard in self._waiting.items() if self._shards - shard < _LIFE}
