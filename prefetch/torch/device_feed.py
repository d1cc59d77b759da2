"""A feed whose shards are tensors on a device."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from prefetch.config.normalization import normalization
from prefetch.config.sections import Output
from prefetch.config.validation import convert
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import Want
from prefetch.ipc.status import Status
from prefetch.shard.contents import Shard
from prefetch.shard.stream_info import StreamInfo
from prefetch.torch.offload.finisher import Finisher
from prefetch.torch.offload.painting import Finish
from prefetch.trainer.feed import Feed


def _normalized(info: StreamInfo, normalize: object) -> StreamInfo:
    def no_moments() -> Any:
        raise ConfigError("The device cannot measure the dataset. Pass its mean and std as normalize.")

    if info.output.dtype != "uint8":
        raise ConfigError(f"normalize needs output.dtype: uint8, and the stream {info.name} has {info.output.dtype}.")
    settings = msgspec.structs.asdict(info.output) | {"dtype": "float32", "normalize": normalize}
    output = convert(settings, Output, "", Path())
    return replace(info, output=output, normalization=normalization(output, no_moments))


class DeviceFeed:
    def __init__(self, feed: Feed, device: torch.device, finish: Finish, normalize: object, pin_memory: bool) -> None:
        self.info = feed.info if normalize is None else _normalized(feed.info, normalize)
        if normalize is not None:
            finish = Finish(
                finish.offload or "normalize",
                finish.dtype or torch.float32,
                finish.channels_last,
                self.info.normalization,
            )
        self._feed, self.finisher = feed, Finisher(device, finish, pin_memory)

    def shards(self, wants: Iterable[Want]) -> Generator[Shard, None, None]:
        with closing(self._feed.shards(wants)) as shards:
            yield from self.finisher.finished(shards, self.note_finishing)

    def note_finishing(self, seconds: float) -> None:
        self._feed.note_finishing(seconds)

    def stats(self) -> Status:
        return self._feed.stats()

    def close(self) -> None:
        self.finisher.close()
        self._feed.close()
