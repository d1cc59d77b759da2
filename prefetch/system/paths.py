"""Paths that may be URLs.

universal-pathlib's are no `Path`, and they read through fsspec, which lets wrong bytes pass (see `web`).
"""

import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefetch.errors import ConfigError
from prefetch.system import object_storage
from prefetch.system.object_storage import Stamp, is_url

_BUFFER = 1 << 20


class ObjectFile(io.RawIOBase):
    """An object as a file that can seek. Each read is a request."""

    def __init__(self, url: str, stamp: Stamp) -> None:
        if stamp is None:
            raise object_storage.missing(url)
        self._url, self._stamp, self._size, self._position = url, stamp, stamp[0], 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        data = object_storage.read(self._url, self._stamp, min(self._position, stop), stop)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, Path itself cannot be subclassed


class Url(_Path):
    """It joins and splits like a path. Of the methods that touch storage, only those below work."""

    def __str__(self) -> str:
        return re.sub(r"^(\w+):/*", r"\1://", super().__str__().replace(os.sep, "/"))

    def is_file(self, **_: Any) -> bool:
        return object_storage.head(str(self)) is not None

    def is_dir(self, **_: Any) -> bool:
        if not object_storage.can_be_listed(str(self)):
            return not self.suffix
        return bool(object_storage.listing(str(self)))

    def exists(self, **_: Any) -> bool:
        return self.is_file() or self.is_dir()

    def open(self, mode: str = "r", buffering: int = -1, encoding: str | None = None, *_: Any, **__: Any) -> Any:
        file = io.BufferedReader(ObjectFile(str(self), object_storage.head(str(self))), _BUFFER)
        return file if "b" in mode else io.TextIOWrapper(file, encoding)


def path_of(text: str | os.PathLike[str]) -> Path:
    return Url(text) if is_url(text) else Path(text)


def normalized(path: str | os.PathLike[str]) -> str:
    """Absolute, and without `..`."""
    return str(Url(os.path.normpath(path))) if is_url(path) else os.path.abspath(path)


def joined(folder: Path, name: str) -> Path:
    return Url(name) if is_url(name) else Path(name) if os.path.isabs(name) else folder / name


def common_folder(paths: Iterable[str | Path]) -> Path | None:
    """None if they lie in different storages."""
    texts = list(map(str, paths))
    if len({"/".join(text.split("/")[:3]) if is_url(text) else "" for text in texts}) != 1:
        return None
    return (Url if is_url(texts[0]) else Path)(os.path.commonpath(texts))


def configured(text: str, base: Path, where: str) -> Path:
    """A path as a config gives it."""
    if scheme := re.match(r"(\w\w+)://", text):
        if not is_url(text):
            raise ConfigError(f"{where}: {scheme[1]}:// is not known. The choices are s3, gs, hf, https and http.")
        if "@" in text.split("/")[2] or (text.startswith("http") and "?" in text):
            raise ConfigError(f"{where}: a URL may hold no password or query. Give credentials in the environment.")
        return Url(text)
    return Path(os.path.abspath(base / os.path.expanduser(text)))
