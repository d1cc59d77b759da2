"""Shards from a daemon, asked for ahead of time, and asked for again from the next daemon if this one dies."""

import json
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefetch.clock import WakingClock
from prefetch.config import Config, digest, stamp
from prefetch.differences import differences
from prefetch.errors import DaemonError
from prefetch.protocol import Hello, Launch, Want
from prefetch.rendezvous import dial, dial_or_start, runtime_folder
from prefetch.settings import START_PATIENCE, stated
from prefetch.shard import Shard
from prefetch.trainer.line import DaemonGoneError, find_daemon
from prefetch.trainer.session import Session
from prefetch.version import VERSION

_DEATHS_IN_A_ROW = 6
_MOST_CODE_VERSIONS = 8


def launch_of(config: Config, key: str, stays: bool, log: Path | None = None) -> Launch:
    """`key` is the config's. A daemon that stays serves every Loader with these streams, whatever its `runtime`."""
    address = runtime_folder() / f"{key if stays else digest(key, config.runtime)}.sock"
    brief, modules = b"", set()
    if config.runtime.remote:
        brief = json.dumps({"streams": stated(config.streams), "reference": config.reference}).encode()
        modules = {str(root) for s in config.streams.values() for code in s.user_code() if (root := code.root())}
    log = log or address.with_suffix(".log")
    return Launch(
        config.name, config.runtime, pickle.dumps(config), brief, sorted(modules), stays, str(address), str(log)
    )


def reach_daemon(config: Config, key: str) -> tuple[socket.socket, bool]:
    """A connection to the daemon from `prefetchd start`, or else to one for this `runtime`, and whether it is new."""
    if connection := dial(runtime_folder() / f"{key}.sock"):
        return connection, False
    return dial_or_start(launch_of(config, key, stays=False))


class DaemonFeed:
    def __init__(self, reach: Callable[[bool], socket.socket], hello: Hello) -> None:
        """`reach(again)` connects to the daemon."""
        self._reach, self._hello = reach, hello
        self._deaths = 0
        self._listening = threading.RLock()  # `stats` may come from a logging thread
        self.session = self._attach(again=False)
        self.info = self.session.info

    @classmethod
    def for_config(cls, config: Config, stream: str, rank: int, world_size: int) -> "DaemonFeed":
        key = first_key = config.key()

        def reach(again: bool) -> socket.socket:
            if again and config.key() != first_key:
                raise DaemonError("The daemon has ended, and its source files have changed since it started.")
            return reach_daemon(config, key)[0]

        # Only a daemon knows which modules the user's code imports. One that runs older ones is passed over.
        for _ in range(_MOST_CODE_VERSIONS):
            feed = cls(reach, Hello(VERSION, stream, rank, world_size))
            stamps = {path: stamp(path) for path in feed.info.code_stamps}
            if stamps == feed.info.code_stamps:
                return feed
            feed.close()
            key = digest(key, list(stamps.values()))
        raise DaemonError(f"The code of the stream {stream} keeps changing while daemons start.")

    @classmethod
    def private(cls, config: Config, key: str, stream: str, rank: int = 0, world_size: int = 1) -> "DaemonFeed":
        """On a daemon that serves only those who know `key`."""
        return cls(lambda again: reach_daemon(config, key)[0], Hello(VERSION, stream, rank, world_size))

    @classmethod
    def for_name(cls, name: str, stream: str | None, rank: int, world_size: int, wait: float) -> "DaemonFeed":
        address: Path | None = None

        def reach(again: bool) -> socket.socket:
            nonlocal address
            clock = WakingClock()
            while True:
                try:
                    if address and (connection := dial(address)):
                        return connection
                    address = find_daemon(name)
                except DaemonGoneError as error:
                    if clock() >= wait:
                        raise DaemonError(error.message) from None
                    time.sleep(0.05)

        return cls(reach, Hello(VERSION, stream or "", rank, world_size))

    def _attach(self, again: bool) -> Session:
        while True:
            try:
                return Session(self._reach(again), self._hello, START_PATIENCE)
            except DaemonGoneError:
                self._count_death()

    def _count_death(self) -> None:
        self._deaths += 1
        if self._deaths >= _DEATHS_IN_A_ROW:
            self._deaths = 0
            raise DaemonError(
                f"The daemon has died {_DEATHS_IN_A_ROW} times in a row. Its log is in {runtime_folder()}. "
                "If that shows nothing, the system may have killed it for lack of memory."
            ) from None

    def _reattach(self) -> None:
        self._count_death()
        session = self._attach(again=True)
        before, now = (
            info.identity() | {f"the size and time of {path}": both for path, both in info.code_stamps.items()}
            for info in (self.info, session.info)
        )
        if changes := differences(before, now, "before", "now"):
            session.close()
            raise DaemonError(f"The daemon has ended, and the new one serves something else: {changes}.") from None
        self.session.close()
        self.session = session

    def shards(self, wants: Iterable[Want]) -> Generator[Shard, None, None]:
        queue = _Queue(iter(wants))
        try:
            while queue.fill(self.session):
                # Not bound to a name, which would hold its lease while the trainer runs.
                yield self._next(queue)
        finally:
            queue.cancel()

    def _next(self, queue: "_Queue") -> Shard:
        with self._listening:
            while True:
                try:
                    queue.fill(self.session)
                    shard = queue.take()
                except DaemonGoneError:
                    self._reattach()
                else:
                    self._deaths = 0
                    return shard

    def stats(self) -> dict[str, Any]:
        with self._listening:
            try:
                return self.session.stats()
            except DaemonGoneError:
                self._reattach()
                return self.session.stats()

    def close(self) -> None:
        with suppress(DaemonError):
            self.session.close()


class _Queue:
    """The wants that have been asked for, oldest first."""

    def __init__(self, wants: Iterator[Want]) -> None:
        self._wants = wants
        self._session: Session | None = None
        self._asked: deque[tuple[Want, int]] = deque()

    def fill(self, session: Session) -> bool:
        """Whether there is any."""
        if session is not self._session:
            self._session, self._asked = session, deque((want, session.ask(want)) for want, _ in self._asked)
        while len(self._asked) < session.window and (want := next(self._wants, None)):
            self._asked.append((want, session.ask(want)))
        return bool(self._asked)

    def take(self) -> Shard:
        session, ticket = self._session, self._asked[0][1]
        assert session
        shard, waited = session.take(ticket)
        self._asked.popleft()
        want = next(self._wants, None) if len(self._asked) < session.window else None
        new_ticket = session.ask(want, ticket, waited)
        if want:
            self._asked.append((want, new_ticket))
        return shard

    def cancel(self) -> None:
        if self._session:
            self._session.cancel([ticket for _, ticket in self._asked])
