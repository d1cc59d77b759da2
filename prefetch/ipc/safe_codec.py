"""Encodes remote shards and the records of caches. Decoding builds only the types named here, and runs no code.

Every container is a MessagePack array that starts with its kind. The two functions mirror pickle's, with its
out-of-band buffers.
"""

import importlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from pickle import PickleBuffer
from typing import Any

import msgspec
import numpy as np

from prefetch.shard.batch import Batch
from prefetch.shard.contents import Shard
from prefetch.shard.geometry import Homography
from prefetch.shard.masks import PackedMasks
from prefetch.shard.sample import Sample
from prefetch.shard.unfinished import Tiles, Unfinished
from prefetch.system.arrays import Array

_ATOMS = (type(None), bool, int, float, str, bytes)
_RECORDS = {record.__name__: record for record in (Shard, Batch, Homography, PackedMasks, Sample, Tiles, Unfinished)}
_NUMBERS = "biufc"  # the kinds of dtype that hold no pointer


def dumps(value: object, stays_in_band: Callable[[PickleBuffer], bool]) -> bytes:
    torch = sys.modules.get("torch")

    def array(kind: str, values: Array) -> list[Any]:
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return [kind, values.dtype.str, values.shape, flat.data if stays_in_band(PickleBuffer(flat.data)) else None]

    def encode(value: Any) -> Any:
        kind = type(value)
        if kind is str and not value.isascii():  # a file name need not be UTF-8, as MessagePack's text must
            return ["str", value.encode(errors="surrogatepass")]
        if kind in _ATOMS:
            return value
        if kind in (list, tuple):
            return [kind.__name__, *map(encode, value)]
        if kind is dict:
            return ["dict", *([encode(key), encode(item)] for key, item in value.items())]
        if isinstance(value, Path) and kind.__module__.startswith("pathlib"):
            return ["path", encode(str(value))]
        if _RECORDS.get(kind.__name__) is kind:
            return [kind.__name__, encode(vars(value))]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMBERS:
            return array("array" if kind is np.ndarray else "scalar", value)
        if torch and kind is torch.Tensor:
            return array("tensor", value.numpy())
        raise TypeError(f"a {kind.__name__} cannot be sent from another machine")

    return msgspec.msgpack.encode(encode(value))


def loads(data: memoryview, buffers: Iterable[Array]) -> Any:
    out_of_band = iter(buffers)

    def decode(value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        match value:
            case ["str", bytes(text)]:
                return text.decode(errors="surrogatepass")
            case ["list", *items]:
                return list(map(decode, items))
            case ["tuple", *items]:
                return tuple(map(decode, items))
            case ["dict", *items]:
                return {decode(key): decode(item) for key, item in items}
            case ["path", text]:
                return Path(decode(text))
            case [str(kind), fields] if kind in _RECORDS:
                return _RECORDS[kind](**decode(fields))
            case ["array" | "scalar" | "tensor" as kind, str(dtype), shape, content] if (
                np.dtype(dtype).kind in _NUMBERS
            ):
                values = np.frombuffer(next(out_of_band) if content is None else bytearray(content), dtype).reshape(
                    shape
                )
                if kind == "tensor":
                    return importlib.import_module("torch").from_numpy(values)
                return values if kind == "array" else values[()]
        raise ValueError("it holds a value of an unknown kind")

    return decode(msgspec.msgpack.decode(data))
