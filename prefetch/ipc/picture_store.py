"""The memory of the picture cache, which all processes of one user on a machine share.

It is an index and some logs. Each is a memfd, so it goes with its last holder even after `kill -9`.

    index  | each log's floor and time of last use | bucket | bucket | ...     a bucket holds 8 pointers into the logs
    log    | given back ... | record | record | record |                       a record is a header, a note and pixels
                            ^ floor

Nobody takes a lock, so nobody waits for a process that is stopped or dead. Three rules keep the bytes right:

- A record is appended in one call, and only then gets a pointer. One that is half written is never found.
- A pointer is only a hint. The record's header holds the whole key, and no place in a log is ever used twice.
- A log's floor is the offset below which its memory has been given back. It is raised before that happens, and a
  reader looks at it after it has read.

There are several logs because the kernel lets only one process at a time write to a file.
"""

import mmap
import os
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from prefetch.ipc.arena import new_memfd, punch_hole
from prefetch.system.arrays import Array

LOGS = 32

_LOGS_OF_A_GROUP = 4
_HEADER = struct.Struct("<16s4s4I")  # the key, the dtype, the height, the width, the channels and the note's length
_BUCKET = struct.Struct("<8Q")  # a pointer holds some bits of the key, the log, and the offset plus 1
_OFFSET_BITS, _LOG_BITS, _TAG_BITS = 47, 5, 12
_FIRST_BUCKET = 4096
SLACK = 1 << 16  # below a limit, for the index's new pages and the ends of records that were taken back
_WORTH_MAPPING = 1 << 19  # bytes. Far narrower than its picture, a tile is cheaper to copy out of a mapping.
_MEMORY_A_BUCKET = 128 << 10  # of the machine's. A quarter of it can then be filled with pictures of 8 kB.


class StoredPicture(NamedTuple):
    pixels: Array  # (H, W, C), the reader's own copy
    note: bytes


class _Record(NamedTuple):
    log: int
    offset: int
    dtype: str
    shape: tuple[int, int, int]
    note_size: int


class PictureStore:
    """One process's view of it. Its threads may share the view, but a fork needs one of its own to write."""

    def __init__(self, fds: Sequence[int]) -> None:
        """It takes over the descriptors of the index and the logs."""
        # Each is opened anew, since the place at which an append ended must be this process's alone.
        self._index = open(f"/proc/self/fd/{fds[0]}", "r+b", buffering=0)  # noqa: SIM115 (closed with this object)
        self._logs = [open(f"/proc/self/fd/{fd}", "a+b", buffering=0) for fd in fds[1:]]  # noqa: SIM115
        for fd in fds:
            os.close(fd)
        control = memoryview(mmap.mmap(self._index.fileno(), _FIRST_BUCKET))
        self._floors, self._used_at = control[: 8 * LOGS].cast("q"), control[8 * LOGS : 16 * LOGS].cast("q")
        self._buckets = (os.fstat(self._index.fileno()).st_size - _FIRST_BUCKET) // _BUCKET.size
        self._appending = threading.Lock()

    @classmethod
    def create(cls, machine_memory: int) -> "PictureStore":
        fds = [new_memfd("prefetchd-pictures") for _ in range(1 + LOGS)]
        os.ftruncate(fds[0], _FIRST_BUCKET + machine_memory // _MEMORY_A_BUCKET * _BUCKET.size)
        return cls(fds)

    def __del__(self) -> None:
        for file in (*vars(self).get("_logs", ()), *filter(None, [vars(self).get("_index")])):
            file.close()

    def descriptors(self) -> list[int]:
        return [file.fileno() for file in (self._index, *self._logs)]

    def size(self) -> int:
        """The bytes of memory that it takes."""
        return 512 * sum(os.fstat(fd).st_blocks for fd in self.descriptors())

    # For workers

    def has(self, key: bytes) -> bool:
        return self._find(key, self._bucket(key)[1]) is not None

    def get(self, key: bytes, rows: slice = slice(None), columns: slice = slice(None)) -> StoredPicture | None:
        """The picture's other rows, and perhaps its other columns, are left unset."""
        record = self._find(key, self._bucket(key)[1])
        if record is None:
            return None
        fd, start = self._logs[record.log].fileno(), record.offset + _HEADER.size
        note = os.pread(fd, record.note_size, start) if record.note_size else b""
        pixels = np.empty(record.shape, record.dtype)
        wanted, skipped = pixels[rows], rows.indices(len(pixels))[0] * pixels.strides[0]
        first = start + record.note_size + skipped
        if wanted.nbytes - 2 * wanted[:, columns].nbytes > _WORTH_MAPPING:
            margin = first % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(fd, margin + wanted.nbytes, access=mmap.ACCESS_READ, offset=first - margin)
            wanted[:, columns] = np.frombuffer(mapped, wanted.dtype, offset=margin).reshape(wanted.shape)[:, columns]
        elif os.preadv(fd, [wanted.data], first) != wanted.nbytes:
            return None
        if record.offset < self._floors[record.log]:
            return None
        self._used_at[record.log] = int(time.monotonic())
        return StoredPicture(pixels, note)

    def put(self, key: bytes, picture: StoredPicture, group: int, limit: int) -> int:
        """Keeps it, unless the store would then take more than `limit` bytes. Returns the store's size.

        Pictures of one `group` go to the same logs, so that they are given back together once nobody reads them.
        """
        bucket_offset, pointers = self._bucket(key)
        if self._find(key, pointers) or all(map(self._is_alive, pointers)):
            return self.size()
        log = (group * _LOGS_OF_A_GROUP + threading.get_native_id() % _LOGS_OF_A_GROUP) % LOGS
        file, pixels = self._logs[log], np.ascontiguousarray(picture.pixels)
        header = _HEADER.pack(key, pixels.dtype.str.encode(), *pixels.shape, len(picture.note)) + picture.note
        self._used_at[log] = int(time.monotonic())
        with self._appending:
            written = os.writev(file.fileno(), [header, pixels.data])
            offset = file.tell() - written
        size = self.size()
        free = [slot for slot, pointer in enumerate(self._bucket(key)[1]) if not self._is_alive(pointer)]
        if written < len(header) + pixels.nbytes or size + SLACK > limit or not free:
            punch_hole(file.fileno(), offset, written)
        else:
            pointer = (_tag(key) << _LOG_BITS | log) << _OFFSET_BITS | offset + 1
            os.pwrite(self._index.fileno(), struct.pack("<Q", pointer), bucket_offset + 8 * free[0])
        return size

    def _bucket(self, key: bytes) -> tuple[int, tuple[int, ...]]:
        """Its offset and its pointers. It is read through the file, since a mapping would give memory to empty ones."""
        offset = _FIRST_BUCKET + int.from_bytes(key[:8]) % self._buckets * _BUCKET.size
        return offset, _BUCKET.unpack(os.pread(self._index.fileno(), _BUCKET.size, offset))

    def _is_alive(self, pointer: int) -> bool:
        log, offset = _target(pointer)
        return offset >= self._floors[log]

    def _find(self, key: bytes, pointers: Sequence[int]) -> _Record | None:
        tag = _tag(key)
        for pointer in pointers:
            if pointer >> (_OFFSET_BITS + _LOG_BITS) == tag and self._is_alive(pointer):
                log, offset = _target(pointer)
                with suppress(struct.error):  # a pointer that was being written may lead anywhere
                    header = _HEADER.unpack(os.pread(self._logs[log].fileno(), _HEADER.size, offset))
                    if header[0] == key and offset >= self._floors[log]:
                        return _Record(log, offset, header[1].rstrip(b"\0").decode(), header[2:5], header[5])
        return None

    # For the keeper

    def shrink_to(self, limit: int) -> None:
        """Gives back the oldest records of the logs that were used least recently."""
        excess = self.size() - limit
        for log in sorted(range(LOGS), key=self._used_at.__getitem__):
            while excess > 0 and self._floors[log] < self._end(log):
                self._raise_floor(log, min(self._floors[log] + excess + mmap.PAGESIZE, self._end(log)))
                excess = self.size() - limit

    def forget_unused(self, seconds: float) -> None:
        for log in range(LOGS):
            if time.monotonic() - self._used_at[log] > seconds and self._floors[log] < self._end(log):
                self._raise_floor(log, self._end(log))

    def _end(self, log: int) -> int:
        return os.fstat(self._logs[log].fileno()).st_size

    def _raise_floor(self, log: int, floor: int) -> None:
        self._floors[log] = floor
        punch_hole(self._logs[log].fileno(), 0, floor)


def _tag(key: bytes) -> int:
    return int.from_bytes(key[8:10]) >> (16 - _TAG_BITS)


def _target(pointer: int) -> tuple[int, int]:
    """The log and the offset, which is -1 for an empty pointer."""
    return (pointer >> _OFFSET_BITS) % LOGS, pointer % (1 << _OFFSET_BITS) - 1
