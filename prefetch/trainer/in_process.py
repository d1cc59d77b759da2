"""The backends without a daemon: `workers: 0`, where the caller makes each shard, and `backend: threads`."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

from prefetch.config.streams import Config
from prefetch.ipc.keeper_connection import picture_cache_size
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.status import Status, Verdict
from prefetch.shard.contents import Shard
from prefetch.system.inputs import Surroundings
from prefetch.system.listing_bar import ListingBar
from prefetch.system.meter import FED, Meter, Waiting
from prefetch.system.resources import usable_cores
from prefetch.system.user_code import globals_kept
from prefetch.version import VERSION
from prefetch.workers.assembly.pipeline import MeasuredShard, Pipeline
from prefetch.workers.indexing.prepare import prepare
from prefetch.workers.process.helper import Helper
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.dataloader_stream import DataLoaderStream
from prefetch.workers.storage.recent import WorkerMemory

_DEPTH = 2

_Maker = Callable[[ShardRequest, bool], MeasuredShard]  # it is also told whether training waits


class InProcessFeed:
    def __init__(self, config: Config, stream: str, rank: int, world_size: int) -> None:
        runtime, settings, here = config.runtime, config.streams[stream], Surroundings.here()
        self._name, self._started = config.name, time.monotonic()
        self._meter, self._waiting = Meter(self._started), Waiting()
        self._threads = usable_cores() if runtime.workers == "auto" else runtime.workers
        self._depth = self._threads and (_DEPTH if runtime.depth == "auto" else runtime.depth)
        self._has_helpers = runs_helpers = bool(self._threads and settings.user_code())
        seeds_globals = settings.user_code() or isinstance(settings, DataLoaderStream)
        self._guard = globals_kept if seeds_globals else nullcontext
        self._process, self._idle = os.getpid(), list[_Maker]()
        with globals_kept(), ListingBar() as bar:
            index = prepare(config, here, Recorder(bar.show), [stream])[stream]
            shared = WorkerMemory.private(max(self._threads, 1))

            def new_maker() -> _Maker:
                if runs_helpers:
                    return Helper(settings, index, rank, world_size, runtime.picture_cache_gb, here)
                pipeline = Pipeline(settings, index, Recorder(), shared, runtime.picture_cache_gb)
                return partial(pipeline.make_on_the_heap, rank=rank, world_size=world_size)

            self._new_maker = new_maker
            self._makers: list[_Maker] = [self._new_maker()]
            self._idle += self._makers
        self.info = index.info
        if self._threads and (unused := [key for key in ("remote", "metrics") if getattr(runtime, key)]):
            self.info.notes.append(f"runtime.{unused[0]} needs the daemon, and does nothing with threads.")

    def _make(self, request: ShardRequest) -> MeasuredShard:
        try:
            maker = self._idle.pop()
        except IndexError:
            self._makers.append(maker := self._new_maker())
        try:
            return maker(request, self._waiting.matters)
        finally:
            self._idle.append(maker)

    def _counted(self, made: MeasuredShard, asked_at: float) -> Shard:
        now = time.monotonic()
        self._meter.add(made.figures, made.slowest)
        self._meter.totals["waited"] += now - asked_at
        self._meter.tick(now)
        self._waiting.note_step(now - asked_at, now)
        return made.shard

    def _in_this_thread(self, request: ShardRequest) -> Shard:
        asked_at = time.monotonic()
        with self._guard():
            return self._counted(self._make(request), asked_at)

    def _taken(self, started: Future[MeasuredShard]) -> Shard:
        asked_at = time.monotonic()
        return self._counted(started.result(), asked_at)

    def shards(self, requests: Iterable[ShardRequest]) -> Generator[Shard, None, None]:
        if self._process != os.getpid():  # a fork lacks its parent's threads, and must not talk to its helpers
            self._process, self._idle = os.getpid(), []
        if not self._threads:
            yield from map(self._in_this_thread, requests)
            return
        threads, started = ThreadPoolExecutor(self._threads, "prefetchd worker"), deque[Future[MeasuredShard]]()
        try:
            for request in requests:
                started.append(threads.submit(self._make, request))
                if len(started) >= self._threads + self._depth:
                    yield self._taken(started.popleft())
            while started:
                yield self._taken(started.popleft())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def note_finishing(self, seconds: float) -> None:
        self._meter.totals["finishing"] += seconds

    def _verdict(self, now: float) -> Verdict:
        if not self._threads:
            return {"code": "cpu", "text": "Nothing is prefetched with runtime.workers: 0. Set it to auto."}
        rates, stream = self._meter.rates(now), self._meter.stream_report(now)
        waiting, half = max(rates["waited"], rates["finishing"]), sum(stream["stage_ms"].values()) / 2
        # A thread that waits for the interpreter's lock is blocked too. A helper has a lock of its own.
        is_blocked = stream["blocked_ms"] > half and (self._has_helpers or stream["stage_ms"]["read"] > half)
        if waiting < FED:
            code, remedy = "trainer", "tune the model, not the loader"
        elif rates["finishing"] > rates["waited"]:
            code, remedy = "device", "its device is slow to finish batches, so offload less"
        elif is_blocked:
            code, remedy = "storage", "they wait for I/O, so raise runtime.workers"
        else:
            code, remedy = "cpu", "they are short of CPU, so make the work cheaper"
        text = f"Training waits {min(waiting, 1):.0%} of the time, with {self._threads} threads: {remedy}."
        return {"code": code, "text": text}

    def stats(self) -> Status:
        now = time.monotonic()
        return {
            "name": self._name,
            "pid": os.getpid(),
            "version": VERSION,
            "state": "serving",
            "log": None,
            "uptime_s": now - self._started,
            "transport": "none",
            "depth": self._depth,
            "adapts": [],
            "changes": [],
            "late_shards": 0,
            "cores": usable_cores(),
            "shared_mb": 0.0,
            "picture_cache_mb": picture_cache_size() / 1e6,
            "remote_mb_per_s": 0.0,
            "remote_trouble": "",
            "restarts": 0,
            "workers": [],
            "streams": {
                self.info.name: {
                    **self._meter.stream_report(now),
                    "mb_per_image": 0.0,
                    "dtype": self.info.output.dtype,
                    "ranks": [],
                }
            },
            "verdict": self._verdict(now),
        }

    def close(self) -> None:
        for maker in self._makers:
            if isinstance(maker, Helper):
                maker.close()
