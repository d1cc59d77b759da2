"""A folder in the user's cache, whose files all processes of a machine make once and share.

A file appears whole or not at all. Past the folder's limit, the files that were used longest ago are deleted.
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

from prefetch.errors import ConfigError
from prefetch.system.posix import fcntl

FOLDER_VARIABLE = "PREFETCH_CACHE_DIR"

_PATIENCE = 10.0  # seconds without a sign of life from a lock's holder, after which we do its work too


def write_whole(path: Path, chunks: Iterable[bytes | memoryview], make_room: Callable[[int], None]) -> int:
    """Gives the file's size. `make_room` gets the size that it is about to have."""
    part = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with part.open("wb") as file:
            for chunk in chunks:
                make_room(file.tell() + len(chunk))
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        part.replace(path)
        return size
    finally:
        part.unlink(missing_ok=True)


@dataclass(frozen=True)
class BoundedFolder:
    path: Path
    limit: float  # bytes
    variable: str  # that sets the limit

    @classmethod
    def named(cls, name: str, variable: str, usual_gb: float) -> "BoundedFolder":
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "prefetchd")
        try:
            limit = 1e9 * float(os.environ.get(variable) or usual_gb)
        except ValueError:
            raise ConfigError(f"{variable} is {os.environ[variable]!r}, and must be a number of gigabytes.") from None
        return cls(Path(os.environ.get(FOLDER_VARIABLE) or home, name).absolute(), limit, variable)

    @contextmanager
    def turn(self, name: str, progress: Callable[[], None], done_so_far: Callable[[], int]) -> Iterator[None]:
        """Waits for another process that is making this file. It only saves work: `store` is safe without it.

        Others wait for us only while `done_so_far` grows.
        """
        self.path.mkdir(parents=True, exist_ok=True)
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

        with lock.open("ab") as file:
            since = time.time()
            while time.time() - max(os.fstat(file.fileno()).st_mtime, since) < _PATIENCE:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    progress()
                    time.sleep(0.01)
                    continue
                except OSError:  # a file system without locks
                    pass
                break
            threading.Thread(target=beat, daemon=True).start()
            try:
                yield
            finally:
                done.set()
                with suppress(OSError):
                    lock.unlink()
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)  # a fork would keep it

    def store(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        def make_room(size: int) -> None:
            if size > self.limit:
                raise OSError(errno.EFBIG, f"it needs more than {self.limit / 1e9:g} GB. Raise {self.variable}")
            self._trim(self.limit - size, name)

        size = write_whole(self.path / name, chunks, make_room)
        make_room(size)  # others may have written meanwhile

    def _trim(self, limit: float, own: str) -> None:
        files = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):
                if not entry.name.startswith(own) and not entry.name.endswith(".lock"):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in files)
        for used, size, path in sorted(files):
            if total > limit and not (path.endswith(".part") and time.time() - used < 600):  # it is being written
                Path(path).unlink(missing_ok=True)
                total -= size
