"""`workers: 0`: each shard is made by the caller, when it is asked for."""

import os
import time
from collections.abc import Generator, Iterable
from contextlib import nullcontext
from typing import Any

from prefetch.config import Config
from prefetch.inputs import Surroundings
from prefetch.meter import Meter
from prefetch.parcel import Memory
from prefetch.protocol import Want
from prefetch.shard import Shard
from prefetch.waiting import ListingBar
from prefetch.workers.journal import Journal
from prefetch.workers.pipeline import Pipeline
from prefetch.workers.prepare import prepare
from prefetch.workers.usercode import globals_kept


class InProcessFeed:
    def __init__(self, config: Config, stream: str, rank: int, world_size: int) -> None:
        self._name, self._rank, self._world_size = config.name, rank, world_size
        self._journal, self._meter = Journal(), Meter(time.monotonic())
        self._guard = globals_kept if config.streams[stream].user_code() else nullcontext
        with globals_kept(), ListingBar() as bar:
            index = prepare(config, Surroundings.here(), Journal(bar.show), [stream])[stream]
            self._pipeline = Pipeline(config.streams[stream], index, self._journal)
        self.info = index.info

    def _make(self, want: Want) -> Shard:
        cpu = time.thread_time()
        with self._guard():
            shard = self._pipeline.make_shard(want, self._rank, self._world_size, Memory())
        self._meter.add(self._journal.counts | {"cpu": time.thread_time() - cpu}, self._journal.slowest())
        self._meter.tick(time.monotonic())
        return shard

    def shards(self, wants: Iterable[Want]) -> Generator[Shard, None, None]:
        for want in wants:
            yield self._make(want)

    def stats(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "pid": os.getpid(),
            "workers": [],
            "streams": {self.info.name: self._meter.stream_report(time.monotonic()) | {"ranks": []}},
            "verdict": {"code": "cpu", "text": "Nothing is prefetched with runtime.workers: 0. Set it to auto."},
        }

    def close(self) -> None:
        pass
