"""Turns the values of a cache into bytes and back. Whoever wrote the bytes, reading them runs no code of theirs.

Arrays and plain types need no pickle. An object of any other class is pickled, and signed with the user's secret.
Format 1 held unsigned pickles, from which only arrays and plain types are built.
"""

import hmac
import io
import pickle
import secrets
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np

from prefetch.ipc import serialize
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.workers.index.bounded_folder import SECRET, home, make_home
from prefetch.workers.index.privacy import open_private

_SECRET_SIZE = 32


@cache
def _secret(folder: Path) -> bytes:
    make_home(folder)
    with open(folder / SECRET, "a+b", buffering=0, opener=open_private) as file:
        if file.tell() < _SECRET_SIZE:
            file.write(secrets.token_bytes(_SECRET_SIZE))  # of several processes, the first to append wins
        file.seek(0)
        return file.read(_SECRET_SIZE)


def _signature(pickled: Array) -> bytes:
    return hmac.digest(_secret(home()), pickled.data, "sha256")


def encoded(value: object) -> memoryview:
    with suppress(TypeError, OverflowError, RuntimeError):  # another class, a huge number, or a tensor with a gradient
        return serialize.dump((value, None), remote=True)
    pickled = np.frombuffer(serialize.dump(value), np.uint8)
    return serialize.dump((pickled, _signature(pickled)), remote=True)


def decoded(record: Array) -> Any:
    value, signature = serialize.load(record, remote=True)
    if signature is None:
        return value
    pickled = value.copy()  # so that nobody can change it after the check
    if not hmac.compare_digest(signature, _signature(pickled)):
        raise ValueError("another user has signed it")
    return serialize.load(pickled)


class _NumberType:
    """Stands in for a pickled dtype, whose state could make NumPy take bytes for pointers."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = state[1]
        self.code = byte_order + self.code


def _array(data: Any, dtype: str | _NumberType, shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> Array:
    checked = np.dtype(dtype.code if isinstance(dtype, _NumberType) else dtype)
    if checked.kind not in "biufc":
        raise ValueError("it holds no numbers")
    return np.frombuffer(data, checked).reshape(shape, order=order)


def _from_numpy(owner: object, name: str) -> Any:
    """Stands in for `getattr`, by which pickle names `torch.from_numpy`."""
    if name != "from_numpy":
        raise ValueError(f"it asks for the attribute {name}")
    return import_module("torch").from_numpy


_HARMLESS: dict[str, Any] = {
    "builtins.getattr": _from_numpy,
    "numpy._core.multiarray.scalar": lambda dtype, data: _array(data, dtype, ())[()],
    "numpy._core.numeric._frombuffer": _array,
    "numpy.dtype": _NumberType,
    "numpy.ndarray": lambda shape, dtype, data: _array(data, dtype, shape),
    "pathlib.PosixPath": lambda *parts: Path(*parts),
    "prefetch.Sample": Sample,
    "torch._C._VariableFunctionsClass": None,
}


class _HarmlessUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _HARMLESS[f"{module}.{name}"]


def decoded_from_format_1(record: Array) -> Any:
    rest, buffers = serialize.parts(record)
    return _HarmlessUnpickler(io.BytesIO(rest), buffers=buffers).load()
