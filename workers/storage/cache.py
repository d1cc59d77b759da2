"""One stream's cache: a single file that all workers append to and map.

    | magic | entries: (offset, length) for each sample and kind | record, seal | record, seal | ...

A record reaches the disk before its entry does, so no crash leaves half a record in use. Its seal binds it to its
entry and to the state of its sample's file. Records hold only built-in types, arrays and users' own values.
"""

import hashlib
import math
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from prefetch.config.sections import Cache
from prefetch.ipc import serialize
from prefetch.system.arrays import Array
from prefetch.system.posix import fcntl
from prefetch.workers.recorder import Recorder

FORMAT = 1
KINDS = 5  # records that a sample may have

_MAGIC = f"prefetchd cache, format {FORMAT}\n".encode().ljust(64, b"\0")
_ENTRY = struct.Struct("<QQ")
_SEAL_SIZE = 8
_CLAIM = 0, 1, "claim"  # see `cache_choice`. A cache of the user's results has no other record of kind 1.


def _seal(*facts: object) -> bytes:
    return hashlib.blake2b(repr(facts).encode(), digest_size=_SEAL_SIZE).digest()


class CacheFile:
    """A failure to write is a warning, kept in `trouble`: the samples are then made afresh."""

    def __init__(self, settings: Cache, key: str, count: int, recorder: Recorder) -> None:
        self.trouble = ""
        self._settings, self._recorder = settings, recorder
        self._path = settings.path / f"{key}.v{FORMAT}.cache"
        self._first_record = len(_MAGIC) + count * KINDS * _ENTRY.size
        self._mapped: Array = np.empty(0, np.uint8)
        self._unpublished: list[tuple[int, bytes]] = []
        self._publishing: threading.Thread | None = None
        self._own: dict[int, bytes] = {}  # entries that a thread has yet to publish
        self._fd: int | None = None
        with self._writing():
            if fcntl is None:
                raise OSError(0, "it needs Linux or macOS")
            settings.path.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644)
            weakref.finalize(self, os.close, self._fd).atexit = False
            os.pwrite(self._fd, _MAGIC, 0)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.trouble = f"The cache in {self._settings.path} takes no more samples: {error.strerror}."

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Through a descriptor of its own, since forked processes would share the lock of an inherited one."""
        with open(self._path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    @staticmethod
    def _entry_offset(index: int, kind: int) -> int:
        return len(_MAGIC) + (index * KINDS + kind) * _ENTRY.size

    def get(
        self, index: int, kind: int, stamp: object, writable: bool = False, counts: bool = True
    ) -> tuple[Any] | None:
        """The value, in a tuple. Its arrays are views of the file unless `writable`."""
        record = self._record(index, kind, stamp)
        self._recorder.counts["cache.misses" if record is None else "cache.hits"] += counts
        return None if record is None else (serialize.load(record.copy() if writable else record),)

    def has(self, index: int) -> bool:
        """Whether there is a record of kind 0, current or not."""
        place = self._entry_offset(index, 0)
        return self._fd is not None and (place in self._own or any(os.pread(self._fd, _ENTRY.size, place)))

    def _record(self, index: int, kind: int, stamp: object) -> Array | None:
        if self._fd is None:
            return None
        place = self._entry_offset(index, kind)
        entry = self._own.get(place) or os.pread(self._fd, _ENTRY.size, place)
        offset, length = _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\0"))
        end = offset + length + _SEAL_SIZE
        if length and len(self._mapped) < end <= os.fstat(self._fd).st_size:
            self._mapped = np.frombuffer(mmap.mmap(self._fd, 0, prot=mmap.PROT_READ), np.uint8)
        if not length or self._mapped[end - _SEAL_SIZE : end].tobytes() != _seal(index, kind, stamp, offset, length):
            return None
        return self._mapped[offset : offset + length]

    def put(self, index: int, kind: int, stamp: object, value: object) -> None:
        """Others see the value after `publish`."""
        if self.trouble or self._fd is None:
            return
        record = serialize.dump(value)
        with self._writing():
            if not self._unpublished:
                others = (file for file in self._settings.path.glob("*.cache") if file != self._path)
                self._limit = self._settings.max_gb * 1e9 - sum(file.stat().st_size for file in others)
            with self._locked():
                self._append(index, kind, stamp, record, self._limit)

    def _append(self, index: int, kind: int, stamp: object, record: memoryview, limit: float) -> None:
        """Hold the lock."""
        assert self._fd is not None
        offset = max(os.fstat(self._fd).st_size, self._first_record)
        offset += -offset % 64
        size = len(record) + _SEAL_SIZE
        if offset + size > limit:
            raise OSError(0, f"it has reached max_gb ({self._settings.max_gb:g}). Raise that, or delete files")
        if os.pwritev(self._fd, [record, _seal(index, kind, stamp, offset, len(record))], offset) < size:
            raise OSError(0, "the disk is full")
        self._unpublished.append(entry := (self._entry_offset(index, kind), _ENTRY.pack(offset, len(record))))
        self._own.update([entry] if self._publishing else [])

    def claim(self, offer: object = None) -> Any:
        """The file's claim, or None. An `offer` becomes the claim if there is none yet."""
        if offer is not None and self._fd is not None:
            with self._writing(), self._locked():
                if self._record(*_CLAIM) is None:
                    self._append(*_CLAIM, serialize.dump(offer), math.inf)
                    self.publish()
        record = self._record(*_CLAIM)
        return None if record is None else serialize.load(record)

    def held(self) -> Array:
        """The samples that have a record of kind 0."""
        table = b"" if self._fd is None else os.pread(self._fd, self._first_record - len(_MAGIC), len(_MAGIC))
        lengths = np.frombuffer(table, "<u8", len(table) // 8)[1 :: 2 * KINDS]
        return np.flatnonzero(lengths)

    def publish(self, waits: bool = True) -> None:
        """Unless it `waits`, a thread does it, while the next shard is made."""
        if self._publishing and waits:
            self._publishing.join()
        if self._unpublished and not (self._publishing and self._publishing.is_alive()):
            entries, self._unpublished = self._unpublished, []
            if waits:
                self._write_entries(entries)
            else:
                self._publishing = threading.Thread(target=self._write_entries, args=(entries,), name="publishing")
                self._publishing.start()
        if self.trouble:
            self._recorder.note(self.trouble)

    def _write_entries(self, entries: list[tuple[int, bytes]]) -> None:
        assert self._fd is not None
        with self._writing():
            os.fsync(self._fd)
            for offset, entry in entries:
                os.pwrite(self._fd, entry, offset)
                self._own.pop(offset, None)
