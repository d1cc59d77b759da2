"""Reads HEIC with pillow-heif, whose library turns the image upright by itself."""

import io
from typing import Any, BinaryIO

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.pixels.alpha import Alpha, without_alpha
from prefetch.workers.pixels.header import Header

try:
    import pillow_heif
except ImportError:
    raise ConfigError("HEIC images need an extra: pip install 'prefetchd[heic]'.") from None


def _opened(file: BinaryIO) -> Any:
    """An image of 10 or 12 bits is stretched to 16."""
    return pillow_heif.open_heif(file, convert_hdr_to_8bit=False)


def describe(file: BinaryIO) -> Header:
    image = _opened(file)
    bands = len(image.mode.partition(";")[0])
    return Header(image.size, "HEIC", 1, 1, len(image) > 1, image.has_alpha, bands, image.info["bit_depth"] > 8)


def decode(data: bytes, alpha: Alpha) -> Array:
    image = _opened(io.BytesIO(data))
    return without_alpha(np.atleast_3d(np.array(image))[:, : image.size[0]], alpha, image.premultiplied_alpha)
