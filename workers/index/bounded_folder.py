"""A folder in the user's cache, whose files all processes of a machine make once and share.

A file appears whole or not at all. Past the folder's limit, the files that were used longest ago are deleted.

It calls `flock` itself. The `filelock` package waits for as long as a holder lives, so one job that was suspended with
Ctrl-Z would hold up every other start, where ours goes on after 10 s. Nor can it lock a file that we are writing.
"""

import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from prefetch.errors import ConfigError
from prefetch.system.posix import fcntl
from prefetch.workers.index.privacy import make_private_folder, open_private

FOLDER_VARIABLE = "PREFETCH_CACHE_DIR"
SECRET = "secret"  # the file with which the user's caches sign their pickles

_PATIENCE = 10.0  # seconds without a sign of life from a lock's holder, after which we do its work too
_ABANDONED = 600.0  # seconds without a write, after which an unfinished file is deleted even if it may have a writer
_SLACK = 0.1  # the share of the limit that is cleared beyond need, so that few writes have to list the folder


def home() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "prefetchd")
    return Path(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or usual)).absolute()


def make_home(folder: Path) -> None:
    make_private_folder(folder, lambda name: name.partition(".")[0] in ("index", "unpacked", SECRET))


def _lock(file: IO[bytes], waits: bool = False) -> bool:
    """False if another holds the lock. Where there are no locks, nobody does."""
    try:
        if fcntl:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _unlock(file: IO[bytes]) -> None:
    """Closing the file is not enough, since a fork would keep the lock."""
    with suppress(OSError):
        if fcntl:
            fcntl.flock(file, fcntl.LOCK_UN)


def _waited_for(lock: Path, progress: Callable[[], None]) -> IO[bytes]:
    while True:
        file, since = open(lock, "ab", opener=open_private), time.time()  # noqa: SIM115 (the caller closes it)
        while not _lock(file) and time.time() - max(os.fstat(file.fileno()).st_mtime, since) < _PATIENCE:
            progress()
            time.sleep(0.01)
        with suppress(FileNotFoundError):  # its last holder has deleted it
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                return file
        file.close()


def write_whole(path: Path, chunks: Iterable[bytes | memoryview], make_room: Callable[[int], None]) -> None:
    """`make_room` gets the size of each chunk before it is written."""
    part = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(part, "wb", opener=open_private) as file:
            _lock(file)  # it ends with our process, and so shows whether the file still has a writer
            for chunk in chunks:
                file.truncate(file.tell() + len(chunk))  # whoever lists the folder counts it from now on
                make_room(len(chunk))
                file.write(chunk)
            file.flush()
            if fcntl is None:
                file.close()  # Windows renames no open file
            part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def _is_held(path: str) -> bool:
    with open(path, "rb") as file:
        return fcntl is None or not _lock(file)


def _is_abandoned(part: str, status: os.stat_result) -> bool:
    """An empty one may not have its lock yet."""
    return time.time() - status.st_mtime > _ABANDONED or (status.st_size > 0 and not _is_held(part))


@dataclass(frozen=True)
class BoundedFolder:
    path: Path
    limit: float  # bytes
    variable: str  # that sets the limit

    @classmethod
    def named(cls, name: str, variable: str, usual_gb: float) -> "BoundedFolder":
        try:
            limit = 1e9 * float(os.environ.get(variable) or usual_gb)
        except ValueError:
            raise ConfigError(f"{variable} is {os.environ[variable]!r}, and must be a number of gigabytes.") from None
        return cls(home() / name, limit, variable)

    def make(self) -> None:
        make_home(self.path.parent)
        make_private_folder(self.path)

    @contextmanager
    def turn(self, name: str, progress: Callable[[], None], done_so_far: Callable[[], int]) -> Iterator[None]:
        """Waits for another process that is making this file. It only saves work: `store` is safe without it.

        Others wait for us only while `done_so_far` grows. Meanwhile they delete no file whose name begins so.
        """
        self.make()
        if fcntl is None:
            yield
            return
        lock, done = self.path / f"{name}.lock", threading.Event()

        def beat() -> None:
            before = done_so_far()
            while not done.wait(1):
                with suppress(OSError):
                    if before != (before := done_so_far()):
                        os.utime(lock)

        with _waited_for(lock, progress) as file:
            threading.Thread(target=beat, daemon=True).start()
            try:
                yield
            finally:
                done.set()
                with suppress(OSError):
                    lock.unlink()
                _unlock(file)

    def store(self, name: str, chunks: Iterable[bytes | memoryview]) -> int:
        """Gives the file's size."""
        size = 0

        def make_room(more: int) -> None:
            nonlocal size
            size += more
            if size > self.limit:
                raise OSError(errno.EFBIG, f"it needs more than {self.limit / 1e9:g} GB. Raise {self.variable}")
            self._reserve(more, name)

        write_whole(self.path / name, chunks, make_room)
        self._reserve(0, name)  # files that had writers can go now
        return size

    def _reserve(self, size: int, being_written: str) -> None:
        """A file beside the folder holds an upper bound of its size."""
        descriptor = open_private(str(self.path.with_suffix(".size")), os.O_RDWR | os.O_CREAT)
        with open(descriptor, "r+b", buffering=0) as tally:
            _lock(tally, waits=True)
            try:
                stated = tally.read(20)
                total = int(stated) + size if stated.isdigit() else None
                if total is None or total > self.limit:
                    total = self._trim(self.limit * (1 - _SLACK), being_written)
                tally.seek(0)
                tally.write(b"%020d" % total)
            finally:
                _unlock(tally)

    def _trim(self, limit: float, being_written: str) -> int:
        """Gives the size of what is left."""
        total, whole, in_use = 0, [], [being_written]
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):
                status = entry.stat()
                if entry.name.endswith(".part") and _is_abandoned(entry.path, status):
                    os.unlink(entry.path)
                    continue
                total += status.st_size
                if entry.name.endswith(".lock") and _is_held(entry.path):
                    in_use.append(entry.name.removesuffix(".lock"))
                elif not entry.name.endswith((".part", ".lock")):
                    whole.append((status.st_mtime, status.st_size, entry.name))
        for _, size, name in sorted(whole):
            if total > limit and not name.startswith(tuple(in_use)):
                with suppress(FileNotFoundError, PermissionError):  # Windows deletes no open file
                    os.unlink(self.path / name)
                total -= size
        return total
