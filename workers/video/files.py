"""A video's bytes, of which only the parts that are needed are read."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefetch.system import object_storage
from prefetch.system.object_storage import Stamp, is_url
from prefetch.workers.faults import BadSampleError

SMALL = 8 << 20  # bytes. Such a file is read whole, which lets it be read ahead and cached.

CHANGED = "it has changed since it was indexed"


@dataclass(frozen=True)
class VideoFile:
    size: int
    read: Callable[[int, int], bytes | memoryview]  # from a start to a stop. It keeps no descriptor open.

    @classmethod
    def in_memory(cls, data: bytes | memoryview) -> "VideoFile":
        view = memoryview(data)
        return cls(len(view), lambda start, stop: view[start:stop])

    @classmethod
    def at(cls, path: str, stamp: Stamp) -> "VideoFile":
        """On a disk or in object storage, as long as it has that stamp."""
        if stamp is None:
            raise BadSampleError("it cannot be read (No such file or directory)")
        size = stamp[0]

        def read(start: int, stop: int) -> bytes:
            if is_url(path):
                return object_storage.read(path, stamp, min(start, size), min(stop, size))
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) != stamp:
                    raise BadSampleError(CHANGED)
                file.seek(start)
                return file.read(stop - start)

        return cls(size, read)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Cursor(self), 1 << 20)


class _Cursor(io.RawIOBase):
    def __init__(self, file: VideoFile) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(offset + (0, self._place, self._file.size)[whence], 0)
        return self._place

    def readinto(self, buffer: Any) -> int:
        if self._place >= self._file.size:
            return 0
        data = self._file.read(self._place, self._place + len(buffer))
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)
