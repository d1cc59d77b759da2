"""Where a Loader's shards come from."""

import sys
from collections.abc import Generator, Iterable
from typing import Protocol

from prefetch.config.streams import Config
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.status import Status
from prefetch.shard.contents import Shard
from prefetch.shard.stream_info import StreamInfo


class Feed(Protocol):
    info: StreamInfo

    def shards(self, requests: Iterable[ShardRequest]) -> Generator[Shard, None, None]:
        """In order. It may draw on `requests` some way ahead; closing it cancels those."""

    def note_finishing(self, seconds: float) -> None:
        """The trainer has waited that long for a shard that had already arrived."""

    def stats(self) -> Status: ...

    def close(self) -> None: ...


def open_feed(config: Config, stream: str | None, rank: int = 0, world_size: int = 1) -> Feed:
    # Imported late: the first needs OpenCV, and the second Linux.
    name = config.stream_name(stream)
    backend = config.runtime.backend
    if config.runtime.workers == 0 or backend == "threads" or (backend == "auto" and sys.platform != "linux"):
        from prefetch.trainer.in_process import InProcessFeed

        return InProcessFeed(config, name, rank, world_size)
    from prefetch.trainer.daemon_feed import DaemonFeed

    return DaemonFeed.for_config(config, name, rank, world_size)
