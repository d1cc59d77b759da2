"""The daemon's end of its connections to trainers and commands. Nothing here ever blocks."""

import os
import select
import socket
import struct
from collections import deque
from collections.abc import Sequence

import msgspec

from prefetch.ipc.protocol import MAX_MESSAGE, ClientMessage, Hello, Reply, client_message_decoder, encode
from prefetch.system.meter import Waiting

_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


class BadMessageError(Exception):
    pass


class Client:
    _buffer = memoryview(bytearray(MAX_MESSAGE + 1))

    def __init__(self, connection: socket.socket, poller: select.epoll) -> None:
        self.id = connection.fileno()
        self.pid, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        self.is_owner = uid == os.geteuid()
        self.hello: Hello | None = None
        self.holds_daemon = False
        self.took_at = 0.0  # when it last took a shard
        self.waiting = Waiting()
        self._connection, self._poller = connection, poller
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self.is_congested = False
        connection.setblocking(False)
        poller.register(connection, select.EPOLLIN)

    def receive(self) -> ClientMessage | None:
        """The next request, if one is there. Raises ConnectionError once the other side is gone."""
        try:
            size = self._connection.recv_into(self._buffer)
        except BlockingIOError:
            return None
        if not size:
            raise ConnectionResetError
        if size > MAX_MESSAGE:
            raise BadMessageError(f"The message is larger than the limit of {MAX_MESSAGE:,} bytes.")
        try:
            return client_message_decoder.decode(self._buffer[:size])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessageError(f"The message is not one of this release's: {error}.") from None

    def send(self, reply: Reply, fds: Sequence[int] = ()) -> None:
        self._outbox.append((encode(reply), fds))
        self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                data, fds = self._outbox[0]
                if fds:
                    socket.send_fds(self._connection, [data], fds)
                else:
                    self._connection.send(data)
                self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:  # it is gone, and the next `receive` says so
            self._outbox.clear()
        if self.is_congested != bool(self._outbox):
            self.is_congested = not self.is_congested
            self._poller.modify(self._connection, select.EPOLLIN | (select.EPOLLOUT if self.is_congested else 0))

    def close(self) -> None:
        self._poller.unregister(self._connection)
        self._connection.close()
