"""One stream's cache: a single file that all workers append to and map.

    | magic | entries: (offset, length) for each sample and kind | record, seal | record, seal | ...

A seal binds a record to its entry, to the state of its sample's files and to its own checksum. A record whose seal does
not fit is absent, so whatever damage or a crash has spoilt is made again.

A file of format 1 beside it is only read, for what the newer one lacks. Its seals know no checksum and no inode's time.
"""

import hashlib
import math
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from prefetch.config.sections import Cache
from prefetch.system.arrays import Array, crc32
from prefetch.system.posix import fcntl
from prefetch.workers.index.privacy import make_private_folder, open_private
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage import records

FORMAT = 2
KINDS = 5  # records that a sample may have

Hit = tuple[Any] | None  # the value is in a tuple, since it may be None

_MAGIC = f"prefetchd cache, format {FORMAT}\n".encode().ljust(64, b"\0")
_ENTRY = struct.Struct("<QQ")
_SEAL_SIZE = 8
_CLAIM = 0, 1, "claim"  # see `cache_choice`. A cache of the user's results has no other record of kind 1.


class FileState(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int  # the inode's time, which also shows an edit that has kept the other two


def file_state(path: str | Path) -> FileState | None:
    try:
        status = os.stat(path)
    except OSError:  # reading it will tell why
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _seal(*facts: object) -> bytes:
    return hashlib.blake2b(repr(facts).encode(), digest_size=_SEAL_SIZE).digest()


def _entry_offset(index: int, kind: int) -> int:
    return len(_MAGIC) + (index * KINDS + kind) * _ENTRY.size


class _Records:
    """Reads a file of the present format."""

    def __init__(self, fd: int, shared: object) -> None:
        self.fd = fd
        self._shared = _seal(shared)
        self._mapped: Array = np.empty(0, np.uint8)
        weakref.finalize(self, os.close, fd).atexit = False

    def entry(self, index: int, kind: int) -> tuple[int, int]:
        entry = os.pread(self.fd, _ENTRY.size, _entry_offset(index, kind))
        return _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\0"))

    def get(self, index: int, kind: int, stamp: object, writable: bool = False) -> Hit:
        offset, length = self.entry(index, kind)
        end = offset + length + _SEAL_SIZE
        if not length or end > os.lseek(self.fd, 0, os.SEEK_END):  # a mapping of a file that was cut would kill us
            return None
        if end > len(self._mapped):
            self._mapped = np.frombuffer(mmap.mmap(self.fd, 0, prot=mmap.PROT_READ), np.uint8)
        record = self._mapped[offset : offset + length]
        if self._mapped[offset + length : end].tobytes() != self.seal(index, kind, stamp, offset, record):
            return None
        try:
            return (self._value(record.copy() if writable else record),)
        except Exception:  # it is not safe to load, or its class is gone
            return None

    def seal(self, index: int, kind: int, stamp: object, offset: int, record: Array | memoryview) -> bytes:
        return _seal(index, kind, stamp, offset, len(record), crc32(record), self._shared)

    def _value(self, record: Array) -> Any:
        return records.decoded(record)

    def held(self, count: int) -> Array:
        """The samples that have a record of kind 0."""
        table = os.pread(self.fd, count * KINDS * _ENTRY.size, len(_MAGIC))
        lengths = np.frombuffer(table, "<u8", len(table) // 8)[1 :: 2 * KINDS]
        return np.flatnonzero(lengths)

    def claim(self) -> Any:
        hit = self.get(*_CLAIM)
        return hit and hit[0]


class _OldRecords(_Records):
    """Reads a file of format 1."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd, None)
        self.written = os.fstat(fd).st_mtime_ns

    def seal(self, index: int, kind: int, stamp: object, offset: int, record: Array | memoryview) -> bytes:
        return _seal(index, kind, self._as_it_was(stamp), offset, len(record))

    def _as_it_was(self, stamp: object) -> object:
        """A file that has changed since the cache was last written keeps its inode's time, and so fits no seal."""
        if isinstance(stamp, FileState) and stamp.ctime_ns <= self.written:
            return stamp.size, stamp.mtime_ns
        return tuple(map(self._as_it_was, stamp)) if type(stamp) is tuple else stamp

    def _value(self, record: Array) -> Any:
        return records.decoded_from_format_1(record)


class CacheFile:
    """A failure to write is a warning, kept in `trouble`: the samples are then made afresh."""

    def __init__(
        self, settings: Cache, key: str, count: int, recorder: Recorder, shared: object = None, changed: float = 0
    ) -> None:
        """`shared` is a stamp for all samples. A file of format 1 is not read if it is older than `changed` (ns)."""
        self.trouble = ""
        self.recorder = recorder
        self.new: _Records | None = None
        self.old: _Records | None = None
        self._settings = settings
        self._path = settings.path / f"{key}.v{FORMAT}.cache"
        self._first_record = _entry_offset(count, 0)
        self._limit: float | None = None  # of this file's size, during one shard
        self._why_read_only: OSError | None = None
        if fcntl is None:
            self._why_read_only = OSError(0, "it needs Linux or macOS")
            return
        try:
            make_private_folder(settings.path, lambda name: name.endswith(".cache"))
            self.new = _Records(open_private(str(self._path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW), shared)
            os.pwrite(self.new.fd, _MAGIC, 0)
        except OSError as error:
            self._why_read_only = error
            with suppress(OSError):
                self.new = _Records(os.open(self._path, os.O_RDONLY), shared)
        with suppress(OSError):
            old = _OldRecords(os.open(settings.path / f"{key}.v1.cache", os.O_RDONLY))
            self.old = old if old.written >= changed else None

    def get(
        self,
        index: int,
        kind: int,
        stamp: object,
        writable: bool = False,
        counts: bool = True,
        was_right: Callable[[Any], bool] = lambda value: True,
    ) -> Hit:
        """Its arrays are views of the file unless `writable`. `was_right` judges a value of format 1."""
        hit = self.new.get(index, kind, stamp, writable) if self.new else None
        if hit is None and self.old:
            old = self.old.get(index, kind, stamp, writable)
            hit = old if old and was_right(old[0]) else None
        self.recorder.counts["cache.misses" if hit is None else "cache.hits"] += counts
        return hit

    def has(self, index: int) -> bool:
        """Whether there is a record of kind 0, current or not."""
        return any(any(file.entry(index, 0)) for file in (self.new, self.old) if file)

    def put(self, index: int, kind: int, stamp: object, value: object) -> None:
        if self.trouble:
            return
        with self._writing():
            record = records.encoded(value)
            if self._limit is None:
                others = (file for file in self._settings.path.glob("*.cache") if file != self._path)
                self._limit = self._settings.max_gb * 1e9 - sum(file.stat().st_size for file in others)
            with self._locked():
                self._append(index, kind, stamp, record, self._limit)

    def offer_claim(self, offer: object) -> Any:
        """It becomes the file's claim if there is none yet. Gives the claim, or None."""
        with self._writing(), self._locked():
            if self.new and self.new.claim() is None:
                self._append(*_CLAIM, records.encoded(offer), math.inf)
        return self.new and self.new.claim()

    def end_shard(self) -> None:
        self._limit = None
        if self.trouble:
            self.recorder.warn(self.trouble)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.trouble = f"The cache in {self._settings.path} takes no more samples: {error.strerror}."

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Through a descriptor of its own, since forked processes would share the lock of an inherited one."""
        if self._why_read_only:
            raise self._why_read_only
        with open(self._path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)

    def _append(self, index: int, kind: int, stamp: object, record: memoryview, limit: float) -> None:
        """Hold the lock."""
        assert self.new
        offset = max(os.fstat(self.new.fd).st_size, self._first_record)
        offset += -offset % 64
        size = len(record) + _SEAL_SIZE
        if offset + size > limit:
            raise OSError(0, f"it has reached max_gb ({self._settings.max_gb:g}). Raise that, or delete files")
        if os.pwritev(self.new.fd, [record, self.new.seal(index, kind, stamp, offset, record)], offset) < size:
            raise OSError(0, "the disk is full")
        os.pwrite(self.new.fd, _ENTRY.pack(offset, len(record)), _entry_offset(index, kind))
