"""The places where an encoded image or a map may be stored. Each can be read, and has a stamp that shows a change."""

import io
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar

import numpy as np

from prefetch.system import object_storage
from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import is_url
from prefetch.system.url_secrets import public_name
from prefetch.workers.faults import BadSampleError
from prefetch.workers.storage.cache import file_state

MAX_FILE_BYTES = 1 << 30

# For a source of arrays: from indices to encoded images, or to a stack of pixels, (N, H, W, C).
ReadRows = Callable[[Array], Sequence[bytes] | Array]

_ABSENT = (-1, -1)


def require_readable_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadSampleError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def current_state(path: str) -> tuple[int, ...] | None:
    """For a URL it costs a request, and raises if that gets no answer, since any cached record might fit then."""
    return (object_storage.head(path) or _ABSENT) if is_url(path) else file_state(path)


class StoredFile:
    """Any thread may use one. Equal objects stand for the same file."""

    reading_waits: ClassVar[bool] = False  # whether `read` may wait for storage, and so is worth starting early

    @property
    def stamp_waits(self) -> bool:
        return False

    def read(self) -> bytes:
        raise NotImplementedError

    def stamp(self) -> object:
        """What changes when the file does. Caches store a hash of it, so its form is part of their format."""
        raise NotImplementedError

    def open(self) -> BinaryIO:
        return io.BytesIO(self.read())

    def unpack_ahead(self) -> None:
        """Starts to unpack the archive that holds it, if there is one."""


@dataclass(frozen=True)
class LooseFile(StoredFile):
    """A file on a disk, or an object in object storage."""

    reading_waits: ClassVar[bool] = True

    path: str
    listed: Stamp = None  # what an object was listed with
    is_indexed: bool = True  # whether the index fixes the path. If not, the stamp has to show another one.

    @property
    def stamp_waits(self) -> bool:
        return self.listed is None

    def read(self) -> bytes:
        if is_url(self.path):
            require_readable_size(self.listed[0] if self.listed else 0)
            return object_storage.read(self.path, self.listed)
        with open(self.path, "rb", buffering=0) as file:
            if file.seekable():
                require_readable_size(file.seek(0, 2))
                file.seek(0)
            return file.readall()

    def stamp(self) -> object:
        state = self.listed or current_state(self.path)
        if not self.is_indexed:
            return public_name(self.path), state
        # Release 0.1.0 misread some kinds of TIFF, so what it stored of them is made again.
        return (state, 2) if self.path.lower().endswith((".tif", ".tiff")) else state

    def open(self) -> BinaryIO:
        return super().open() if is_url(self.path) else open(self.path, "rb")


@dataclass(frozen=True)
class ArrayRow(StoredFile):
    """An encoded image within a file of arrays, whose own state stamps the whole cache."""

    read_rows: ReadRows
    index: int

    def read(self) -> bytes:
        return bytes(self.read_rows(np.array([self.index]))[0])

    def stamp(self) -> object:
        return None


@dataclass(frozen=True)
class GivenBytes(StoredFile):
    """An encoded image that the user's dataset has read itself."""

    data: bytes

    def read(self) -> bytes:
        return self.data

    def stamp(self) -> object:
        return zlib.crc32(self.data)


@dataclass(frozen=True)
class CompressedRows:
    """A `ReadRows` whose rows of pixels have to be decompressed, and so are worth keeping in the picture cache."""

    read_rows: ReadRows
    path: Path  # the one file that holds them
    array: str  # which array of that file, and how it is read

    def __call__(self, indices: Array) -> Sequence[bytes] | Array:
        return self.read_rows(indices)

    def identity(self) -> bytes:
        """No program can set a file's time of change, so this shows a rewrite that keeps its size and its time."""
        status = self.path.stat()
        return str([status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, self.array]).encode()
