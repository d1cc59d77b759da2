"""A daemon's shared memory: one sparse memfd, with slots so far apart that each can grow in place.

    0          1 TiB      2 TiB      3 TiB      4 TiB      5 TiB        6 TiB      7 TiB
    | config   | index    | streams  | progress | pictures | valid JPEGs | a shard  | a shard  ...
    |##        |######    |#         |#         |# # # #   | #           |####      |#####

Only the marked parts take memory. A memfd has no name, so it goes with its last holder even after `kill -9`, and
the size of /dev/shm does not limit it. Pages are reserved before they are written, so a lack of memory is an
exception and never a SIGBUS.
"""

import ctypes
import errno
import mmap
import os
import weakref
from contextlib import suppress
from functools import cache, partial
from typing import Any

from prefetch.errors import DaemonError
from prefetch.ipc import serialize
from prefetch.system.resources import available_memory

CONFIG_SLOT, INDEX_SLOT, STREAMS_SLOT, PROGRESS_SLOT, RECENT_SLOT, CHECKED_JPEGS_SLOT, FIRST_SHARD_SLOT = range(7)

_STRIDE = 1 << 40
_SLOTS = 1 << 20
_SMALLEST_MAPPING = 1 << 20
_MARGIN = 32 << 20  # left for the processes' own needs

# By number, because some builds of Python lack the names.
_MFD_CLOEXEC_AND_SEALING = 3
_F_ADD_SEALS, _SEAL_SIZE = 1033, 7
_MADV_POPULATE_WRITE = 23
_PUNCH_HOLE = 3
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    return library


def new_memfd(name: str) -> int:
    fd = int(_libc().memfd_create(name.encode(), _MFD_CLOEXEC_AND_SEALING))
    if fd < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return fd


def punch_hole(fd: int, offset: int, length: int) -> None:
    """Gives these bytes' pages back to the system, in every process. They then read as zeros."""
    _libc().fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(length))


class NoRoomError(Exception):
    def __init__(self, needed: int, available: int) -> None:
        super().__init__(f"{needed:,} bytes of shared memory are needed, and only {available:,} are available")


class Arena:
    """One process's view of the shared memory. It maps each slot once, since a new mapping is slow to fault in."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        weakref.finalize(self, self._file.close)
        self._mappings: dict[int, mmap.mmap] = {}
        self._populated: dict[int, int] = {}

    @classmethod
    def create(cls) -> "Arena":
        fd = new_memfd("prefetchd")
        try:
            os.ftruncate(fd, _SLOTS * _STRIDE)
        except OSError as error:
            os.close(fd)
            if error.errno != errno.EFBIG:
                raise
            import resource

            raise DaemonError(
                f"The limit on the size of files is {resource.getrlimit(resource.RLIMIT_FSIZE)[0]:,} bytes, and the "
                f"shared memory is a sparse file of {_SLOTS * _STRIDE:,}. Run `ulimit -f unlimited` first, or set "
                "runtime.workers: 0."
            ) from None
        _libc().fcntl(fd, _F_ADD_SEALS, _SEAL_SIZE)
        return cls(fd)

    @staticmethod
    def offset(slot: int) -> int:
        return slot * _STRIDE

    def fileno(self) -> int:
        return self._file.fileno()

    def _map(self, slot: int, size: int, sharing: int) -> mmap.mmap:
        """Python would keep a descriptor for each mapping of a file, so the slot is mapped over an anonymous one."""
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        protection, offset = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_int64(slot * _STRIDE)
        mapped = _libc().mmap(start, ctypes.c_size_t(size), protection, sharing | _MAP_FIXED, self.fileno(), offset)
        if mapped != start.value:
            raise OSError(ctypes.get_errno(), "shared memory cannot be mapped")
        return mapping

    def view(self, slot: int, size: int) -> memoryview:
        """The slot's first `size` bytes. Earlier views stay valid, and show the same memory."""
        mapping = self._mappings.get(slot)
        if mapping is None or len(mapping) < size:
            length = max(_SMALLEST_MAPPING, 2 << size.bit_length())
            mapping = self._mappings[slot] = self._map(slot, min(length, _STRIDE), mmap.MAP_SHARED)
            self._populated[slot] = 0
        return memoryview(mapping)[:size]

    def private_view(self, slot: int, size: int) -> memoryview:
        """What is written to it stays in this process. It is mapped afresh, since written pages would go stale."""
        return memoryview(self._map(slot, size, mmap.MAP_PRIVATE))

    def reserve(self, slot: int, size: int, reserved: int = 0, spare: int = 0) -> memoryview:
        """A view to write to, of a slot that has `reserved` bytes so far.

        The slot grows only if memory for `spare` more slots of this size is left afterwards.
        """
        if size > reserved:
            self._grow(slot, size, reserved, spare)
        view = self.view(slot, size)
        populated = min(self._populated[slot], reserved)  # less, if the slot was freed since
        if size > populated:
            start = populated // mmap.PAGESIZE * mmap.PAGESIZE
            with suppress(OSError):  # an older kernel faults the pages in one by one
                self._mappings[slot].madvise(_MADV_POPULATE_WRITE, start, size - start)
            self._populated[slot] = size
        return view

    def write(self, slot: int, data: memoryview, reserved: int, spare: int) -> None:
        """Like `reserve` and a copy, but other threads can run meanwhile."""
        if len(data) > reserved:
            self._grow(slot, len(data), reserved, spare)
        written = 0
        while written < len(data):
            written += os.pwrite(self.fileno(), data[written:], slot * _STRIDE + written)

    def writer(self, slot: int, reserved: int = 0, spare: int = 0) -> serialize.Writer:
        def reserve(size: int) -> memoryview:
            nonlocal reserved
            view = self.reserve(slot, size, reserved, spare)
            reserved = max(reserved, size)
            return view

        def write(start: int, data: Any) -> bool:
            """Fresh pages that are written through the file are not zeroed first, which halves the time."""
            fits = start >= reserved and not spare and 2 * len(data) < available_memory()
            return fits and os.pwrite(self.fileno(), data, slot * _STRIDE + start) == len(data)

        return serialize.Writer(reserve, write)

    def read(self, slot: int) -> Any:
        return serialize.load_whole(partial(self.view, slot))

    def _grow(self, slot: int, size: int, reserved: int, spare: int) -> None:
        # A cgroup kills where it could refuse, so look first. The lock keeps two writers from counting the same bytes.
        os.lockf(self.fileno(), os.F_LOCK, 1)
        try:
            available = max(available_memory() - _MARGIN, 0) + reserved
            if size * (1 + spare) > available:
                raise NoRoomError(size, available)
            os.posix_fallocate(self.fileno(), slot * _STRIDE + reserved, size - reserved)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise NoRoomError(size, reserved) from error
            raise
        finally:
            os.lockf(self.fileno(), os.F_ULOCK, 1)

    def free(self, slot: int) -> None:
        """Gives the slot's pages back to the system, in every process."""
        self._mappings.pop(slot, None)
        punch_hole(self.fileno(), slot * _STRIDE, _STRIDE)

    def close(self) -> None:
        """Views stay valid: a mapping lives as long as they do."""
        self._mappings.clear()
        self._file.close()
