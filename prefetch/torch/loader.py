"""The Loaders, with tensors for arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed

import prefetch
from prefetch.config.loading import ConfigLike
from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError
from prefetch.sampling.plan import Position
from prefetch.shard.unfinished import Offload
from prefetch.torch.batch import Batch
from prefetch.torch.device_feed import DeviceFeed
from prefetch.torch.offload.finisher import Device, checked_device
from prefetch.torch.offload.painting import Finish
from prefetch.trainer.feed import Feed

_FORMS = ("batch", "tuple", "dict")


class Loader(prefetch.Loader[Batch]):
    """Gives tensors on `device`, without a copy on the CPU.

    `normalize` takes what `output.normalize` does, and applies it to a uint8 stream on the device. With `form`,
    each batch is its `as_tuple()` or its `as_dict()`. `offload` says from which stage on the device does the workers'
    job. It can then give another `dtype`, and `channels_last`.
    """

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
        self._form = form
        self._delivery = checked_device(device), Finish.checked(offload, dtype, channels_last), normalize, pin_memory
        self._offload = offload or (None if normalize is None else "normalize")
        super().__init__(config, stream, rank=rank, world_size=world_size)

    def _take(self, position: Position) -> Any:
        batch = super()._take(position)
        return getattr(batch, f"as_{self._form}")() if self._form != "batch" and isinstance(batch, Batch) else batch

    def _adapted(self, feed: Feed) -> Feed:
        return DeviceFeed(feed, *self._delivery)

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
        if offload == "decode" and len({one for one in map(torch.device, devices) if one.type == "cuda"}) > 1:
            raise ConfigError(
                'offload="decode" needs a process for each GPU, since torchvision keeps only one decoder. Use "resize".'
            )
        options: dict[str, Any] = {"world_size": len(devices), "normalize": normalize, "pin_memory": pin_memory}
        options |= {"offload": offload, "dtype": dtype, "channels_last": channels_last}
        self._begin(Loader(config, stream, rank=rank, device=one, **options) for rank, one in enumerate(devices))
