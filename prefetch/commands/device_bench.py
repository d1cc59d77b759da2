"""Tries each level of `offload` on a device: whether its pixels are right, and how fast they arrive."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import get_args

import torch

from prefetch.commands.harness import Harness
from prefetch.config.streams import Config
from prefetch.errors import ConfigError, DataWarning
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.stream_info import StreamInfo
from prefetch.shard.unfinished import Offload
from prefetch.torch.device_stage import DeviceStage, Shards, checked_device
from prefetch.torch.offload.painting import Finish
from prefetch.torch.offload.self_check import SelfCheck
from prefetch.trainer.feed import Feed

_COMPARED_BATCHES = 2
_REPEATED_SAMPLES = 512  # so that "decode" is measured as after its first epoch, in which workers check each file
_WORTH_IT = 1.05  # by so much a level has to beat a safer one, since it takes the GPU's time


@dataclass(frozen=True)
class LevelResult:
    offload: Offload | None
    images_per_s: float
    next_ms: float  # the median
    levels_apart: float  # from the workers' pixels: the mean over the image that differs most
    problem: str  # why the self-check gave the level up, if it did


def device_named(name: str) -> torch.device:
    try:
        return checked_device(name)
    except RuntimeError:
        raise ConfigError(
            f"--device is {name!r}, which torch does not know. Use cuda, or one such as cuda:1."
        ) from None


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def try_levels(
    config: Config, stream: str, device: torch.device, seconds: float, step_ms: float
) -> Iterator[LevelResult]:
    expected: list[torch.Tensor] = []

    def tried(finish: Finish) -> LevelResult:
        def deliver(feed: Feed, requests: Iterator[ShardRequest]) -> Shards:
            if not feed.info.gives_batches:
                raise ConfigError(f"The stream {stream} gives no prefetch.Samples, so nothing can be offloaded.")
            with closing(DeviceStage(device, finish, SelfCheck(finish.offload))) as stage:
                yield from stage.shards(feed.shards, requests, feed.note_finishing)

        with (
            warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught,
            Harness(config, stream, 1, _REPEATED_SAMPLES, deliver=deliver) as harness,
        ):
            images = [one for _ in range(_COMPARED_BATCHES) for one in _images_of(harness)]
            expected[:] = expected or images
            apart = max(_levels_apart(*pair, harness.info) for pair in zip(images, expected, strict=True))
            result = harness.measure(seconds, step_ms)
        for other in (one for one in caught if one.category is not DataWarning):  # such as that pinning has failed
            warnings.showwarning(other.message, other.category, other.filename, other.lineno)
        problem = " ".join(str(one.message) for one in caught if one.category is DataWarning)
        return LevelResult(finish.offload, result.images_per_s, result.next_ms, apart, problem)

    yield tried(Finish())
    for level in get_args(Offload) if device.type in ("cuda", "cpu") else ():
        try:
            yield tried(Finish.checked(level, None, False))
        except ConfigError as error:  # no decoder is installed, or the stream gives clips
            yield LevelResult(level, 0, 0, 0, error.message)


def _images_of(harness: Harness) -> list[torch.Tensor]:
    """Those of the next batch's views, on the host."""
    batch = harness.next_batch()
    views = [view for copies in batch.views.values() for view in copies] or [batch]
    return [view.images.cpu().clone() for view in views]


def _levels_apart(images: torch.Tensor, expected: torch.Tensor, info: StreamInfo) -> float:
    gain = 255 * torch.tensor(info.normalization[1]).abs()
    gain = gain[:, None, None] if info.output.layout == "CHW" else gain
    pairs = zip(images, expected, strict=True)
    return max((float(((one.float() - other.float()).abs() * gain).mean()) for one, other in pairs), default=0.0)


def recommended(results: list[LevelResult]) -> LevelResult:
    """`results` go from the safest level up."""
    best = results[0]
    for result in results[1:]:
        if not result.problem and result.images_per_s > _WORTH_IT * best.images_per_s:
            best = result
    return best
