"""Keeps the slots pinned, so that the GPU copies straight out of shared memory."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from prefetch.shard.contents import Lease
from prefetch.torch.cuda_runtime import clear_last_error

_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_LIFE = 1024  # shards, for which a pin may go unused


class _Pin(NamedTuple):
    generation: int
    address: int
    size: int
    mapping: object  # it must outlive the pin


class Pins:
    def __init__(self, cudart: Any, wait_for_copies: Callable[[], None]) -> None:
        self._cudart, self._wait_for_copies = cudart, wait_for_copies
        self._pins: dict[int, _Pin] = {}
        self._used_at: dict[int, int] = {}  # the oldest first
        self._calls = 0
        self._is_refused = False

    def cover(self, lease: Lease) -> None:
        """Pins the lease's memory if it can. A pin holds pages, so a slot that was freed needs a new one."""
        view: Any = lease.memory.base
        wanted = _Pin(lease.generation, lease.memory.ctypes.data, len(lease.memory), view.obj)
        self._calls += 1
        self._used_at.pop(lease.slot, None)
        self._used_at[lease.slot] = self._calls
        # The daemon frees the slots of a queue that has shrunk, and our pins would keep their pages.
        while self._calls - self._used_at[oldest := next(iter(self._used_at))] > _LIFE:
            del self._used_at[oldest]
            self._unpin(oldest)
        pin = self._pins.get(lease.slot)
        if pin and pin[:2] == wanted[:2] and pin.size >= wanted.size:
            return
        self._unpin(lease.slot)
        if self._is_refused:
            return
        if error := int(self._cudart.cudaHostRegister(wanted.address, wanted.size, _PORTABLE)):
            clear_last_error()
            self._is_refused = True
            warnings.warn(f"Shared memory cannot be pinned (CUDA error {error}), so copies are slower.", stacklevel=1)
        else:
            self._pins[lease.slot] = wanted

    def _unpin(self, slot: int) -> None:
        if slot in self._pins:
            self._wait_for_copies()
            if int(self._cudart.cudaHostUnregister(self._pins[slot].address)):
                clear_last_error()
            del self._pins[slot]  # only now, since this may unmap the memory

    def close(self) -> None:
        for slot in list(self._pins):
            self._unpin(slot)
