"""Parquet and Arrow files, through pyarrow."""

import importlib
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import is_url
from prefetch.system.paths import ObjectFile
from prefetch.workers.index.table import Pack


def pyarrow(part: str = "") -> Any:
    try:
        return importlib.import_module(f"pyarrow.{part}".rstrip("."))
    except ImportError:
        raise ConfigError("a table source needs an extra: pip install 'prefetchd[tables]'.") from None


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def parquet_file(path: str, stamp: Stamp) -> Any:
    return pyarrow("parquet").ParquetFile(ObjectFile(path, stamp) if is_url(path) else path, pre_buffer=False)


def arrow_table(data: Any) -> Any:
    """From a buffer in either of Arrow's forms. Uncompressed columns are views of it."""
    ipc = pyarrow("ipc")
    return (ipc.open_file if data[:6].to_pybytes() == b"ARROW1" else ipc.open_stream)(data).read_all()


def arrow_buffer(path: str, stamp: Stamp) -> Any:
    if is_url(path):
        return pyarrow().py_buffer(ObjectFile(path, stamp).read())
    return pyarrow().memory_map(path).read_buffer()


def bytes_of(column: Any) -> Any:
    """Hugging Face keeps an image as a struct of `bytes` and `path`."""
    return pyarrow("compute").struct_field(column, "bytes") if pyarrow().types.is_struct(column.type) else column


def offsets_in(array: Any) -> Array:
    """Where each value of a binary array starts in its data, and where the last ends."""
    kind = np.int64 if pyarrow().types.is_large_binary(array.type) else np.int32
    return np.frombuffer(array.buffers()[1], kind)[array.offset :][: len(array) + 1].astype(np.int64)


def image_column(pack: Pack) -> tuple[Array, memoryview]:
    """The offsets of the rows, and their bytes."""
    if is_parquet(pack.path):
        table = parquet_file(pack.path, pack.stamp).read_row_group(pack.group, [pack.column], use_threads=False)
    else:
        table = arrow_table(arrow_buffer(pack.path, pack.stamp))
    array = bytes_of(table[pack.column]).cast(pyarrow().large_binary()).combine_chunks()
    offsets = offsets_in(array)
    return offsets - offsets[0], memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
