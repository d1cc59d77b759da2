"""The array type of every signature. Docstrings and comments give shapes and dtypes."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


def as_list(values: Any) -> Any:
    """From a list, an array, or a tensor on any device."""
    return values.tolist() if hasattr(values, "tolist") else values
