"""`convert` itself: it decides, reports, and builds the new loader."""

import os
import sys
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

import torch.utils.data
import yaml

from prefetch.errors import ConfigError
from prefetch.shard.unfinished import Offload
from prefetch.system.terminal import printable
from prefetch.system.user_code import globals_kept
from prefetch.torch.conversion.chain import Translation
from prefetch.torch.conversion.datasets import KnownDataset, UnknownDatasetError
from prefetch.torch.conversion.fast_path import FastPath, first_sample
from prefetch.torch.dataloader import Collate, DataLoader
from prefetch.torch.device_stage import Device, values_on_device
from prefetch.torch.offload.painting import Finish
from prefetch.torch.sampled_stream import SampledStream
from prefetch.trainer.data_warnings import DataWarnings
from prefetch.trainer.ranks import Ranks

T = TypeVar("T")

_DECIDED_BY_A_BATCH_SAMPLER = ("batch_size", "shuffle", "sampler", "drop_last")
_NOT_OFFLOADED = ["  Nothing is offloaded, since your own code gets the finished samples. The batch is only moved."]
_OF_OBJECTS = [
    "  Objects with nothing left in the image are dropped, and an image without any has empty boxes and labels.",
    "  After a rotation, a box fits its object's mask, if there is one.",
]


class _Conversion:
    """The decision of what becomes of a dataset. It is made again for each epoch, as scripts change transforms."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], is_batched: bool, offload: Offload | None) -> None:
        self._offload = offload
        self._dataset, self._collate, self._is_batched = dataset, collate, is_batched
        self._said: list[str] = []
        self.warnings = DataWarnings()

    def sampled_stream(self) -> SampledStream | None:
        path = self.fast_path()
        return path.sampled_stream(self.warnings) if path else None

    def fast_path(self) -> FastPath | None:
        try:
            if not self._is_batched:
                raise UnknownDatasetError("the loader makes no batches")
            known = KnownDataset(self._dataset)
            with globals_kept():
                translation = Translation.of(known.transform, *first_sample(known))
        except UnknownDatasetError as error:
            self._say(
                [
                    f"prefetchd runs the dataset as it is, in its own workers: {error}.",
                    *_NOT_OFFLOADED * bool(self._offload),
                ]
            )
            return None
        path = FastPath(known, translation, self._collate, self._offload)
        lines = [f"prefetchd reads {type(self._dataset).__name__} itself. The steps become:"]
        lines += [f"  {name:<34} {outcome}" for name, outcome in translation.report]
        self._say(
            lines + _OF_OBJECTS * (known.kind == "coco") + _NOT_OFFLOADED * bool(self._offload and not path.is_plain)
        )
        return path

    def _say(self, lines: list[str]) -> None:
        if lines != self._said and not Ranks(None, None).place.rank:
            print(*map(printable, lines), sep="\n", file=sys.stderr)
        self._said = lines


def convert(
    loader: torch.utils.data.DataLoader[T],
    write_config: str | os.PathLike[str] | None = None,
    *,
    offload: Offload | None = None,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    channels_last: bool = False,
) -> DataLoader[T]:
    """A loader with the same length, samplers and structure of batch, on the fast path.

    It prints what became of each step. `write_config` names a YAML file for the equal config. With `offload`
    or `device`, batches arrive on that device, which by default is the current GPU.
    """
    finish = Finish.checked(offload, dtype, channels_last)
    on_device = partial(values_on_device, device=device, finish=finish) if offload or device is not None else None
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise ConfigError(f"convert takes a torch DataLoader, and this is a {type(loader).__name__}.")
    if type(loader).__iter__ not in (torch.utils.data.DataLoader.__iter__, DataLoader.__iter__):
        raise ConfigError(
            f"{type(loader).__name__} iterates in a way of its own. "
            "Convert the DataLoader within it, or before it is prepared."
        )
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        if on_device:
            raise ConfigError("An IterableDataset takes no offload or device, since PyTorch's own workers run it.")
        return rebuilt(loader, loader.collate_fn)
    collate = loader.collate_fn.function if isinstance(loader.collate_fn, Collate) else loader.collate_fn
    conversion = _Conversion(loader.dataset, collate, loader.batch_sampler is not None, offload)
    path = conversion.fast_path()
    if path:
        path.sampled_stream(conversion.warnings)  # to refuse now what cannot be served
    if write_config:
        _write(Path(write_config).absolute(), loader, path)
    return rebuilt(loader, Collate(collate, conversion.sampled_stream, on_device))


def rebuilt(loader: torch.utils.data.DataLoader[T], collate: Callable[..., Any]) -> DataLoader[T]:
    """Our DataLoader with the same arguments."""
    names = [name for name in signature(torch.utils.data.DataLoader.__init__).parameters if hasattr(loader, name)]
    options = {name: getattr(loader, name) for name in names if name != "dataset"} | {"collate_fn": collate}
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return DataLoader(loader.dataset, **options | {"sampler": None, "batch_sampler": None})
    has_a_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    for name in _DECIDED_BY_A_BATCH_SAMPLER if has_a_batch_sampler else ("batch_sampler",):
        options.pop(name, None)
    return DataLoader(loader.dataset, **options)


def _write(file: Path, loader: Any, path: FastPath | None) -> None:
    sampler = loader.sampler
    shuffles = type(sampler) is torch.utils.data.RandomSampler or getattr(sampler, "shuffle", False)
    kinds = torch.utils.data.RandomSampler, torch.utils.data.SequentialSampler, torch.utils.data.DistributedSampler
    unnamed = (
        ["the dataset"]
        if path is None
        else path.translation.user_steps + ["target_transform"] * bool(path.known.target_transform)
    )
    unnamed += ["the sampler"] * (
        type(sampler) not in kinds or not loader.batch_size or getattr(sampler, "replacement", False)
    )
    if unnamed or path is None:
        raise ConfigError(f"There is no equal config, since a config cannot name {unnamed[0]}. Leave out write_config.")
    stream = {
        "source": path.known.source(file.with_suffix("")),
        "batch_size": loader.batch_size * getattr(sampler, "num_replicas", 1),
        "order": {"type": "shuffle" if shuffles else "sequential"},
        "tail": "drop" if loader.drop_last else "short",
        "transforms": path.translation.transforms,
        "output": path.translation.output,
    }
    config = {"runtime": {"workers": loader.num_workers}, "streams": {"train": stream}}
    file.write_text(yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120))
