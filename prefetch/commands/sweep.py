"""Runs a job on every sample in the workers, for `check` and `cache`."""

from collections.abc import Iterator

from prefetch.commands.screen import progress
from prefetch.config.streams import Config
from prefetch.ipc.protocol import Job, ShardRequest
from prefetch.shard.contents import Shard
from prefetch.system.terminal import printable
from prefetch.trainer.feed import Feed

_TASK_SIZE = 32


def sweep(feed: Feed, job: Job) -> Iterator[Shard]:
    count = feed.info.samples
    tasks = (range(first, min(first + _TASK_SIZE, count)) for first in range(0, count, _TASK_SIZE))
    with progress() as bar:
        task = bar.add_task(printable(feed.info.name), total=count)
        for shard in feed.shards(ShardRequest(0, 0, list(places), job) for places in tasks):
            bar.advance(task, shard.samples)
            yield shard


def chosen_streams(config: Config, stream: str | None) -> list[str]:
    return [config.stream_name(stream)] if stream else list(config.streams)
