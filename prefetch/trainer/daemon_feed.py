"""Shards from a daemon, asked for ahead of time, and asked for again from the next daemon if this one dies."""

import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from prefetch.config.sections import START_PATIENCE
from prefetch.config.streams import Config
from prefetch.errors import DaemonError
from prefetch.ipc.connection import DaemonGoneError, find_daemon
from prefetch.ipc.discovery import dial, dial_or_start, runtime_folder
from prefetch.ipc.protocol import Hello, Launch, ShardRequest
from prefetch.ipc.status import Status
from prefetch.shard.contents import Shard
from prefetch.shard.stream_info import StreamInfo
from prefetch.system.clock import WakingClock
from prefetch.system.differences import differences
from prefetch.system.inputs import Surroundings, digest
from prefetch.trainer.session import NonsenseError, Session
from prefetch.version import VERSION

_DEATHS_IN_A_ROW = 6


def launch_of(config: Config, key: str, here: Surroundings, stays: bool, log: Path | None = None) -> Launch:
    """`key` is the config's. A daemon that stays serves every Loader with these streams, whatever its `runtime`."""
    address = runtime_folder() / f"{key if stays else digest(key, config.runtime)}.sock"
    brief, modules = b"", set()
    if config.runtime.remote:
        runtime = {"picture_cache_gb": config.runtime.picture_cache_gb}
        content = {"streams": config.streams, "reference": config.reference, "runtime": runtime}
        brief = msgspec.json.encode(content, enc_hook=str)
        modules = {str(root) for s in config.streams.values() for code in s.user_code() for root in code.roots()}
    log = log or address.with_suffix(".log")
    return Launch(
        config.name, config.runtime, pickle.dumps(config), brief, sorted(modules), stays, str(address), str(log), here
    )


def reach_daemon(config: Config, key: str, here: Surroundings) -> tuple[socket.socket, bool]:
    """A connection to the daemon from `prefetchd start`, or else to one for this `runtime`, and whether it is new."""
    if connection := dial(runtime_folder() / f"{key}.sock"):
        return connection, False
    return dial_or_start(launch_of(config, key, here, stays=False))


def key_for_start(config: Config, here: Surroundings) -> str:
    """The config's key, or the next one if a daemon with other inputs has that."""
    key = config.key()
    while connection := dial(runtime_folder() / f"{key}.sock"):
        with closing(Session(connection, Hello(VERSION), START_PATIENCE)) as session:
            changes = session.info.inputs.changes(here.variables)
        if not changes:
            break
        key = digest(key, changes)
    return key


class _Route:
    """The way to a daemon that computes what this Loader would. One that does not is passed over, for the next key."""

    def __init__(self, config: Config, key: str) -> None:
        self._config, self._key, self.here = config, key, Surroundings.here()
        self.is_own = False  # whether this Loader started the daemon
        self._made_at = time.monotonic()

    def changes_to(self, info: StreamInfo) -> dict[str, object]:
        """An index that is younger than this Loader has seen the files as they are."""
        inputs = replace(info.inputs, stamps={}) if info.listed_at > self._made_at else info.inputs
        return inputs.changes(self.here.variables)

    def __call__(self) -> socket.socket:
        connection, self.is_own = reach_daemon(self._config, self._key, self.here)
        return connection

    def passes_over(self, changes: Mapping[str, object]) -> bool:
        if changes and not self.is_own:
            self._key = digest(self._key, changes)
            return True
        return False


class _OtherEnvironmentError(Exception):
    """A worker has read a variable that has another value in this Loader."""


class DaemonFeed:
    def __init__(self, reach: Callable[[], socket.socket], hello: Hello, route: _Route | None = None) -> None:
        """`reach` connects to the daemon. With a `route`, the daemon's inputs have to be this Loader's."""
        self._reach, self._hello, self._route = reach, hello, route
        self._deaths = 0
        self._listening = threading.RLock()  # `stats` may come from a logging thread
        self.session = self._attach()
        self.info = self.session.info

    @classmethod
    def for_config(cls, config: Config, stream: str, rank: int, world_size: int) -> "DaemonFeed":
        route = _Route(config, config.key())
        return cls(route, Hello(VERSION, stream, rank, world_size), route)

    @classmethod
    def private(cls, config: Config, key: str, stream: str, rank: int = 0, world_size: int = 1) -> "DaemonFeed":
        """On a daemon that serves only those who know `key`."""
        return cls(_Route(config, key), Hello(VERSION, stream, rank, world_size))

    @classmethod
    def for_name(cls, name: str, stream: str | None, rank: int, world_size: int, wait: float) -> "DaemonFeed":
        address: Path | None = None

        def reach() -> socket.socket:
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

    def _attach(self) -> Session:
        route = self._route
        while True:
            try:
                session = Session(self._reach(), self._hello, START_PATIENCE)
            except DaemonGoneError:
                self._count_death()
                continue
            if not route or route.is_own or not route.passes_over(route.changes_to(session.info)):
                return session
            session.close()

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
        for path in self.info.pinned.changes({}):
            raise DaemonError(f"The daemon has ended, and {path} has changed since it started.") from None
        session = self._attach()
        if changes := differences(self.info.identity(), session.info.identity(), "before", "now"):
            session.close()
            raise DaemonError(f"The daemon has ended, and the new one serves something else: {changes}.") from None
        self.session.close()
        self.session = session

    def shards(self, requests: Iterable[ShardRequest]) -> Generator[Shard, None, None]:
        queue = _Queue(iter(requests))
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
                    shard = queue.take(self._check_variables)
                except (DaemonGoneError, _OtherEnvironmentError):
                    self._reattach()
                else:
                    self._deaths = 0
                    return shard

    def _check_variables(self, shard: Shard) -> None:
        """The index cannot know of variables that only some samples read."""
        if self._route and shard.variables:
            ours, theirs = self._route.here.variables, self.session.variables
            if self._route.passes_over({k: ours.get(k) for k in shard.variables if ours.get(k) != theirs.get(k)}):
                raise _OtherEnvironmentError

    def note_finishing(self, seconds: float) -> None:
        self.session.finishing += seconds

    def stats(self) -> Status:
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
    """The requests that have been sent, oldest first."""

    def __init__(self, requests: Iterator[ShardRequest]) -> None:
        self._requests = requests
        self._session: Session | None = None
        self._asked: deque[tuple[ShardRequest, int]] = deque()

    def fill(self, session: Session) -> bool:
        """Whether there is any."""
        if session is not self._session:
            self._session, self._asked = session, deque((request, session.ask(request)) for request, _ in self._asked)
        while len(self._asked) < session.window and (request := next(self._requests, None)):
            self._asked.append((request, session.ask(request)))
        return bool(self._asked)

    def take(self, check: Callable[[Shard], None]) -> Shard:
        session, ticket = self._session, self._asked[0][1]
        assert session
        try:
            shard, waited = session.take(ticket)
        except NonsenseError:
            self._asked[0] = self._asked[0][0], session.ask(self._asked[0][0], local_only=True)
            shard, waited = session.take(self._asked[0][1])
        shard.notes += session.notices
        check(shard)
        self._asked.popleft()
        request = next(self._requests, None) if len(self._asked) < session.window else None
        new_ticket = session.ask(request, ticket, waited)
        if request:
            self._asked.append((request, new_ticket))
        return shard

    def cancel(self) -> None:
        if self._session:
            self._session.cancel([ticket for _, ticket in self._asked])
