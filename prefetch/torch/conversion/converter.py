"""`convert` itself: it builds the new loader, tries it, and reports."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import torch.utils.data

from prefetch.config.sections import PictureCacheGb
from prefetch.errors import ConfigError
from prefetch.shard.unfinished import Offload
from prefetch.system.terminal import printable
from prefetch.torch.conversion.conversion import Conversion
from prefetch.torch.conversion.equal_config import write_equal_config
from prefetch.torch.conversion.loaders import has_own_workers, is_a_loader, rebuilt, with_inner_loader
from prefetch.torch.conversion.trial import trial_of
from prefetch.torch.dataloader import Collate, DataLoader
from prefetch.torch.device_stage import Device, OnDevice
from prefetch.torch.offload.painting import Finish
from prefetch.trainer.ranks import Ranks

T = TypeVar("T")

_NOT_OFFLOADED = "Nothing is offloaded, since no stack of images reaches the batch untouched. The batch is only moved."


def convert(
    loader: torch.utils.data.DataLoader[T],
    write_config: str | os.PathLike[str] | None = None,
    *,
    picture_cache_gb: PictureCacheGb = "auto",
    offload: Offload | None = None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    channels_last: bool = False,
) -> DataLoader[T]:
    """A loader that gives what this one gives, faster. It prints what it has sped up.

    `write_config` names a YAML file for the equal config. With `offload` or `device`, batches arrive on that device,
    which by default is the current GPU.
    """
    if not is_a_loader(loader):
        options: dict[str, Any] = {"offload": offload, "device": device, "dtype": dtype, "channels_last": channels_last}
        inner = partial(convert, write_config=write_config, picture_cache_gb=picture_cache_gb, **options)
        return cast(DataLoader[T], with_inner_loader(loader, inner))
    finish = Finish.checked(offload, dtype, channels_last)
    on_device = OnDevice(device, finish).values if offload or device is not None else None
    conversion = Conversion(_checked_size(picture_cache_gb))
    is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    if is_iterable or has_own_workers(loader):
        cause = "An IterableDataset runs in PyTorch's" if is_iterable else f"A {type(loader).__name__} runs its"
        if on_device:
            raise ConfigError(f"{cause} own workers, so it takes no offload or device.")
        _say([f"{cause} own workers, so prefetchd speeds up nothing."])
        return cast(DataLoader[T], loader) if has_own_workers(loader) else rebuilt(loader, loader.collate_fn)
    if write_config:
        write_equal_config(Path(write_config).absolute(), loader)
    collate = loader.collate_fn.function if isinstance(loader.collate_fn, Collate) else loader.collate_fn
    converted = rebuilt(loader, Collate(collate, conversion.sampled_stream, on_device))
    conversion.findings, report, defers_a_stack = trial_of(converted)
    _say(report + [_NOT_OFFLOADED] * bool(offload and not defers_a_stack))
    return converted


def _checked_size(gigabytes: object) -> PictureCacheGb:
    try:
        return cast(PictureCacheGb, msgspec.convert(gigabytes, PictureCacheGb))
    except msgspec.ValidationError:
        raise ConfigError(f'picture_cache_gb is {gigabytes!r}. Give "auto", a number of GB, or 0 for none.') from None


def _say(lines: list[str]) -> None:
    if not Ranks(None, None).place.rank:
        print(*map(printable, lines), sep="\n", file=sys.stderr)
