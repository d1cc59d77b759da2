"""Remembers which JPEGs a worker has decoded without fault, since a GPU's decoder does not notice damage."""

import mmap
from functools import cache

from prefetch.ipc.arena import CHECKED_JPEGS_SLOT, Arena
from prefetch.system.arrays import crc32

_BYTES = 1 << 27  # four for each sample, of which only those in use take memory


@cache
def memory_for_forks() -> memoryview:
    """Forks that are made after the first call share it."""
    return memoryview(mmap.mmap(-1, _BYTES))


class CheckedJpegs:
    def __init__(self, arena: Arena | None, stream_name: str) -> None:
        self._marks = (arena.view(CHECKED_JPEGS_SLOT, _BYTES) if arena else memory_for_forks()).cast("I")
        self._first = crc32(stream_name.encode())

    def has(self, index: int, data: bytes) -> bool:
        return self._marks[self._entry(index)] == _mark(index, data)

    def add(self, index: int, data: bytes) -> None:
        self._marks[self._entry(index)] = _mark(index, data)

    def _entry(self, index: int) -> int:
        return (self._first + index) % len(self._marks)


def _mark(index: int, data: bytes) -> int:
    return crc32(data, index) | 1
