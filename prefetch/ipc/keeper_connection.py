"""How a process gets the picture cache's memory from its keeper, and starts the keeper if there is none.

The keeper is a small process that gives memory back when it runs short. It lives for as long as anyone is connected.
"""

import os
import select
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from prefetch.config.sections import PictureCacheGb
from prefetch.errors import DaemonError
from prefetch.ipc import discovery
from prefetch.ipc.picture_store import LOGS, PictureStore
from prefetch.system.children import python_command
from prefetch.system.resources import own_cgroups

_SOCKET_NAME = "pictures.v1"  # the number is that of the memory's layout
_RESERVE = 256 << 20  # the cache is empty by the time that only so much memory is left
_GLANCE = 0.5  # seconds
_PATIENCE = 5.0  # seconds. After them, work goes on without the cache until the keeper answers.


class Application(msgspec.Struct, frozen=True):
    """A holder's one message. It may come with a pipe, and the keeper then also lives until that is closed."""

    setting: PictureCacheGb  # with 0, it only asks for the size
    cgroups: str = ""
    is_leaving: bool = False  # if so, a keeper that has no holder ends before it answers


def allowance(setting: PictureCacheGb, memory: int) -> int:
    """The bytes that the cache may take, if so much `memory` would be free without it."""
    usable = max(memory - _RESERVE, 0)
    return usable // 4 if setting == "auto" else int(min(setting * 1e9, usable // 2))


def _address() -> Path:
    return discovery.runtime_folder() / _SOCKET_NAME


@cache
def _lifeline() -> tuple[int, int]:
    return os.pipe()


def keep_for_this_process() -> None:
    """The cache that later forks of this process use then lasts until this process ends, and not only until they do."""
    _lifeline()


def picture_cache_size() -> int:
    """In bytes. It is 0 if there is no cache, or if its keeper does not answer at once."""
    return _ask(Application(0))


def end_picture_cache_if_unused() -> None:
    """For a daemon whose workers have ended. The keeper would otherwise wait a moment for others."""
    _ask(Application(0, is_leaving=True))


def _ask(application: Application) -> int:
    with suppress(OSError, ValueError, DaemonError):
        if connection := discovery.dial(_address()):
            with connection:
                connection.settimeout(_GLANCE)
                connection.send(msgspec.msgpack.encode(application))
                return int(connection.recv(32))
    return 0


def _start_keeper() -> socket.socket:
    address = _address()
    with discovery.locked(address.parent):
        if connection := discovery.dial(address):
            return connection
        address.unlink(missing_ok=True)
        with discovery.listen(address) as listener:
            connection = discovery.dial(address)
            assert connection
            # The shell ends at once, so the keeper is nobody's child, and outlives a worker whose group is killed.
            script, import_path = 'PYTHONPATH=$0 OPENBLAS_NUM_THREADS=1 "$@" &', map(os.path.abspath, sys.path)
            keeper = python_command("prefetch.daemon.picture_keeper", listener.fileno())
            subprocess.run(
                ["/bin/sh", "-c", script, os.pathsep.join(import_path), *keeper],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                cwd="/",
                start_new_session=True,
                check=False,
            )
    return connection


class KeeperConnection:
    """A connection to the keeper. `store` is None until that has answered, and again once it has ended."""

    def __init__(self, connection: socket.socket, setting: PictureCacheGb) -> None:
        self.store: PictureStore | None = None
        self.has_ended = False
        self._connection, self._process = connection, os.getpid()
        weakref.finalize(self, connection.close)
        lifelines = [_lifeline()[0]] if _lifeline.cache_info().currsize else []
        socket.send_fds(connection, [msgspec.msgpack.encode(Application(setting, own_cgroups()))], lifelines)

    def listen(self, seconds: float = 0) -> None:
        if self._process != os.getpid():  # a fork needs a connection of its own
            self.store, self.has_ended = None, True
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if self.has_ended or not poller.poll(1000 * seconds):
            return
        try:
            fds = socket.recv_fds(self._connection, 32, 1 + LOGS)[1]
            self.store = PictureStore(fds) if len(fds) == 1 + LOGS else None
        except BlockingIOError:  # another thread was first
            return
        except OSError:
            self.store = None
        self.has_ended = self.store is None


_CONNECTIONS: "weakref.WeakValueDictionary[object, KeeperConnection]" = weakref.WeakValueDictionary()


def connect_to_keeper(
    setting: PictureCacheGb, may_start: bool, while_waiting: Callable[[], None]
) -> KeeperConnection | None:
    """This process's connection, which its streams and threads share. None if there is no keeper, or no way to one."""
    with suppress(OSError, DaemonError):
        key = os.getpid(), _address(), setting
        if (keeper := _CONNECTIONS.get(key)) is None or keeper.has_ended:
            connection = discovery.dial(_address()) or (_start_keeper() if may_start else None)
            if connection is None:
                return None
            keeper = _CONNECTIONS[key] = KeeperConnection(connection, setting)
        deadline = time.monotonic() + _PATIENCE
        while not (keeper.store or keeper.has_ended) and time.monotonic() < deadline:
            while_waiting()
            keeper.listen(0.1)
        return keeper
    return None
