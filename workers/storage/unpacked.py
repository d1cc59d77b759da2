"""Local copies of what cannot be read in place. Each has its checksums in a second file:

    | the copy's size | the CRC-32 of each block |

A copy may be deleted or damaged at any time, and is then made again.
"""

import io
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefetch.errors import SampleError
from prefetch.system.arrays import crc32
from prefetch.workers.index.bounded_folder import FOLDER_VARIABLE, BoundedFolder

Progress = Callable[[], None]
Piece = bytes | memoryview

_BLOCK = 1 << 14
_SIZE, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_TRIES = 4
_CHECKED_AT_ONCE = 8 << 20
_CHECK_LASTS = 600.0  # seconds, so that the workers of one run do not all read a whole copy


class _DamageError(Exception):
    pass


def unpack_folder() -> BoundedFolder:
    return BoundedFolder.named("unpacked", "PREFETCH_UNPACK_GB", 50)


class _OpenCopy:
    """It stays readable after its files are deleted."""

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._files: list[io.FileIO] = []
        self._data, self._checksums = self._open(path), self._open(_checksums_of(path))
        (self.size,) = _SIZE.unpack(self._exactly(self._checksums, 0, _SIZE.size))
        if os.fstat(self._data.fileno()).st_size != self.size:
            raise _DamageError

    def __del__(self) -> None:
        """Only now, since any thread may still be reading."""
        for file in self._files:
            file.close()

    def _open(self, path: Path | str) -> io.FileIO:
        self._files.append(io.FileIO(path))
        return self._files[-1]

    def _exactly(self, file: io.FileIO, start: int, length: int) -> bytes:
        with self._lock:
            file.seek(start)
            data = file.read(length)
        if len(data) < length:
            raise _DamageError
        return data

    def read(self, start: int, stop: int) -> bytes:
        first, end = start // _BLOCK, -(-stop // _BLOCK)
        blocks = memoryview(self._exactly(self._data, first * _BLOCK, min(end * _BLOCK, self.size) - first * _BLOCK))
        stored = self._exactly(self._checksums, _SIZE.size + first * _CHECKSUM.size, (end - first) * _CHECKSUM.size)
        if stored != b"".join(_CHECKSUM.pack(crc32(blocks[at : at + _BLOCK])) for at in range(0, len(blocks), _BLOCK)):
            raise _DamageError
        return bytes(blocks[start - first * _BLOCK : stop - first * _BLOCK])


def _checksums_of(path: Path | str) -> str:
    return f"{path}.crc"


class Unpacked(io.RawIOBase):
    """A copy of `origin`, whose bytes `pieces` gives. Every read is checked."""

    def __init__(self, origin: str, name: str, pieces: Callable[[], Iterable[Piece]], progress: Progress) -> None:
        self._origin, self._pieces, self._progress = origin, pieces, progress
        self._folder = unpack_folder()
        self._path = self._folder.path / name
        self._copy: _OpenCopy | None = None
        self._opening = threading.Lock()
        self._position, self._touched = 0, 0.0

    @property
    def size(self) -> int:
        return int(self._with_copy(lambda copy: copy.size))

    def read_span(self, start: int, stop: int) -> bytes:
        """Any thread may call it."""
        return bytes(self._with_copy(lambda copy: copy.read(min(start, copy.size), min(stop, copy.size))))

    def touch(self) -> None:
        """Marks it as used, since the folder deletes what was used longest ago."""
        if time.time() - self._touched > 1:
            self._touched = time.time()
            with suppress(OSError):
                os.utime(_checksums_of(self._path))
                os.utime(self._path)

    def release(self) -> None:
        """The next read opens it again."""
        self._copy = None

    def checked_path(self) -> Path:
        """For a library that opens the file itself. The time of the checksums tells when all were last compared."""
        size = self.size
        with suppress(OSError):
            checked = os.stat(_checksums_of(self._path)).st_mtime
            if self._path.stat().st_ctime < checked > time.time() - _CHECK_LASTS:
                return self._path
        for start in range(0, size, _CHECKED_AT_ONCE):
            self._progress()
            self.read_span(start, start + _CHECKED_AT_ONCE)
        with suppress(OSError):
            os.utime(_checksums_of(self._path))
        return self._path

    def _with_copy(self, use: Callable[[_OpenCopy], Any]) -> Any:
        for _ in range(_TRIES):
            try:
                with self._opening:
                    copy = self._copy = self._copy or self._opened()
                return use(copy)
            except FileNotFoundError:  # someone has cleaned the folder, or has needed the room
                pass
            except _DamageError:
                self._copy = None
                with suppress(OSError):
                    self._path.unlink()
            except ConnectionError:
                raise
            except OSError as error:
                raise self._failure(str(error.strerror)) from None
        raise self._failure(f"its copy was deleted or damaged {_TRIES} times in a row. Raise {self._folder.variable}")

    def _failure(self, cause: str) -> SampleError:
        return SampleError(
            f"{self._origin} cannot be unpacked into {self._folder.path}: {cause}. {FOLDER_VARIABLE} chooses the disk."
        )

    def _opened(self) -> _OpenCopy:
        with suppress(FileNotFoundError):
            return _OpenCopy(self._path)
        checksums: list[int] = []
        with self._folder.turn(self._path.name, self._progress, checksums.__len__):
            with suppress(FileNotFoundError):
                return _OpenCopy(self._path)
            size = self._folder.store(self._path.name, self._summed(checksums))
            table = _SIZE.pack(size) + b"".join(map(_CHECKSUM.pack, checksums))
            self._folder.store(_checksums_of(self._path.name), [table])
            return _OpenCopy(self._path)

    def _summed(self, checksums: list[int]) -> Iterator[Piece]:
        room = 0  # in the latest block
        for piece in self._pieces():
            self._progress()
            rest = memoryview(piece).cast("B") if len(piece) else memoryview(b"")
            yield rest
            while rest:
                if not room:
                    checksums.append(0)
                    room = _BLOCK
                part, rest = rest[:room], rest[room:]
                checksums[-1] = crc32(part, checksums[-1])
                room -= len(part)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.read_span(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
