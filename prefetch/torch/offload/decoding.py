"""Decodes JPEGs on a device, with torchcodec or else with torchvision, which has deprecated its decoder."""

import importlib
from functools import cache
from typing import Any

import torch

from prefetch.shard.unfinished import Tiles


@cache
def has_torchcodec() -> bool:
    try:
        return hasattr(importlib.import_module("torchcodec.decoders"), "decode_jpeg")
    except (ImportError, OSError, RuntimeError):  # it is absent, or was built for another torch
        return False


def _decode(files: list[torch.Tensor], device: torch.device) -> Any:
    if has_torchcodec():
        return importlib.import_module("torchcodec.decoders").decode_jpeg(files, mode="RGB", device=device)
    io = importlib.import_module("torchvision.io")
    if not hasattr(io, "decode_jpeg"):
        raise ImportError("this torchvision has no decode_jpeg, so install torchcodec 0.16 or later")
    return io.decode_jpeg(files, io.ImageReadMode.RGB, device)


def decoded(tiles: Tiles, files: list[int], device: torch.device) -> list[torch.Tensor]:
    """Those of the shard's JPEGs, each as (3, H, W)."""
    starts = [0, *tiles.ends]
    encoded = [torch.from_numpy(tiles.jpegs[starts[file] : starts[file + 1]]) for file in files]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # nvJPEG's hardware engine heeds no stream's order
    images: list[torch.Tensor] = _decode(encoded, device)
    for file, image in zip(files, images, strict=True):
        width, height = tiles.sizes[file]
        if image.shape != (3, height, width):
            raise ValueError(f"an image of {width}x{height} came out with the shape {tuple(image.shape)}")
    return images
