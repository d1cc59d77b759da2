"""Remembers which JPEGs a worker has decoded without fault, since a GPU's decoder does not notice damage."""

import mmap
from functools import cache

import xxhash

from prefetch.ipc.arena import CHECKED_JPEGS_SLOT, Arena

_BYTES = 1 << 26  # four for each file. Of two that share an entry, each is checked again after the other.


@cache
def memory_for_forks() -> memoryview:
    """Forks that are made after the first call share it."""
    return memoryview(mmap.mmap(-1, _BYTES))


class CheckedJpegs:
    def __init__(self, arena: Arena | None) -> None:
        self._marks = (arena.view(CHECKED_JPEGS_SLOT, _BYTES) if arena else memory_for_forks()).cast("I")

    def has(self, data: bytes) -> bool:
        entry, mark = self._place(data)
        return self._marks[entry] == mark

    def add(self, data: bytes) -> None:
        entry, mark = self._place(data)
        self._marks[entry] = mark

    def _place(self, data: bytes) -> tuple[int, int]:
        """Two parts of a hash of the file."""
        entry, mark = divmod(xxhash.xxh3_128_intdigest(data), 1 << 32)
        return entry % len(self._marks), mark | 1
