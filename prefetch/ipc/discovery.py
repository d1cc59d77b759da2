"""How trainers and commands find a daemon, or start exactly one.

Each daemon listens on a socket named after its config, in a folder that only its user can enter. Whoever starts it
binds that socket first, under a lock, and hands it over. So a socket that accepts is always a daemon's, and one that
refuses is always stale.
"""

import os
import pickle
import shlex
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from prefetch.errors import DaemonError
from prefetch.ipc.arena import CONFIG_SLOT, Arena
from prefetch.ipc.protocol import Launch
from prefetch.system.children import child_environment, python_command
from prefetch.system.posix import fcntl

FOLDER_VARIABLE = "PREFETCH_RUNTIME_DIR"

_LONGEST_FOLDER = 60  # a socket's path holds 107 bytes


def runtime_folder(folder: Path | None = None) -> Path:
    """Not under TMPDIR, which may be deep, on a network, or different for each rank."""
    if sys.platform != "linux":
        raise DaemonError("The daemon needs Linux. On this system a Loader runs with runtime.backend: threads.")
    folder = folder or Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/prefetchd-{os.getuid()}").absolute()
    remedy = f"Set {FOLDER_VARIABLE} to a short path on a local disk."
    if len(os.fsencode(folder)) > _LONGEST_FOLDER:
        raise DaemonError(f"{folder} is longer than {_LONGEST_FOLDER} bytes, too long to hold sockets. {remedy}")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise DaemonError(f"Cannot make {folder}: {error.strerror}. {remedy}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise DaemonError(f"{folder} is a link, or not a folder of yours. Set {FOLDER_VARIABLE} to one that is.")
    if status.st_mode & 0o077:
        mode = stat.S_IMODE(status.st_mode)
        raise DaemonError(
            f"{folder} has mode {mode:o} and needs mode 700, so that other users cannot reach your daemon. "
            f"Run: chmod 700 {shlex.quote(str(folder))}"
        )
    return folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which the `filelock` package cannot. A cleaner of /tmp might delete a lock file."""
    fd = os.open(runtime_folder(folder), os.O_RDONLY)  # made again, if a cleaner has deleted it
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile would keep the lock through its copy
        os.close(fd)


def dial(address: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        connection.connect(str(address))
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return None
        raise DaemonError(f"Cannot reach the daemon at {address}: {error.strerror}.") from None
    return connection


def clear(address: Path) -> None:
    """Removes a daemon's sockets. Hold the lock."""
    for file in (address, *address.parent.glob(f"{address.stem}.*.zmq")):
        file.unlink(missing_ok=True)


def listen(address: Path) -> socket.socket:
    """Hold the lock."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(address))
    listener.listen(socket.SOMAXCONN)
    return listener


def arena_with(launch: Launch) -> Arena:
    arena = Arena.create()
    arena.writer(CONFIG_SLOT).finish(pickle.dumps(launch))
    return arena


def read_launch(arena: Arena) -> Launch:
    launch: Launch = pickle.loads(arena.read(CONFIG_SLOT))
    return launch


def dial_or_start(launch: Launch) -> tuple[socket.socket, bool]:
    """A connection, and whether the daemon is new."""
    address = Path(launch.address)
    with locked(address.parent):
        if connection := dial(address):
            return connection, False
        arena = arena_with(launch)
        try:
            log = open(launch.log or os.devnull, "ab")  # noqa: SIM115 (closed below)
        except OSError as error:
            raise DaemonError(f"Cannot write the log {launch.log}: {error.strerror}.") from None
        clear(address)
        with log, listen(address) as listener:
            connection = dial(address)  # before the daemon runs, so that even its earliest failure reaches us
            assert connection
            fds = listener.fileno(), arena.fileno()
            # In a session of its own and with its own output: torchrun kills each rank's process group, and whoever
            # captures a trainer's output would wait for the daemon too.
            daemon = subprocess.Popen(
                python_command("prefetch.daemon", *fds),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=fds,
                env=child_environment(launch.surroundings),
                cwd=launch.surroundings.folder if os.path.isdir(launch.surroundings.folder) else None,
                start_new_session=True,
            )
            arena.close()
    threading.Thread(target=daemon.wait, daemon=True, name="prefetchd reaper").start()
    return connection, True


def already_running(launch: Launch) -> DaemonError:
    return DaemonError(f"A daemon for the streams of {launch.name} is already running. See `prefetchd status`.")


def become_daemon(launch: Launch) -> NoReturn:
    address = Path(launch.address)
    with locked(address.parent):
        if dial(address):
            raise already_running(launch)
        clear(address)
        arena, listener = arena_with(launch), listen(address)
    fds = listener.fileno(), arena.fileno()
    for fd in fds:
        os.set_inheritable(fd, True)
    os.execve(sys.executable, python_command("prefetch.daemon", *fds), child_environment(launch.surroundings))
