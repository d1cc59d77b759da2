"""Reads samples out of packs: tars, and the row groups of tables.

A plain pack is read where it lies. Any other is first unpacked into one local file, whose name is a hash. So no path
that an archive names is ever written to. A column becomes

    | the offset of each row's bytes, and of their end | bytes | bytes | ...
"""

import bz2
import gzip
import io
import lzma
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from prefetch.errors import SampleError
from prefetch.system import object_storage
from prefetch.system.inputs import Stamp, digest, stamp
from prefetch.system.object_storage import changed, is_url
from prefetch.system.paths import ObjectFile
from prefetch.system.threads import in_threads
from prefetch.workers.faults import BadSampleError
from prefetch.workers.index.bounded_folder import FOLDER_VARIABLE, BoundedFolder
from prefetch.workers.index.table import Pack, Packs
from prefetch.workers.storage.arrow import image_column
from prefetch.workers.storage.files import MAX_FILE_BYTES

Progress = Callable[[], None]

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_PIECE = 8 << 20
_PIECES_AT_ONCE = 4
_SPAN = struct.Struct("<QQ")


def unpack_folder() -> BoundedFolder:
    return BoundedFolder.named("unpacked", "PREFETCH_UNPACK_GB", 50)


def decompressor(start: bytes) -> Callable[[Any], Any] | None:
    """For a file that begins so."""
    start = start[:3] + b"9" + start[4:] if start.startswith(b"BZh") else start  # the digit is a block size
    return next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), None)


def opened(path: str, expected: Stamp, piece: int = _PIECE) -> IO[bytes]:
    return io.BufferedReader(ObjectFile(path, expected), piece) if is_url(path) else open(path, "rb")


def _pieces(pack: Pack) -> Iterator[bytes | memoryview]:
    """Of the unpacked file."""
    if pack.kind == "column":
        offsets, data = image_column(pack)
        yield (offsets + 8 * len(offsets)).astype("<u8").tobytes()
        yield data
    elif pack.kind == "compressed":
        with opened(pack.path, pack.stamp) as raw:
            opener = decompressor(raw.read(8))
            raw.seek(0)
            with (opener or gzip.open)(raw) as file:
                yield from iter(lambda: file.read(_PIECE), b"")
    else:
        spans = [(start, min(start + _PIECE, pack.size)) for start in range(0, pack.size, _PIECE)]
        yield from in_threads(lambda span: object_storage.read(pack.path, pack.stamp, *span), spans, _PIECES_AT_ONCE)


def _name(pack: Pack) -> str:
    touched = None
    with suppress(OSError):  # the inode's time also shows an edit that has kept the file's size and time
        touched = os.stat(pack.path).st_ctime_ns
    return digest(pack.path, pack.stamp, touched, pack.kind, pack.column, pack.group) + Path(pack.path).suffix[:8]


def unpacked(pack: Pack, progress: Progress, tries: int = 3) -> Path:
    """The local file, which is made unless it is there. It may be deleted again at any time."""
    folder, name, pieces = unpack_folder(), _name(pack), []

    def checked() -> Iterator[bytes | memoryview]:
        try:
            for piece in _pieces(pack):
                progress()
                pieces.append(len(piece))
                yield piece
        except (EOFError, zlib.error, lzma.LZMAError, ValueError, OSError) as error:
            if isinstance(error, ConnectionError):
                raise
            if stamp(pack.path) == pack.stamp:
                raise SampleError(f"{pack.path} cannot be unpacked, and may be cut short or damaged: {error}") from None
            raise changed(pack.path) from None
        if not is_url(pack.path) and stamp(pack.path) != pack.stamp:
            raise changed(pack.path)

    try:
        if not (folder.path / name).exists():
            with folder.turn(name, progress, pieces.__len__):
                if not (folder.path / name).exists():
                    folder.store(name, checked())
    except ConnectionError:
        raise
    except OSError as error:
        if isinstance(error, FileNotFoundError) and tries > 1:  # someone has cleaned the folder meanwhile
            return unpacked(pack, progress, tries - 1)
        raise SampleError(
            f"{pack.path} cannot be unpacked into {folder.path}: {error.strerror}. {FOLDER_VARIABLE} chooses the disk."
        ) from None
    return folder.path / name


def open_unpacked(pack: Pack, progress: Progress) -> IO[bytes]:
    while True:
        with suppress(FileNotFoundError):  # another process has needed the room
            return unpacked(pack, progress).open("rb")


def local_copy(path: Path, expected: Stamp, progress: Progress) -> Path:
    """For the formats that are read from a whole local file."""
    if not is_url(path):
        return path
    if expected is None:
        raise object_storage.missing(str(path))
    return unpacked(Pack(str(path), expected, expected[0]), progress)


class PackReader:
    def __init__(self, packs: Packs, progress: Progress) -> None:
        self._packs, self._progress = packs, progress
        self._local: dict[int, Path] = {}
        self._unpacking = ThreadPoolExecutor(2, "unpack")
        self._foreseen: list[int] = []
        self.downloads = False  # whether a plain pack in object storage is fetched whole

    def _is_unpacked(self, pack: Pack) -> bool:
        return pack.kind != "plain" or (self.downloads and is_url(pack.path))

    def foresee(self, indices: Any) -> None:
        """Starts to unpack what these samples lie in."""
        for number in np.unique(self._packs.numbers(indices)).tolist():
            if number not in self._foreseen and self._is_unpacked(pack := self._packs.files[number]):
                self._foreseen = [*self._foreseen[-63:], number]
                self._unpacking.submit(unpacked, pack, lambda: None)  # a failure is reported when its turn comes

    def read(self, index: int) -> bytes:
        number, start, length = self._packs.span(index)
        pack = self._packs.files[number]
        if length > MAX_FILE_BYTES:
            raise BadSampleError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        if self._is_unpacked(pack):
            with self._open_unpacked(number) as file:
                if time.time() - os.fstat(file.fileno()).st_mtime > 1:
                    with suppress(OSError):
                        os.utime(file.name)  # it has been used
                if pack.kind == "column":
                    file.seek(8 * start)
                    start, stop = _SPAN.unpack(file.read(_SPAN.size))
                    length = stop - start
                file.seek(start)
                return file.read(length)
        if is_url(pack.path):
            return object_storage.read(pack.path, pack.stamp, start, start + length)
        with suppress(FileNotFoundError), open(pack.path, "rb", buffering=0) as plain:
            plain.seek(start)
            data, now = plain.read(length), os.fstat(plain.fileno())
            if (now.st_size, now.st_mtime_ns) == pack.stamp:
                return data
        raise changed(pack.path)

    def _open_unpacked(self, number: int) -> IO[bytes]:
        with suppress(KeyError, FileNotFoundError):
            return open(self._local[number], "rb", buffering=0)
        file = open_unpacked(self._packs.files[number], self._progress)
        self._local[number] = Path(file.name)
        return file
