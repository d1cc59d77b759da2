"""The array type of every signature. Docstrings and comments give shapes and dtypes."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
