"""Turns unfinished images into a tensor: it decodes their JPEGs, and paints their layers."""

import importlib
import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch

from prefetch.errors import ConfigError, SampleError
from prefetch.shard.unfinished import Offload, Tiles, Unfinished, checked_offload
from prefetch.torch.offload import plain

_MIXTURES: dict[str, list[list[float]]] = {
    "RGB": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "BGR": [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
    "gray": [[0.299, 0.587, 0.114]],
}
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Finish:
    """What the trainer asks of its device."""

    offload: Offload | None = None
    dtype: torch.dtype | None = None  # by default the stream's
    channels_last: bool = False
    normalization: tuple[list[float], list[float]] | None = None  # in place of the stream's

    @classmethod
    def checked(cls, offload: object, dtype: torch.dtype | str | None, channels_last: bool) -> "Finish":
        level = checked_offload(offload)
        if dtype is not None and str(dtype).removeprefix("torch.") not in _DTYPES:
            raise ConfigError(f"dtype is {dtype}. The choices are: {', '.join(_DTYPES)}.")
        if not level and (dtype or channels_last):
            raise ConfigError('dtype and channels_last are made by the device. Pass offload="normalize" too.')
        if level == "decode" and not find_spec("torchvision"):
            raise ConfigError('offload="decode" needs torchvision, for its nvJPEG: pip install torchvision.')
        return cls(level, _DTYPES.get(str(dtype).removeprefix("torch.")), channels_last)


@cache
def _painter(device_type: str) -> Callable[..., None]:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if (device_type == "cuda" or is_interpreted) and find_spec("triton"):
        if is_interpreted or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
            return importlib.import_module("prefetch.torch.offload.kernel").paint  # type: ignore[no-any-return]
        warnings.warn("Triton needs a C compiler, so slower operations finish the batch. Install gcc.", stacklevel=1)
    return plain.paint


def pixels_of(tiles: Tiles, device: torch.device) -> torch.Tensor:
    """All of a shard's bytes on the device, with its JPEGs decoded."""
    pixels = torch.from_numpy(tiles.pixels).to(device, non_blocking=True)
    if not tiles.ends:
        return pixels if len(pixels) else pixels.new_zeros(1)  # it has only fills
    io: Any = importlib.import_module("torchvision.io")
    files = [torch.from_numpy(tiles.jpegs[start:stop]) for start, stop in pairwise([0, *tiles.ends])]
    decoder = device if device.type == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # nvJPEG's hardware engine heeds no stream's order
    try:
        images = io.decode_jpeg(files, io.ImageReadMode.RGB, decoder)
    except torch.cuda.OutOfMemoryError:
        raise
    except RuntimeError as failure:  # one by one on the host, which also finds a file that is at fault
        images = []
        for name, file in zip(tiles.names, files, strict=True):
            try:
                images.append(io.decode_jpeg(file, io.ImageReadMode.RGB))
            except RuntimeError as error:
                raise SampleError(f"{name}: it cannot be decoded ({error}).") from None
        warnings.warn(f"The device cannot decode a batch, so the trainer's CPU does: {failure}", stacklevel=1)
    return torch.cat([pixels, *(image.reshape(-1).to(device) for image in images)])


def painted(images: Unfinished, pixels: torch.Tensor, finish: Finish) -> torch.Tensor:
    dtype = finish.dtype or getattr(torch, images.dtype)
    is_planar = images.layout == "CHW"
    form = torch.channels_last if finish.channels_last and is_planar else torch.contiguous_format
    out = torch.empty(images.shape, dtype=dtype, device=pixels.device, memory_format=form)
    if out.numel():
        mean, deviation = finish.normalization or (images.mean, images.deviation)
        channels = zip(_MIXTURES[images.channels], mean, deviation, strict=True)
        rows = [[*mixture, 1 / (255 * spread), -middle / spread] for mixture, middle, spread in channels]
        tables = (
            torch.from_numpy(images.layers),
            torch.from_numpy(images.shares),
            torch.tensor(rows, dtype=torch.float32, device="cpu"),
        )
        _painter(pixels.device.type)(pixels, *tables, out if is_planar else out.permute(0, 3, 1, 2))
    return out
