"""A ZeroMQ socket on which the collector talks to workers. Nothing here ever blocks."""

from contextlib import suppress
from typing import Any

import msgspec
import zmq

from prefetch.daemon.events import WorkerId
from prefetch.ipc.protocol import MAX_MESSAGE, Instruction, Report, encode, report_decoder

# As plain numbers, since arithmetic on pyzmq's enums costs as much as a send.
_MORE, _NOBLOCK, _EVENTS, _READABLE = int(zmq.SNDMORE), int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)


class WorkerSocket:
    def __init__(self, context: zmq.Context[Any], endpoint: str, **options: object) -> None:
        self._socket: zmq.Socket[bytes] = context.socket(zmq.ROUTER)
        for name, value in {"linger": 0, **options}.items():
            setattr(self._socket, name, value)
        self.bind(endpoint)

    def bind(self, endpoint: str) -> None:
        self._socket.bind(endpoint)

    def fileno(self) -> int:
        """It signals only changes, so call `receive` until it gives None before waiting on it."""
        return self._socket.fileno()

    def receive(self) -> tuple[WorkerId, Report | None, memoryview | None] | None:
        """The sender, its report (None if it is unreadable), and the shard that came with it."""
        if not int(self._socket.get(_EVENTS)) & _READABLE:
            return None
        worker, frames = self._socket.recv(), [self._socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._socket.recv(copy=False))
        report = None
        if len(frames) <= 2 and len(frames[0]) <= MAX_MESSAGE:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                report = report_decoder.decode(frames[0].buffer)
        return worker, report, frames[1].buffer if len(frames) == 2 else None

    def send(self, worker: WorkerId, instruction: Instruction) -> None:
        """What a vanished worker misses is made up for when it is declared lost."""
        self._socket.send(worker, _MORE | _NOBLOCK)
        self._socket.send(encode(instruction), _NOBLOCK)
