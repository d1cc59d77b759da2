"""A connection to a daemon. No call waits for ever on one that is silent."""

import select
import socket
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from prefetch.errors import ConfigError, DaemonError
from prefetch.ipc.discovery import clear, dial, locked, runtime_folder
from prefetch.ipc.protocol import (
    MAX_MESSAGE,
    ClientMessage,
    GetStatus,
    Refused,
    Reply,
    StatusReply,
    Stop,
    encode,
    reply_decoder,
)
from prefetch.ipc.status import Status
from prefetch.system.clock import WakingClock

R = TypeVar("R", bound=Reply)

_GLANCE = 0.05  # seconds


class DaemonGoneError(DaemonError):
    def __init__(self, message: str = "The daemon has ended.", trace: str = "") -> None:
        super().__init__(message, trace)


class Connection:
    def __init__(self, connection: socket.socket, timeout: float = 10.0) -> None:
        self.timeout = timeout
        self.fds: list[int] = []  # those received
        self._connection = connection
        self._buffer = memoryview(bytearray(MAX_MESSAGE))
        self.close = weakref.finalize(self, connection.close)
        connection.settimeout(_GLANCE)

    @classmethod
    def to(cls, address: Path) -> "Connection":
        if connection := dial(address):
            return cls(connection)
        raise DaemonGoneError

    def silent(self) -> DaemonError:
        return DaemonError(f"The daemon has not answered for {self.timeout:g} s. Is its process stopped?")

    def send(self, request: ClientMessage) -> None:
        data = encode(request)
        if len(data) > MAX_MESSAGE:
            raise ConfigError(f"A batch's indices take {len(data):,} bytes, more than the limit of {MAX_MESSAGE:,}.")
        for _ in range(int(self.timeout / _GLANCE) + 1):
            try:
                self._connection.send(data)
            except TimeoutError:
                continue
            except OSError:  # `receive` reports it, after any last words
                pass
            return
        raise self.silent()

    def has_news(self) -> bool:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(0))

    def receive(self, with_fds: bool = False) -> Reply | None:
        """None after a glance. Raises the daemon's error if it ends the conversation."""
        data: bytes | memoryview
        try:
            if with_fds:
                data, self.fds, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE, 1)
            else:
                data = self._buffer[: self._connection.recv_into(self._buffer)]
        except (TimeoutError, ConnectionResetError):  # a reset comes first, and then the daemon's last words
            return None
        except OSError:
            data = b""
        if not data:
            raise DaemonGoneError
        try:
            reply = reply_decoder.decode(data)
        except msgspec.DecodeError:
            raise DaemonError("The daemon runs another release of prefetchd. Restart it.") from None
        if isinstance(reply, Refused) and reply.ticket is None:
            raise reply.failure.error()
        return reply

    def ask(self, request: ClientMessage, expected: type[R]) -> R:
        self.send(request)
        clock = WakingClock()
        while clock() < self.timeout:
            if isinstance(reply := self.receive(), expected):
                return reply
        raise self.silent()

    def status(self) -> Status:
        return self.ask(GetStatus(), StatusReply).report

    def stop(self) -> None:
        """Returns once the daemon and its workers have ended."""
        with suppress(DaemonGoneError):
            self.ask(Stop(), StatusReply)


def running_daemons() -> dict[Path, Status]:
    """The status of each of this user's daemons that answers, by its address."""
    folder, reports = runtime_folder(), {}
    for address in sorted(folder.glob("*.sock")):
        with locked(folder):
            connection = dial(address)
            if connection is None:
                clear(address)
                continue
        line = Connection(connection, timeout=3)
        try:
            reports[address] = line.status()
        except DaemonError:
            pass
        finally:
            line.close()
    return reports


def find_daemon(name: str) -> Path:
    """By its name or its process id."""
    reports = running_daemons()
    found = {address: report for address, report in reports.items() if name in (report["name"], str(report["pid"]))}
    # One whose last trainer has just left does not make the name ambiguous.
    found = {address: report for address, report in found.items() if report["state"] != "ending"} or found
    if len(found) == 1:
        return next(iter(found))
    candidates = ", ".join(f"{report['name']} (process {report['pid']})" for report in (found or reports).values())
    if found:
        raise DaemonError(f"{name!r} is ambiguous: {candidates}. Give the process id instead.")
    running = f"Running: {candidates}." if candidates else "Start one with `prefetchd start CONFIG --detach`."
    raise DaemonGoneError(f"No daemon named {name!r} is running. {running}")
