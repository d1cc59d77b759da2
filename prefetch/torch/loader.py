"""The Loaders, with tensors for arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
import torch.distributed

import prefetch
from prefetch.config.loading import ConfigLike
from prefetch.config.normalization import normalization
from prefetch.config.sections import Output
from prefetch.config.validation import convert, suggestion
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import ShardRequest
from prefetch.sampling.plan import Position
from prefetch.shard.stream_info import StreamInfo
from prefetch.shard.unfinished import Offload
from prefetch.torch.batch import Batch
from prefetch.torch.device_stage import Device, DeviceStage, Shards, checked_device
from prefetch.torch.offload import decoding
from prefetch.torch.offload.painting import Finish
from prefetch.torch.offload.self_check import SelfCheck
from prefetch.trainer.feed import Feed

_FORMS = ("batch", "tuple", "dict")


def _normalized(info: StreamInfo, normalize: object) -> StreamInfo:
    def no_moments() -> Any:
        raise ConfigError("The device cannot measure the dataset. Pass its mean and std as normalize.")

    if info.output.dtype != "uint8":
        raise ConfigError(f"normalize needs output.dtype: uint8, and the stream {info.name} has {info.output.dtype}.")
    settings = msgspec.structs.asdict(info.output) | {"dtype": "float32", "normalize": normalize}
    output = convert(settings, Output, "", Path())
    return replace(info, output=output, normalization=normalization(output, no_moments))


class Loader(prefetch.Loader[Batch]):
    """Gives tensors on `device`, without a copy on the CPU.

    `normalize` takes what `output.normalize` does, and applies it to a uint8 stream on the device. With `form`,
    each batch is its `as_tuple()` or its `as_dict()`. `offload` says from which stage on the device does the workers'
    job. It can then give another `dtype`, and `channels_last`.
    """

    _stage: DeviceStage | None = None  # of the open feed

    def __init__(
        self,
        config: ConfigLike,
        stream: str | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = "cpu",
        normalize: str | Mapping[str, Any] | None = None,
        pin_memory: bool = True,
        form: Literal["batch", "tuple", "dict"] = "batch",
        offload: Offload | None = None,
        dtype: torch.dtype | str | None = None,
        channels_last: bool = False,
    ) -> None:
        if form not in _FORMS:
            raise ConfigError(f"form is {form!r}. {suggestion(form, _FORMS)}")
        self._form, self._normalize, self._pin_memory = form, normalize, pin_memory
        self._device, self._finish = checked_device(device, offload), Finish.checked(offload, dtype, channels_last)
        self._self_check = SelfCheck(offload or (None if normalize is None else "normalize"))
        super().__init__(config, stream, rank=rank, world_size=world_size)

    def _take(self, position: Position) -> Any:
        batch = super()._take(position)
        return getattr(batch, f"as_{self._form}")() if self._form != "batch" and isinstance(batch, Batch) else batch

    def _as_delivered(self, info: StreamInfo) -> StreamInfo:
        return info if self._normalize is None else _normalized(info, self._normalize)

    def _use(self, feed: Feed) -> None:
        super()._use(feed)
        finish = self._finish
        if self._normalize is not None:
            dtype = finish.dtype or torch.float32
            finish = replace(finish, dtype=dtype, normalization=self._info.normalization)
        self._stage = DeviceStage(self._device, finish, self._self_check, self._pin_memory)

    def _shards(self, feed: Feed, requests: Iterator[ShardRequest]) -> Shards:
        assert self._stage
        return self._stage.shards(feed.shards, requests, feed.note_finishing)

    def _drop_feed(self) -> None:
        self._ahead = None  # this ends the stage's thread
        stage, self._stage = self._stage, None
        if stage:
            stage.close()
        super()._drop_feed()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stage": None}

    def check_ranks(self) -> None:
        """Raises ConfigError unless all ranks have the same data, settings and position. Every rank must call it."""
        if torch.distributed.is_initialized():
            states: list[Any] = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(states, self.state_dict())
            prefetch.check_agreement(states)


class SplitLoader(prefetch.SplitLoader[Batch]):
    """Each step is a list with one batch on each of `devices`."""

    def __init__(
        self,
        config: ConfigLike,
        stream: str | None = None,
        *,
        devices: Sequence[Device],
        normalize: str | Mapping[str, Any] | None = None,
        pin_memory: bool = True,
        offload: Offload | None = None,
        dtype: torch.dtype | str | None = None,
        channels_last: bool = False,
    ) -> None:
        if not devices:
            raise ConfigError("devices is empty. Name at least one.")
        gpus = {one for one in map(torch.device, devices) if one.type == "cuda"}
        if offload == "decode" and len(gpus) > 1 and not decoding.has_torchcodec():
            raise ConfigError(
                'offload="decode" needs a process for each GPU, since torchvision keeps only one decoder. '
                'Install torchcodec 0.16 or later, or use "resize".'
            )
        options: dict[str, Any] = {"world_size": len(devices), "normalize": normalize, "pin_memory": pin_memory}
        options |= {"offload": offload, "dtype": dtype, "channels_last": channels_last}
        self._begin(Loader(config, stream, rank=rank, device=one, **options) for rank, one in enumerate(devices))
