"""Reads files: one by one from fast storage, and ahead of time, many at once, from slow storage."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from operator import methodcaller
from typing import Any, NamedTuple

from prefetch.system.threads import SLOW, THREADS
from prefetch.workers.storage.files import StoredFile

_Request = tuple[Callable[[StoredFile], Any], StoredFile]

_READ, _STAMP = methodcaller("read"), methodcaller("stamp")
_MOST_STARTED = 512
_LIFE = 10  # shards, after which a result that nobody has taken is dropped


class NeededFile(NamedTuple):
    file: StoredFile
    needs_stamp: bool  # since there is a cache
    needs_data: bool  # since no cache holds the sample


class ReadAhead:
    def __init__(self) -> None:
        self._latency = 0.0
        self._threads = ThreadPoolExecutor(THREADS, "read")  # it starts them only when needed
        self._waiting: dict[_Request, int] = {}  # with the number of the shard in which each was announced
        self._started: dict[_Request, tuple[Future[Any], int]] = {}
        self._taken: dict[_Request, Any] = {}  # in this shard, which may name a file again
        self._shards = 0

    @property
    def is_slow(self) -> bool:
        return self._latency > SLOW

    def start(self, needed: Iterable[NeededFile]) -> None:
        """On fast storage it does nothing, and does not even go through `needed`."""
        for file, needs_stamp, needs_data in needed if self.is_slow else ():
            if needs_stamp and file.stamp_waits:
                self._announce((_STAMP, file))
            if needs_data and file.reading_waits:
                self._announce((_READ, file))
        self._submit_waiting()

    def read(self, file: StoredFile) -> bytes:
        return self._result((_READ, file)) if file.reading_waits else file.read()

    def stamp(self, file: StoredFile) -> object:
        return self._result((_STAMP, file)) if file.stamp_waits else file.stamp()

    def end_shard(self) -> None:
        self._shards += 1
        self._taken.clear()
        self._started = {request: one for request, one in self._started.items() if self._shards - one[1] < _LIFE}
        self._waiting = {request: shard for request, shard in self._waiting.items() if self._shards - shard < _LIFE}

    def _announce(self, request: _Request) -> None:
        if request not in self._started and request not in self._taken:
            self._waiting[request] = self._shards

    def _submit_waiting(self) -> None:
        while self._waiting and len(self._started) < _MOST_STARTED:
            request = next(iter(self._waiting))
            self._started[request] = self._threads.submit(self._timed, request), self._waiting.pop(request)

    def _result(self, request: _Request) -> Any:
        if not (self._waiting or self._started or self._taken):
            return self._timed(request)
        self._waiting.pop(request, None)
        if started := self._started.pop(request, None):
            self._submit_waiting()
            self._taken[request] = started[0].result()
        return self._taken[request] if request in self._taken else self._timed(request)

    def _timed(self, request: _Request) -> Any:
        function, file = request
        start, cpu = time.perf_counter(), time.thread_time()
        result = function(file)
        waited = time.perf_counter() - start - (time.thread_time() - cpu)
        # Capped, so that one lost time slice does not pass for slow storage.
        self._latency += (min(waited, 4 * SLOW) - self._latency) / 8
        return result
