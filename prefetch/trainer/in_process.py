"""`workers: 0`: each shard is made by the caller, when it is asked for."""

import os
import time
from collections.abc import Generator, Iterable
from contextlib import nullcontext

from prefetch.config.streams import Config
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.ipc.status import Status
from prefetch.shard.contents import Shard
from prefetch.system.inputs import Surroundings
from prefetch.system.listing_bar import ListingBar
from prefetch.system.meter import Meter
from prefetch.system.resources import usable_cores
from prefetch.system.user_code import globals_kept
from prefetch.version import VERSION
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.assembly.prepare import prepare
from prefetch.workers.recorder import Recorder


class InProcessFeed:
    def __init__(self, config: Config, stream: str, rank: int, world_size: int) -> None:
        self._name, self._rank, self._world_size = config.name, rank, world_size
        self._started = time.monotonic()
        self._recorder, self._meter = Recorder(), Meter(self._started)
        self._guard = globals_kept if config.streams[stream].user_code() else nullcontext
        with globals_kept(), ListingBar() as bar:
            index = prepare(config, Surroundings.here(), Recorder(bar.show), [stream])[stream]
            self._pipeline = Pipeline(config.streams[stream], index, self._recorder)
        self.info = index.info

    def _make(self, want: Want) -> Shard:
        cpu = time.thread_time()
        with self._guard():
            shard = self._pipeline.make_shard(want, self._rank, self._world_size, Memory())
        self._meter.add(self._recorder.counts | {"cpu": time.thread_time() - cpu}, self._recorder.slowest())
        self._meter.tick(time.monotonic())
        return shard

    def shards(self, wants: Iterable[Want]) -> Generator[Shard, None, None]:
        for want in wants:
            yield self._make(want)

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
            "depth": 0,
            "cores": usable_cores(),
            "shared_mb": 0.0,
            "remote_mb_per_s": 0.0,
            "remote_trouble": "",
            "restarts": 0,
            "workers": [],
            "streams": {self.info.name: {**self._meter.stream_report(now), "mb_per_image": 0.0, "ranks": []}},
            "verdict": {"code": "cpu", "text": "Nothing is prefetched with runtime.workers: 0. Set it to auto."},
        }

    def close(self) -> None:
        pass
