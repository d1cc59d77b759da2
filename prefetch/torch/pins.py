"""Keeps the slots pinned, so that the GPU copies straight out of shared memory."""

from typing import Any, NamedTuple

from prefetch.errors import DaemonError
from prefetch.shard.contents import Lease

_PORTABLE = 1  # cudaHostRegisterPortable: for every device
_LIFE = 1024  # shards, for which a pin may go unused


class _Pin(NamedTuple):
    generation: int
    address: int
    size: int
    mapping: object  # it must outlive the pin


class Pins:
    def __init__(self, cudart: Any) -> None:
        self._cudart = cudart
        self._pins: dict[int, _Pin] = {}
        self._used_at: dict[int, int] = {}  # the oldest first
        self._calls = 0

    def cover(self, lease: Lease) -> None:
        """No copy from this slot may be under way. A pin holds pages, so a slot that was freed needs a new one."""
        view: Any = lease.memory.base
        wanted = _Pin(lease.generation, lease.memory.ctypes.data, len(lease.memory), view.obj)
        self._calls += 1
        self._used_at.pop(lease.slot, None)
        self._used_at[lease.slot] = self._calls
        # The daemon frees the slots of a queue that has shrunk, and our pins would keep their pages.
        while self._calls - self._used_at[oldest := next(iter(self._used_at))] > _LIFE:
            del self._used_at[oldest]
            if unused := self._pins.pop(oldest, None):
                self._cudart.cudaHostUnregister(unused.address)
        pin = self._pins.get(lease.slot)
        if pin and pin[:2] == wanted[:2] and pin.size >= wanted.size:
            return
        if pin:
            self._cudart.cudaHostUnregister(self._pins.pop(lease.slot).address)
        if error := int(self._cudart.cudaHostRegister(wanted.address, wanted.size, _PORTABLE)):
            raise DaemonError(f"Cannot pin {wanted.size:,} bytes (CUDA error {error}). See Loader's pin_memory.")
        self._pins[lease.slot] = wanted

    def close(self) -> None:
        while self._pins:
            self._cudart.cudaHostUnregister(self._pins.popitem()[1].address)
