"""Reused buffers. Fresh ones would cost more in page faults than the arithmetic does."""

import math
from typing import Any

import numpy as np

from prefetch.system.arrays import Array


class Scratch:
    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: Any = np.uint8) -> Array:
        """A contiguous array that is valid until the next `get` of this name."""
        size = math.prod(shape) * (1 if dtype is np.uint8 else np.dtype(dtype).itemsize)
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers[name] = np.empty(size + size // 4, np.uint8)
        return np.ndarray(shape, dtype, buffer)
