"""Reads whole files: one by one from fast storage, and ahead of time, many at once, from slow storage."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError

MAX_FILE_BYTES = 1 << 30

# Indices to encoded images, or to a stack of pixels, (N, H, W, C) uint8.
Reader = Callable[[Array], Sequence[bytes] | Array]

_SLOW = 0.001  # seconds; a read from the page cache takes a twentieth of this, and a hand-over to a thread a tenth
_THREADS = 32
_MOST_AHEAD = 512


class FileReader:
    def __init__(self) -> None:
        self._latency = 0.0
        self._threads = ThreadPoolExecutor(_THREADS, "read")  # it starts them only when needed
        self._ahead: dict[str, Future[bytes]] = {}

    @property
    def is_slow(self) -> bool:
        return self._latency > _SLOW

    def _read(self, path: str) -> bytes:
        start = time.perf_counter()
        with open(path, "rb", buffering=0) as file:
            if file.seekable() and (file.seek(0, 2) > MAX_FILE_BYTES or file.seek(0)):
                raise BadSampleError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
            data = file.readall()
        # Capped, so that one lost time slice does not pass for slow storage.
        self._latency += (min(time.perf_counter() - start, 4 * _SLOW) - self._latency) / 8
        return data

    def expect(self, paths: Iterable[str]) -> None:
        """Says what will be read soon."""
        for path in paths if self.is_slow else ():
            if len(self._ahead) >= _MOST_AHEAD:
                return
            if path not in self._ahead:
                self._ahead[path] = self._threads.submit(self._read, path)

    def read(self, path: str) -> bytes:
        started = self._ahead.pop(path, None)
        return started.result() if started else self._read(path)

    def forget(self) -> None:
        """Drops what was expected, after a failure has left it unread."""
        self._ahead.clear()
