"""The array type of every signature. Docstrings and comments give shapes and dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def as_list(values: Any) -> Any:
    """From a list, an array, or a tensor on any device."""
    return values.tolist() if hasattr(values, "tolist") else values


def as_array(values: Any) -> Array:
    """From a list, an array, or a tensor on any device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values  # bfloat16
    return np.asarray(values)


def crc32(data: bytes | memoryview | Array, start: int = 0) -> int:
    """What zlib's gives, several times as fast."""
    from imagecodecs import deflate_crc32

    plain: Any = np.ascontiguousarray(data).reshape(-1).view(np.uint8) if isinstance(data, np.ndarray) else data
    return int(deflate_crc32(plain, start))
