"""Turns unfinished images into a tensor: it decodes their JPEGs, and paints their layers."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Literal

import numpy as np
import torch

from prefetch.errors import ConfigError
from prefetch.shard.unfinished import Layer, Offload, Tiles, Unfinished, checked_offload
from prefetch.system.arrays import Array
from prefetch.torch.offload import decoding, plain

Culprit = Literal["decoder", "kernel", "plain operations"]

MOST_DECODED = 256 << 20  # bytes of decoded JPEGs that are painted at once, unless one image needs more

_START, _PIXEL_STRIDE = map(Layer._fields.index, ("start", "pixel_stride"))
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
        if level == "decode" and not (find_spec("torchcodec") or find_spec("torchvision")):
            raise ConfigError('offload="decode" needs torchcodec or torchvision, for nvJPEG: pip install torchcodec.')
        return cls(level, _DTYPES.get(str(dtype).removeprefix("torch.")), channels_last)

    def dtype_of(self, images: Unfinished) -> torch.dtype:
        return self.dtype or getattr(torch, images.dtype)

    def memory_format_of(self, images: Unfinished) -> torch.memory_format:
        return torch.channels_last if self.channels_last and images.layout == "CHW" else torch.contiguous_format

    def normalization_of(self, images: Unfinished) -> tuple[list[float], list[float]]:
        return self.normalization or (images.mean, images.deviation)


class DeviceFaultError(Exception):
    """The device has failed to finish a batch, or has finished it wrongly."""

    def __init__(self, culprit: Culprit, text: str) -> None:
        super().__init__(text)
        self.culprit = culprit


@contextmanager
def _blaming(culprit: Culprit) -> Iterator[None]:
    try:
        yield
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DeviceFaultError(culprit, f"the {culprit} failed ({type(error).__name__}: {cause:.300})") from error


@cache
def has_kernel(device_type: str) -> bool:
    return (device_type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1") and bool(find_spec("triton"))


def _kernel() -> Callable[..., None]:
    return importlib.import_module("prefetch.torch.offload.kernel").paint  # type: ignore[no-any-return]


class Painter:
    """Paints the stacks of images that are made of one shard's tiles."""

    def __init__(self, tiles: Tiles, device: torch.device, finish: Finish, may_use_kernel: bool) -> None:
        self._tiles, self._device, self._finish = tiles, device, finish
        self.method: Culprit = "kernel" if may_use_kernel and has_kernel(device.type) else "plain operations"
        self._sent = torch.from_numpy(tiles.pixels).to(device, non_blocking=True)
        self._decoded_bytes = np.array([3 * width * height for width, height in tiles.sizes], np.int64)
        self._latest: tuple[list[int], torch.Tensor] | None = None  # files, and the pixels that include them

    def painted(self, images: Unfinished) -> torch.Tensor:
        dtype, memory_format = self._finish.dtype_of(images), self._finish.memory_format_of(images)
        out = torch.empty(images.shape, dtype=dtype, device=self._device, memory_format=memory_format)
        if not out.numel():
            return out
        channels = zip(_MIXTURES[images.channels], *self._finish.normalization_of(images), strict=True)
        factors = [[*mixture, 1 / (255 * spread), -middle / spread] for mixture, middle, spread in channels]
        table = torch.tensor(factors, dtype=torch.float32, device="cpu")
        planes = out if images.layout == "CHW" else out.permute(0, 3, 1, 2)
        for rows, layers, files in self._groups(images.layers):
            self._paint(files, torch.from_numpy(layers), torch.from_numpy(images.shares[rows]), table, planes[rows])
        return out

    def _paint(self, files: list[int], *tables_and_out: torch.Tensor) -> None:
        if not self._latest or self._latest[0] != files:
            self._latest = None  # frees the earlier pixels first
            self._latest = files, self._pixels(files)
        with _blaming(self.method):
            (_kernel() if self.method == "kernel" else plain.paint)(self._latest[1], *tables_and_out)

    def _pixels(self, files: list[int]) -> torch.Tensor:
        """The workers' tiles, and after them those JPEGs, decoded."""
        if not files:
            return self._sent if len(self._sent) else self._sent.new_zeros(1)  # it has only fills
        with _blaming("decoder"):
            images = decoding.decoded(self._tiles, files, self._device)
        return torch.cat([self._sent, *(image.reshape(-1) for image in images)])

    def _groups(self, layers: Array) -> Iterator[tuple[slice, Array, list[int]]]:
        """Runs of rows, each with the files that it needs, and with its layers pointing into `_pixels` of those."""
        sizes = self._decoded_bytes
        if sizes.sum() <= MOST_DECODED:
            yield slice(None), layers, list(range(len(sizes)))
            return
        starts = len(self._sent) + np.cumsum(sizes) - sizes
        is_jpeg = layers[..., _PIXEL_STRIDE] == 1
        file_of = np.searchsorted(starts, layers[..., _START], "right") - 1
        needs = [set(files[flags].tolist()) for files, flags in zip(file_of, is_jpeg, strict=True)]
        for rows, files in _runs(needs, sizes):
            shifts = np.zeros_like(sizes)
            shifts[files] = len(self._sent) + np.cumsum(sizes[files]) - sizes[files] - starts[files]
            moved = layers[rows].copy()
            moved[..., _START] += shifts[file_of[rows]] * is_jpeg[rows]
            yield rows, moved, files


def _runs(needs: list[set[int]], sizes: Array) -> Iterator[tuple[slice, list[int]]]:
    """The longest runs of rows whose files fit into `MOST_DECODED` together."""
    first, files = 0, set[int]()
    for row, needed in enumerate(needs):
        if files and needed - files and sizes[list(files | needed)].sum() > MOST_DECODED:
            yield slice(first, row), sorted(files)
            first, files = row, set()
        files |= needed
    yield slice(first, None), sorted(files)
