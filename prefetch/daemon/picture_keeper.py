"""The process that owns the picture cache's memory. It hands that to workers, and shrinks it when memory runs short.

It is a process of its own because it has to outlast workers and daemons, and must look at the free memory even while a
trainer holds Python's interpreter lock. It is started with the descriptor of its listening socket.
"""

import os
import resource
import selectors
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from prefetch.ipc.keeper_connection import Application, allowance
from prefetch.ipc.picture_store import PictureStore
from prefetch.system.inputs import stamp
from prefetch.system.resources import available_memory

_LINGER = 1.0  # seconds without a holder, in which a dead worker's replacement may come
_UNUSED = 600.0  # seconds after which pictures that nobody reads make room for others
_FASTEST_GROWTH = 20e9  # bytes a second. The keeper looks again before a trainer could have taken all that is free.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25


class Keeper:
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._address = listener, Path(listener.getsockname())
        self._bound = stamp(self._address)
        self._store = PictureStore.create(psutil.virtual_memory().total)
        self._holders: dict[object, Application] = {}  # by their connections and lifelines
        self._lifelines: dict[int, int] = {}  # each pipe's descriptor, by its inode
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def run(self) -> None:
        """Until nobody holds the cache, no memory is left for it, or a cleaner of /tmp has deleted its socket."""
        held_at, pause = time.monotonic(), _LONGEST_PAUSE
        while time.monotonic() - held_at < _LINGER and stamp(self._address) == self._bound:
            for ready, _ in self._selector.select(pause):
                ready.data(ready.fileobj)
            if self._holders:
                held_at, free = time.monotonic(), self._free_memory()
                if not self._fit_into(free):
                    break
                pause = min(max(free / _FASTEST_GROWTH, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._store.shrink_to(0)  # an idle worker may hold the descriptors for long
        if stamp(self._address) == self._bound:
            self._address.unlink(missing_ok=True)

    def _free_memory(self) -> int:
        """Of the holder that has the least."""
        return min(available_memory(cgroups=one) for one in {holder.cgroups for holder in self._holders.values()})

    def _fit_into(self, free: int) -> bool:
        """Whether there is room for a cache at all."""
        memory = free + self._store.size()
        limit = max(allowance("auto", memory), *(allowance(one.setting, memory) for one in self._holders.values()))
        self._store.shrink_to(limit)
        self._store.forget_unused(_UNUSED)
        return limit > 0

    def _accept(self, listener: socket.socket) -> None:
        self._selector.register(listener.accept()[0], selectors.EVENT_READ, self._hear)

    def _hear(self, connection: socket.socket) -> None:
        with suppress(OSError, msgspec.DecodeError):  # the holder has gone
            data, lifelines, _, _ = socket.recv_fds(connection, 1 << 16, 1)
            application = msgspec.msgpack.decode(data, type=Application)
            if application.is_leaving and not self._holders:
                self._address.unlink(missing_ok=True)  # which ends `run`
            if application.setting:
                self._holders[connection] = application
            for pipe in lifelines:
                self._watch(pipe, application)
            size = str(self._store.size()).encode()
            socket.send_fds(connection, [size], self._store.descriptors() if application.setting else [])
            return
        self._holders.pop(connection, None)
        self._selector.unregister(connection)
        connection.close()

    def _watch(self, pipe: int, application: Application) -> None:
        """Every epoch's workers bring their trainer's pipe again."""
        if self._lifelines.setdefault(os.fstat(pipe).st_ino, pipe) != pipe:
            os.close(pipe)
            return
        self._holders[pipe] = application
        self._selector.register(pipe, selectors.EVENT_READ, self._trainer_ended)

    def _trainer_ended(self, pipe: int) -> None:
        del self._holders[pipe], self._lifelines[os.fstat(pipe).st_ino]
        self._selector.unregister(pipe)
        os.close(pipe)


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each worker takes a descriptor
    Keeper(socket.socket(fileno=int(sys.argv[1]))).run()
