"""Starts a private daemon and a simulated trainer, for `bench` and `tune` to measure."""

import itertools
import secrets
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import psutil

from prefetch.config.streams import Config
from prefetch.errors import ConfigError, DaemonError
from prefetch.ipc.connection import Connection, find_daemon
from prefetch.ipc.protocol import Pong, Scale, ShardRequest
from prefetch.ipc.status import Status
from prefetch.sampling.plan import Position
from prefetch.shard.contents import Shard
from prefetch.shard.unfinished import Offload
from prefetch.trainer.daemon_feed import DaemonFeed
from prefetch.trainer.feed import Feed
from prefetch.trainer.loader import requests_from

Deliver = Callable[[Feed, Iterator[ShardRequest]], Generator[Shard, None, None]]


@dataclass(frozen=True)
class Throughput:
    images_per_s: float
    waiting: float  # the share of the trainer's time
    cpu_ms: float  # for an image, in the workers and the collector
    next_ms: float = 0.0  # the median time for which the trainer waits for a step


class Harness:
    def __init__(
        self,
        config: Config,
        stream: str | None,
        ranks: int,
        repeat_samples: int | None = None,
        offload: Offload | None = None,
        deliver: Deliver = lambda feed, requests: feed.shards(requests),
    ) -> None:
        """With `repeat_samples` it gives about that many samples over and over, so that a cache is soon warm."""
        if config.runtime.workers == 0:
            raise ConfigError("runtime.workers is 0, so there is no pipeline to measure. Set it to auto.")
        if config.runtime.backend == "threads":
            raise ConfigError("runtime.backend is threads, and only the daemon can be measured. Set it to auto.")
        key, name = secrets.token_hex(8), config.stream_name(stream)
        config = msgspec.structs.replace(config, name=f"{config.name}-{key[:4]}")  # keeps the real name unambiguous
        if config.runtime.picture_cache_gb == "auto":  # while it fills, no two measurements can be compared
            runtime = msgspec.structs.replace(config.runtime, picture_cache_gb=0)
            config = msgspec.structs.replace(config, runtime=runtime)
        with ExitStack() as stack:
            self._feeds = [
                stack.enter_context(closing(DaemonFeed.private(config, key, name, rank, ranks)))
                for rank in range(ranks)
            ]
            self._connection = Connection.to(find_daemon(config.name))
            stack.callback(self._stop)
            self.info = self._feeds[0].info
            schedule = self.info.schedule(ranks)
            self._cycle = repeat_samples and -(-repeat_samples // schedule.batch_size)

            def requests() -> Iterator[ShardRequest]:
                endless = requests_from(schedule, Position(0, 0), offload)
                return itertools.cycle(itertools.islice(endless, self._cycle)) if self._cycle else endless

            self._shards = [stack.enter_context(closing(deliver(feed, requests()))) for feed in self._feeds]
            for _ in range(self._cycle or 1):
                self._step()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def _stop(self) -> None:
        with suppress(DaemonError):
            self._connection.stop()

    def _step(self) -> int:
        return sum(next(shards).samples for shards in self._shards)

    def next_batch(self) -> Any:
        """For a harness of one rank."""
        (shards,) = self._shards
        return next(shards).value

    def status(self) -> Status:
        return self._connection.status()

    def adjust(self, workers: int, depth: int) -> None:
        self._connection.ask(Scale(workers, depth=depth), Pong)

    def _cpu_seconds(self, report: Status) -> float:
        total = 0.0
        for pid in (report["pid"], *(worker["pid"] for worker in report["workers"])):
            with suppress(psutil.NoSuchProcess):
                total += sum(psutil.Process(pid).cpu_times()[:2])
        return total

    def measure(self, seconds: float, step_ms: float = 0) -> Throughput:
        # New workers and slots are slow, and shards that were made beforehand are free.
        while not all(worker["shards"] for worker in self.status()["workers"]):
            self._step()
        for _ in range(2 * self._feeds[0].session.window):
            self._step()
        report = self.status()
        cpu, start = self._cpu_seconds(report), time.perf_counter()
        images, waits, elapsed = 0, [], 0.0
        while elapsed < seconds:
            images += self._step()
            waits.append(time.perf_counter() - start - elapsed)
            if step_ms:
                time.sleep(step_ms / 1000)
            elapsed = time.perf_counter() - start
        cpu_ms = 1000 * (self._cpu_seconds(report) - cpu) / images
        return Throughput(images / elapsed, sum(waits) / elapsed, cpu_ms, 1000 * statistics.median(waits))
