"""One trainer's session with one daemon: it asks for shards, and receives them."""

import itertools
import socket
import time

import numpy as np

from prefetch.errors import SampleError
from prefetch.ipc import serialize
from prefetch.ipc.arena import STREAMS_SLOT, Arena
from prefetch.ipc.connection import Connection, DaemonGoneError
from prefetch.ipc.discovery import read_launch
from prefetch.ipc.protocol import (
    Ask,
    GetStatus,
    Hello,
    Leave,
    Notice,
    Ping,
    Pong,
    Ready,
    Refused,
    Reply,
    ShardRequest,
    StatusReply,
    Welcome,
)
from prefetch.ipc.status import Status
from prefetch.shard.contents import Lease, Shard
from prefetch.shard.stream_info import StreamInfo
from prefetch.system.arrays import Array
from prefetch.system.clock import WakingClock
from prefetch.system.listing_bar import ListingBar
from prefetch.trainer.leases import Leases

MOST_LEASES = 4  # a trainer that holds more batches gets copies, so that memory stays bounded

_PING_EVERY = 0.5  # seconds


class NonsenseError(Exception):
    """A remote worker's shard cannot be unpacked, or is not to be trusted."""


def _shard_in(memory: Array, remote: bool) -> Shard:
    try:
        shard = serialize.load(memory, remote)
        if not isinstance(shard, Shard):
            raise TypeError(f"it is a {type(shard).__name__}")
    except Exception as error:
        if remote:
            raise NonsenseError from None
        raise SampleError(f"A shard cannot be unpacked in the trainer: {type(error).__name__}: {error}") from error
    return shard


class Session:
    def __init__(self, connection: socket.socket, hello: Hello, timeout: float) -> None:
        self._connection = opened = Connection(connection, timeout)
        self._replies: dict[int, Ready | Refused | None] = {}  # for each awaited ticket
        self._tickets = itertools.count()
        self._released: list[int] = []
        self._doubted: set[int] = set()  # tickets that were answered before a remote worker was refused
        self.notices: list[str] = []
        self.finishing = 0.0  # seconds that are yet to be reported
        # The leases keep the connection open: to the daemon, a closed one means that nothing is held. A child closes
        # its copy, which would hide its parent's death.
        self._leases = Leases(on_fork=lambda: opened.close())
        opened.send(hello)
        with ListingBar() as bar:
            while not isinstance(welcome := self._hear(with_fds=True), Welcome):
                bar.show(welcome.listing if isinstance(welcome, Pong) else "")
        self.window, self._shared, opened.timeout = welcome.window, welcome.shared, welcome.timeout
        self.arena = Arena(opened.fds[0])
        self.info: StreamInfo = self.arena.read(STREAMS_SLOT).streams[welcome.stream]
        self.info.notes.extend([welcome.warning] if welcome.warning else [])
        self.variables = read_launch(self.arena).surroundings.variables  # the daemon's environment

    def _hear(self, needed: int | None = None, with_fds: bool = False) -> Reply:
        reply = self._connection.receive(with_fds)
        clock, pinged_at = WakingClock(), -_PING_EVERY
        while reply is None:
            now = clock()
            if now > self._connection.timeout:
                raise self._connection.silent()
            if now - pinged_at >= _PING_EVERY:
                self._connection.send(Ping(needed))
                pinged_at = now
            reply = self._connection.receive(with_fds)
        if isinstance(reply, Notice):
            self.notices.append(reply.text)
            self._doubted = {ticket for ticket, earlier in self._replies.items() if earlier}
        if isinstance(reply, Ready | Refused) and reply.ticket in self._replies:
            self._replies[reply.ticket] = reply
        return reply

    def ask(
        self, request: ShardRequest | None, taken: int | None = None, waited: float = 0.0, local_only: bool = False
    ) -> int:
        """Gives the request's ticket."""
        released, self._released = self._released + self._leases.ended(), []
        ticket = next(self._tickets)  # never used twice, whenever an interrupt comes
        if request:
            self._replies[ticket] = None
        finishing, self.finishing = (0.0, self.finishing) if taken is None else (self.finishing, 0.0)
        self._connection.send(Ask(request, ticket, released, taken, waited, finishing, local_only))
        return ticket

    def cancel(self, tickets: list[int]) -> None:
        """The daemon learns of it with the next message."""
        for ticket in tickets:
            self._replies.pop(ticket, None)
        self._released += tickets

    def take(self, ticket: int) -> tuple[Shard, float]:
        """The shard, and the seconds spent waiting for it."""
        if not self._connection.close.alive:  # in a forked child, where the parent's shards are not ours to hold
            raise DaemonGoneError
        start = time.perf_counter()
        while (reply := self._replies[ticket]) is None:
            if not isinstance(self._hear(ticket), Ready | Refused):
                self.ask(None)  # memory may be short, so let go of what we can
        waited = time.perf_counter() - start
        if isinstance(reply, Refused):
            raise reply.failure.error()
        while reply.remote and self._connection.has_news():
            self._hear()
        if reply.remote and ticket in self._doubted:
            self.cancel([ticket])
            raise NonsenseError
        self.window = reply.window
        view = self.arena.private_view if self._shared else self.arena.view
        memory = np.frombuffer(view(reply.slot, reply.size), np.uint8)
        del self._replies[ticket]
        if len(self._leases) >= MOST_LEASES:
            self._released.append(ticket)
            return _shard_in(memory.copy(), reply.remote), waited
        self._leases.start(ticket, memory)
        shard = _shard_in(memory, reply.remote)
        shard.lease = None if self._shared else Lease(reply.slot, reply.generation, memory)
        return shard, waited

    def stats(self) -> Status:
        self._connection.send(GetStatus())
        while not isinstance(reply := self._hear(), StatusReply):
            pass
        return reply.report

    def close(self) -> None:
        self.arena.close()
        if self._connection.close.alive:
            self._connection.timeout = 0  # a stopped daemon must not hold up the trainer's exit
            self.cancel(list(self._replies))
            self.ask(None)
            self._connection.send(Leave())
