"""Parquet and Arrow files, through pyarrow."""

import importlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import is_url
from prefetch.system.paths import ObjectFile
from prefetch.workers.index.table import Pack
from prefetch.workers.storage.cache import file_state

_BUFFER = 1 << 20
_MOST_ROWS = 1024  # at a time, since a dictionary may make the rows far larger than their file says


def pyarrow(part: str = "") -> Any:
    try:
        return importlib.import_module(f"pyarrow.{part}".rstrip("."))
    except ImportError:
        raise ConfigError("a table source needs an extra: pip install 'prefetchd[tables]'.") from None


def is_parquet(path: str) -> bool:
    return path.lower().endswith((".parquet", ".pq"))


def parquet_file(path: str, stamp: Stamp, **options: Any) -> Any:
    source = ObjectFile(path, stamp) if is_url(path) else path
    return pyarrow("parquet").ParquetFile(source, pre_buffer=False, **options)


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


@lru_cache(4)
def _footer(path: str, stamp: Stamp, state: object) -> Any:
    """It describes every row group, so reading it for each would take quadratic time."""
    return parquet_file(path, stamp).metadata


def _chunks(pack: Pack, piece: int) -> Iterator[Any]:
    if not is_parquet(pack.path):
        yield from arrow_table(arrow_buffer(pack.path, pack.stamp))[pack.column].chunks
        return
    footer = _footer(pack.path, pack.stamp, file_state(pack.path))
    rows = max(footer.row_group(pack.group).num_rows * piece // max(pack.size, 1), 1)
    with parquet_file(pack.path, pack.stamp, metadata=footer, buffer_size=_BUFFER) as file:
        for batch in file.iter_batches(min(rows, _MOST_ROWS), [pack.group], [pack.column], use_threads=False):
            yield batch[pack.column]


def image_column(pack: Pack, piece: int) -> Iterator[tuple[Array, memoryview]]:
    """For about `piece` bytes at a time: where each row ends, and the rows' bytes."""
    try:
        for chunk in filter(len, _chunks(pack, piece)):
            array = bytes_of(chunk).cast(pyarrow().large_binary())
            offsets = offsets_in(array)
            yield offsets[1:] - offsets[0], memoryview(array.buffers()[2] or b"")[offsets[0] : offsets[-1]]
    finally:
        pyarrow().default_memory_pool().release_unused()
