"""Lays a Python value out in flat memory, so that another process gets its large arrays without a copy.

    | header | array | array | ... | spans of the arrays | the rest |

Between processes of one user on one machine the rest is a pickle. Otherwise it is `prefetch.ipc.safe_codec`.
"""

import io
import math
import pickle
import pkgutil
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from prefetch.ipc import safe_codec
from prefetch.system.arrays import Array

_HEADER = struct.Struct("<QQQ")  # where the spans start, how many there are, and the whole size
_ALIGNMENT = 64
_HUGE = 1 << 24

LARGE = 1 << 16  # smaller arrays are copied out, so that keeping one holds no slot


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends tensors as arrays, which pickle can leave out of band, and the trainer's own classes by name."""
        if type(value) is np.ndarray and value.dtype.kind in "biufc" and not value.flags.fnc:
            data = pickle.PickleBuffer(np.ascontiguousarray(value).data)
            return np.ndarray, (value.shape, value.dtype.str, data)  # loads sooner than NumPy's own form
        if isinstance(value, type) and value.__module__ == "__main__":
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            try:
                return torch.from_numpy, (value.contiguous().numpy(),)
            except (TypeError, RuntimeError):  # NumPy lacks the dtype, or the tensor needs a gradient
                pass
        return NotImplemented


def _pickled(value: object, stays_in_band: Callable[[pickle.PickleBuffer], bool]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=stays_in_band).dump(value)
    return file.getvalue()


class Memory:
    """Where a shard's large arrays are made. This one is the process's own heap."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """It holds stale bytes."""
        return np.empty(shape, dtype)

    def clear(self) -> None:
        """Takes back all that `empty` gave."""


class Writer(Memory):
    """Writes one value. `reserve(size)` gives the first `size` bytes of its memory, keeping what they hold."""

    def __init__(self, reserve: Callable[[int], memoryview], write: Callable[[int, Array], bool] | None = None) -> None:
        """`write` may put a huge array at an offset in a quicker way, and tells whether it has."""
        self._reserve, self._write = reserve, write
        self.clear()

    def clear(self) -> None:
        self._end = _ALIGNMENT
        self._placed: list[tuple[Array, int]] = []  # the memory that `empty` gave out, and where it starts

    def _take(self, size: int) -> tuple[Array, int]:
        start = self._end + -self._end % _ALIGNMENT
        memory = self._reserve(start + size)
        self._end = start + size
        return np.frombuffer(memory, np.uint8)[start:], start

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        memory, start = self._take(math.prod(shape) * np.dtype(dtype).itemsize)
        self._placed.append((memory, start))
        return memory.view(dtype).reshape(shape)

    def _start_of(self, data: Array) -> int | None:
        for memory, start in self._placed:
            if np.may_share_memory(memory, data):
                return int(start + data.ctypes.data - memory.ctypes.data)
        return None

    def finish(self, value: object, remote: bool = False) -> int:
        """Writes `value` and returns the whole size."""
        spans: list[int] = []
        smallest = min([LARGE, *(len(memory) for memory, _ in self._placed if len(memory))])

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < smallest:  # the commonest case, so it comes first
                return True
            data = np.frombuffer(buffer.raw(), np.uint8)
            start = self._start_of(data)
            if start is None:
                if len(data) < LARGE:
                    return True
                is_written = (
                    self._write and len(data) > _HUGE and self._write(self._end + -self._end % _ALIGNMENT, data)
                )
                memory, start = self._take(len(data))
                if not is_written:
                    memory[:] = data
            spans.extend((start, start + len(data)))
            return False

        rest = (safe_codec.dumps if remote else _pickled)(value, stays_in_band)
        tail = struct.pack(f"<{len(spans)}Q", *spans) + rest
        memory, start = self._take(len(tail))
        memory.data[:] = tail
        _HEADER.pack_into(self._reserve(self._end), 0, start, len(spans), self._end)
        return self._end


def dump(value: object, remote: bool = False) -> memoryview:
    """The value, laid out on the heap."""
    memory = np.zeros(0, np.uint8)

    def reserve(size: int) -> memoryview:
        nonlocal memory
        if size > len(memory):
            memory = np.concatenate([memory, np.zeros(size + 4096, np.uint8)])
        return memory.data[:size]

    return reserve(Writer(reserve).finish(value, remote))


def parts(memory: Array) -> tuple[memoryview, list[Array]]:
    """The rest, and the large arrays' bytes."""
    data = memory.data
    start, count, end = _HEADER.unpack_from(data)
    spans = struct.unpack_from(f"<{count}Q", data, start)
    buffers = [memory[first:last] for first, last in zip(spans[::2], spans[1::2], strict=True)]
    return data[start + 8 * count : end], buffers


def load(memory: Array, remote: bool = False) -> Any:
    """The value in `memory`, a uint8 array. Its large arrays are views that keep `memory` alive."""
    rest, buffers = parts(memory)
    return safe_codec.loads(rest, buffers) if remote else pickle.loads(rest, buffers=buffers)


def load_whole(view: Callable[[int], memoryview]) -> Any:
    """Like `load`, where the size is not known. `view(size)` gives its first bytes."""
    return load(np.frombuffer(view(_HEADER.unpack_from(view(_HEADER.size))[2]), np.uint8))
