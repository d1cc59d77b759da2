"""Makes one rank's shards on the heap, for the backends that have no daemon."""

import time
from typing import NamedTuple

from prefetch.config.streams import Stream
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.shard.contents import Shard
from prefetch.workers.assembly.indexing import StreamIndex
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.recent import RecentPictures


class Made(NamedTuple):
    shard: Shard
    counts: dict[str, float]
    slowest: tuple[float, str]


class Maker:
    def __init__(
        self,
        stream: Stream,
        index: StreamIndex,
        rank: int,
        world_size: int,
        recent: RecentPictures | None = None,
        workers: int = 1,
    ) -> None:
        self._recorder, self._place = Recorder(), (rank, world_size)
        self._pipeline = Pipeline(stream, index, self._recorder, recent, workers)

    def __call__(self, want: Want) -> Made:
        cpu = time.thread_time()
        shard = self._pipeline.make_shard(want, *self._place, Memory())
        return Made(shard, {**self._recorder.counts, "cpu": time.thread_time() - cpu}, self._recorder.slowest())
