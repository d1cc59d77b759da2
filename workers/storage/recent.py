"""The pictures of the epoch's latest positions, which all workers of a machine share so that each is decoded once.

It is a ring of entries in the shared memory, 16 MiB apart. Position p has the entry p modulo the ring's length:

    | key | height, width, channels, dtype | pixels ...

An entry is locked while it is read or written, and nobody waits for a lock. A writer clears the key first and sets it
last. So a worker that dies or stalls, and a ring that is too short, only cause misses, which give the same bytes.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from prefetch.ipc.arena import RECENT_SLOT, Arena
from prefetch.system.arrays import Array
from prefetch.system.posix import fcntl
from prefetch.system.resources import available_memory

_HEADER = struct.Struct("<16s3Qc23x")
_STRIDE = 16 << 20
_LONGEST, _RINGS = 2048, 32
_SPARE_MEMORY = 1 << 30  # below it, a ring stops growing


class RecentPictures:
    """This process's own, where there is no shared memory."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, Array]] = {}

    def get(self, entry: int, key: object) -> Array | None:
        stored, pixels = self._entries.get(entry, (None, None))
        return pixels if stored == key else None

    def put(self, entry: int, key: object, pixels: Array) -> None:
        self._entries[entry] = key, pixels


class SharedPictures(RecentPictures):
    def __init__(self, arena: Arena, stream: int) -> None:
        """`stream` is the stream's place in the config."""
        self._arena, self._stream = arena, stream
        self._written: set[int] = set()

    @contextmanager
    def _locked(self, entry: int, kind: int) -> Iterator[int]:
        """Gives the entry's offset. Raises OSError if it is in use."""
        offset = Arena.offset(RECENT_SLOT) + (self._stream % _RINGS * _LONGEST + entry % _LONGEST) * _STRIDE
        fcntl.lockf(self._arena, kind | fcntl.LOCK_NB, 1, offset)
        try:
            yield offset
        finally:
            fcntl.lockf(self._arena, fcntl.LOCK_UN, 1, offset)

    def _hash(self, key: object) -> bytes:
        return hashlib.blake2b(repr((self._stream, key)).encode(), digest_size=16).digest()

    def get(self, entry: int, key: object) -> Array | None:
        with suppress(OSError), self._locked(entry, fcntl.LOCK_SH) as offset:
            stored, *shape, dtype = _HEADER.unpack(os.pread(self._arena.fileno(), _HEADER.size, offset))
            if stored == self._hash(key):
                pixels = np.empty(shape, dtype.decode())
                if os.preadv(self._arena.fileno(), [pixels.data], offset + _HEADER.size) == pixels.nbytes:
                    return pixels
        return None

    def put(self, entry: int, key: object, pixels: Array) -> None:
        if pixels.nbytes > _STRIDE - _HEADER.size or (
            entry not in self._written and available_memory() < _SPARE_MEMORY
        ):
            return
        self._written.add(entry)
        with suppress(OSError), self._locked(entry, fcntl.LOCK_EX) as offset:
            parts: list[bytes | memoryview] = [bytes(_HEADER.size), np.ascontiguousarray(pixels).data]
            if os.pwritev(self._arena.fileno(), parts, offset) == _HEADER.size + pixels.nbytes:
                header = _HEADER.pack(self._hash(key), *pixels.shape, pixels.dtype.char.encode())
                os.pwrite(self._arena.fileno(), header, offset)


class WorkerMemory(NamedTuple):
    """What the workers of one stream on a machine share."""

    recent: RecentPictures
    workers: int  # about how many they are
    arena: Arena | None = None

    @classmethod
    def private(cls, workers: int) -> "WorkerMemory":
        """For the threads of one process."""
        return cls(RecentPictures(), workers)
