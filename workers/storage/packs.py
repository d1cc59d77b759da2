"""Reads samples out of packs: tars, and the row groups of tables.

A plain pack is read where it lies. Any other is first unpacked into one local file, whose name is a hash. So no path
that an archive names is ever written to. A column becomes

    | bytes | bytes | ... | the offset of their end, and of each row's bytes from the last to the first |
"""

import bz2
import gzip
import io
import lzma
import os
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np

from prefetch.errors import SampleError
from prefetch.system import object_storage
from prefetch.system.inputs import Stamp, digest, stamp
from prefetch.system.object_storage import changed, is_url
from prefetch.system.paths import ObjectFile
from prefetch.system.threads import in_threads
from prefetch.workers.index.table import Pack, Packs
from prefetch.workers.storage.arrow import image_column
from prefetch.workers.storage.cache import file_state
from prefetch.workers.storage.files import StoredFile, require_readable_size
from prefetch.workers.storage.unpacked import Piece, Progress, Unpacked

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_PIECE = 8 << 20
_PIECES_AT_ONCE = 4
_SPAN = struct.Struct("<QQ")
_MOST_OPEN = 32  # unpacked files, for one shard


def decompressor(start: bytes) -> Callable[[Any], Any] | None:
    """For a file that begins so."""
    start = start[:3] + b"9" + start[4:] if start.startswith(b"BZh") else start  # the digit is a block size
    return next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), None)


def opened(path: str, expected: Stamp, piece: int = _PIECE) -> IO[bytes]:
    return io.BufferedReader(ObjectFile(path, expected), piece) if is_url(path) else open(path, "rb")


def _pieces(pack: Pack) -> Iterator[Piece]:
    """Of the unpacked file."""
    if pack.kind == "column":
        offsets = [np.zeros(1, np.int64)]
        for ends, data in image_column(pack, _PIECE):
            offsets.append(offsets[-1][-1] + ends)
            yield data
        yield np.concatenate(offsets)[::-1].astype("<u8").tobytes()
    elif pack.kind == "compressed":
        with opened(pack.path, pack.stamp) as raw:
            opener = decompressor(raw.read(8))
            raw.seek(0)
            with (opener or gzip.open)(raw) as file:
                yield from iter(lambda: file.read(_PIECE), b"")
    else:
        spans = [(start, min(start + _PIECE, pack.size)) for start in range(0, pack.size, _PIECE)]
        yield from in_threads(lambda span: object_storage.read(pack.path, pack.stamp, *span), spans, _PIECES_AT_ONCE)


def _checked_pieces(pack: Pack) -> Iterator[Piece]:
    try:
        yield from _pieces(pack)
    except (EOFError, zlib.error, lzma.LZMAError, ValueError, OSError) as error:
        if isinstance(error, ConnectionError):
            raise
        if stamp(pack.path) == pack.stamp:
            raise SampleError(f"{pack.path} cannot be unpacked, and may be cut short or damaged: {error}") from None
        raise changed(pack.path) from None
    if not is_url(pack.path) and stamp(pack.path) != pack.stamp:
        raise changed(pack.path)


def _state(pack: Pack) -> object:
    return pack.stamp if is_url(pack.path) else file_state(pack.path)


def _unpacked(pack: Pack, state: object, progress: Progress) -> Unpacked:
    name = digest(pack.path, pack.stamp, state, pack.kind, pack.column, pack.group) + Path(pack.path).suffix[:8]
    return Unpacked(pack.path, name, partial(_checked_pieces, pack), progress)


def open_unpacked(pack: Pack, progress: Progress) -> IO[bytes]:
    return io.BufferedReader(_unpacked(pack, _state(pack), progress))


def local_copy(path: Path, expected: Stamp, progress: Progress) -> Path:
    """For the formats that are read from a whole local file."""
    if not is_url(path):
        return path
    if expected is None:
        raise object_storage.missing(str(path))
    return _unpacked(Pack(str(path), expected, expected[0]), expected, progress).checked_path()


class PackReader:
    def __init__(self, packs: Packs, progress: Progress, downloads: bool) -> None:
        """With `downloads`, a plain pack in object storage is fetched whole."""
        self._packs, self._progress, self._downloads = packs, progress, downloads
        self._states: dict[int, object] = {}
        self._files: dict[int, Unpacked] = {}
        self._open: set[int] = set()
        self._unpacking = ThreadPoolExecutor(2, "unpack")
        self._unpacked_ahead: deque[int] = deque(maxlen=64)

    def holds(self, index: int) -> bool:
        return self._packs.holds(index)

    def stamp(self, index: int) -> object:
        number, start, _ = self._packs.span(index)
        return self._state(number), self._packs.files[number].group, start

    def _state(self, number: int) -> object:
        """What changes when the pack does."""
        if number not in self._states:
            self._states[number] = _state(self._packs.files[number])
        return self._states[number]

    def end_shard(self) -> None:
        """A shard keeps its unpacked files open, so it gets done even if other workers need their room."""
        numbers, self._open = self._open, set()
        for number in list(numbers):
            self._files[number].release()

    def _is_unpacked(self, pack: Pack) -> bool:
        if pack.kind != "plain":
            return True
        return is_url(pack.path) and (self._downloads or object_storage.lacks_ranges(pack.path))

    def unpack_ahead(self, index: int) -> None:
        """Starts to unpack what this sample lies in."""
        number = int(self._packs.numbers(index))
        if number not in self._unpacked_ahead and self._is_unpacked(self._packs.files[number]):
            self._unpacked_ahead.append(number)
            self._unpacking.submit(self._unpack, number)  # a failure is reported when its turn comes

    def _unpack(self, number: int) -> None:
        _unpacked(self._packs.files[number], self._state(number), lambda: None).read_span(0, 0)

    def read(self, index: int) -> bytes:
        number, start, length = self._packs.span(index)
        pack = self._packs.files[number]
        require_readable_size(length)
        if self._is_unpacked(pack):
            return self._read_unpacked(number, start, start + length)
        if is_url(pack.path):
            return object_storage.read(pack.path, pack.stamp, start, start + length)
        with suppress(FileNotFoundError), open(pack.path, "rb", buffering=0) as plain:
            plain.seek(start)
            data, now = plain.read(length), os.fstat(plain.fileno())
            if (now.st_size, now.st_mtime_ns) == pack.stamp:
                return data
        raise changed(pack.path)

    def _read_unpacked(self, number: int, start: int, stop: int) -> bytes:
        pack = self._packs.files[number]
        if number not in self._files:
            self._files.setdefault(number, _unpacked(pack, self._state(number), self._progress))
        file = self._files[number]
        file.touch()
        if pack.kind == "column":
            end = file.size - 8 * start
            stop, start = _SPAN.unpack(file.read_span(end - _SPAN.size, end))
        data = file.read_span(start, stop)
        if len(self._open) < _MOST_OPEN or number in self._open:
            self._open.add(number)
        else:
            file.release()
        return data


@dataclass(frozen=True)
class PackedFile(StoredFile):
    """An image in a tar, or in a column of a table."""

    reading_waits: ClassVar[bool] = True

    reader: PackReader
    index: int

    def read(self) -> bytes:
        return self.reader.read(self.index)

    def stamp(self) -> object:
        return self.reader.stamp(self.index)

    def unpack_ahead(self) -> None:
        self.reader.unpack_ahead(self.index)
