"""Our answers to single functions of OpenCV and torchvision. Each gives exactly what the library would."""

import os
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.torch.conversion.attempt import Attempt
from prefetch.torch.conversion.pillow_images import picture_of
from prefetch.workers.storage.files import MAX_FILE_BYTES


def _through_cache(attempt: Attempt, data: bytes, how: tuple[object, ...], decode: Callable[[], Any]) -> Any:
    """The library's own result, which the picture cache keeps if it is an array of two or three dimensions."""
    cache, key = attempt.picture_cache, attempt.picture_cache.key(data, *how)
    if hit := cache.get(key):
        return hit.pixels[..., 0] if hit.note else hit.pixels
    attempt.recorder.counts["decodes"] += 1
    pixels = decode()
    if pixels is not None and pixels.ndim in (2, 3) and cache.has_room(pixels.nbytes):
        cache.put(key, np.atleast_3d(pixels), b"flat" * (pixels.ndim == 2))
    return pixels


def _content(attempt: Attempt, path: Any) -> bytes | None:
    """None where the library is to deal with the path."""
    if not attempt.picture_cache.is_in_use or not isinstance(path, str | os.PathLike):
        return None
    try:
        if not os.path.isfile(path) or not 0 < os.path.getsize(path) < MAX_FILE_BYTES:
            return None
        with attempt.timing("read", "reading files"), open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def imdecode(attempt: Attempt, original: Any, *arguments: Any, **options: Any) -> Any:
    buffer, flags, *others = *arguments, *options.values(), None, None
    attempt.answered["cv2.imdecode, from the picture cache"] = None
    with attempt.timing("decode", "decoding"):
        is_plain = isinstance(buffer, np.ndarray) and buffer.dtype == np.uint8 and isinstance(flags, int)
        if not (is_plain and attempt.picture_cache.is_in_use and len(others) == 2):
            return original(*arguments, **options)
        return _through_cache(attempt, buffer.tobytes(), ("OpenCV", flags), lambda: original(buffer, flags))


def imread(attempt: Attempt, original: Any, *arguments: Any, **options: Any) -> Any:
    path, flags, *others = *arguments, *options.values(), cv2.IMREAD_COLOR, None
    attempt.answered["cv2.imread, from the picture cache"] = None
    with attempt.timing("decode", "decoding"):
        if isinstance(flags, int) and len(others) <= 2 and (data := _content(attempt, path)):
            # What is kept must come from the bytes that were hashed. Only `imread` takes a file that is cut short.
            pixels = _through_cache(
                attempt, data, ("OpenCV", flags), lambda: _imdecode(np.frombuffer(data, np.uint8), flags)
            )
            if pixels is not None:
                return pixels
        return original(*arguments, **options)


_imdecode = staticmethod(cv2.imdecode)  # within an object, where `wrapped` does not replace it


def decode_image(attempt: Attempt, original: Any, input: Any, *more: Any, **options: Any) -> Any:
    attempt.answered["decode_image, from the picture cache"] = None
    with attempt.timing("decode", "decoding"):
        is_bytes = type(input) is torch.Tensor and input.dtype == torch.uint8 and input.ndim == 1 and input.is_cpu
        data = input.numpy().tobytes() if is_bytes and attempt.picture_cache.is_in_use else _content(attempt, input)
        if not data or not data.startswith((b"\xff\xd8", b"\x89PNG")):
            return original(input, *more, **options)

        def interleaved() -> Array:
            image = original(torch.frombuffer(bytearray(data), dtype=torch.uint8), *more, **options)
            return np.asarray(image.permute(1, 2, 0).numpy())

        from torchvision import __version__

        pixels = _through_cache(attempt, data, ("torchvision", __version__, more, options), interleaved)
        return torch.from_numpy(pixels).permute(2, 0, 1)


def to_tensor(attempt: Attempt, original: Any, pic: Any) -> Any:
    is_array = type(pic) is np.ndarray and pic.dtype == np.uint8 and pic.shape[2:] == (3,)
    is_rgb = isinstance(pic, Image.Image) and pic.mode == "RGB"
    if not (is_array or is_rgb) or torch.get_default_dtype() != torch.float32:
        return original(pic)
    attempt.answered["to_tensor"] = None
    pixels = pic if is_array else picture_of(pic).pixels()
    with attempt.timing("write", "converting to float"):
        result = torch.empty((3, *pixels.shape[:2]))
        for plane, out in zip(cv2.split(pixels), result.numpy(), strict=True):
            np.divide(plane, np.float32(255), out=out)
    return result


def pil_to_tensor(attempt: Attempt, original: Any, pic: Any) -> Any:
    if not (isinstance(pic, Image.Image) and pic.mode == "RGB"):
        return original(pic)
    return torch.from_numpy(np.array(picture_of(pic).pixels(), order="C")).permute(2, 0, 1)


def normalize(attempt: Attempt, original: Any, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    is_plain = type(tensor) is torch.Tensor and tensor.dtype == torch.float32 and tensor.ndim == 3 and tensor.is_cpu
    are_lists = all(
        isinstance(values, list | tuple) and is_plain and len(values) == len(tensor) for values in (mean, std)
    )
    if inplace or not are_lists or not all(std):
        return original(tensor, mean, std, inplace)
    attempt.answered["normalize"] = None
    with attempt.timing("write", "normalising"):
        shift, divisor = (torch.tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (mean, std))
        return torch.sub(tensor, shift).div_(divisor)
