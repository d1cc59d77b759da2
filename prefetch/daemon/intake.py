"""Copies remote workers' shards into their slots in a thread, so that the daemon's loop goes on meanwhile."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from prefetch.daemon.events import WorkerId
from prefetch.ipc.protocol import Done, Report

Message = tuple[Report | None, memoryview | None]


class Intake:
    """While a worker's shard is copied, its later messages have to wait, and it must not be given up as lost."""

    def __init__(self) -> None:
        self.backlogs: dict[WorkerId, deque[Message]] = {}  # of the workers with a copy under way
        self._copies: dict[WorkerId, tuple[Done, Future[None]]] = {}
        self._thread = ThreadPoolExecutor(1, "intake")
        self._signal = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        """It is readable once a copy has ended."""
        return self._signal

    def start(self, worker: WorkerId, report: Done, copy: Callable[[], None]) -> None:
        self.backlogs[worker] = deque()
        self._copies[worker] = report, (future := self._thread.submit(copy))
        future.add_done_callback(lambda _: os.eventfd_write(self._signal, 1))

    def ended(self) -> Iterator[tuple[WorkerId, Done, Future[None], deque[Message]]]:
        os.eventfd_read(self._signal)
        for worker in [worker for worker, (_, future) in self._copies.items() if future.done()]:
            yield worker, *self._copies.pop(worker), self.backlogs.pop(worker)
