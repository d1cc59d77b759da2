"""Decodes all formats but JPEG and TIFF, and Pillow's images.

These decoders raise where OpenCV's would print to standard error. Pixels come as (H, W, C) at their full depth, in
grey or RGB, with alpha last if there is any.
"""

import io
import math
import re
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError

_NETPBM_TEXT, _NETPBM_BINARY = (b"P2", b"P3"), (b"P5", b"P6")


class _WholeFile(io.BytesIO):
    """Raises at its end, since Pillow makes up the missing pixels once a script has set LOAD_TRUNCATED_IMAGES."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if size and not data:
            raise ValueError("it ends too soon")
        return data


def _has_pixels_to_spare(gif: Any, data: bytes) -> bool:
    """That is the only sign of most damage, and Pillow stops before it."""
    _, (left, top, right, bottom), start, (bits, *_) = gif.tile[0]
    try:
        Image.frombytes("P", ((right - left) * (bottom - top) + 1, 1), data[start:], "gif", bits, False, -1)
    except ValueError:
        return False
    return True


def with_pillow(data: bytes, kind: str) -> Image.Image:
    if kind == "PPM" and data.startswith(b"P1"):  # text is read until its end
        return Image.open(io.BytesIO(data), formats=[kind])
    image = Image.open(_WholeFile(data), formats=[kind])
    if kind == "BMP" and image.mode in ("1", "L"):
        # Pillow takes the depth from a grey palette, and so misreads 8 bits with two colours. A tint prevents that.
        tinted, palette_start = bytearray(data), 14 + int.from_bytes(data[14:18], "little")
        tinted[palette_start] = 1
        image = Image.open(_WholeFile(tinted), formats=[kind])
        image.putpalette([0, 0, 0, *(image.getpalette() or [])[3:]])
    if kind == "GIF" and _has_pixels_to_spare(image, data):
        raise ValueError("it holds more pixels than its size")
    return image


def pillow_pixels(image: Image.Image) -> Array:
    if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these at 255
        values = np.asarray(image)
        if (transparent := image.info.get("transparency")) is None:
            return values[..., None]
        return np.dstack([values, np.where(values == transparent, 0, 65535).astype(values.dtype)])
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def is_netpbm(data: bytes) -> bool:
    """Whether it is a PGM or a PPM."""
    return data.startswith(_NETPBM_TEXT + _NETPBM_BINARY)


def netpbm_values(data: bytes) -> tuple[Array, int]:
    """The numbers as they are stored, which Pillow would scale, and the one that stands for white."""
    image = Image.open(io.BytesIO(data), formats=["PPM"])
    shape, start = (image.height, image.width, len(image.getbands())), image.tile[0].offset
    white = int(data[:start].split()[-1])
    dtype = np.dtype(np.uint8 if white < 256 else np.uint16)
    if data.startswith(_NETPBM_TEXT):
        values = np.array(re.sub(rb"#.*", b"", data[start:]).split()[: math.prod(shape)], dtype)
    else:
        values = np.frombuffer(data, dtype.newbyteorder(">"), math.prod(shape), start)
    return values.astype(dtype).reshape(shape), white


def stored_pixels(data: bytes, kind: str) -> Array:
    """`kind` is Pillow's name for the format. Of several frames it gives the first."""
    if kind == "PNG":
        if data.rfind(b"IEND") < 0:
            raise ValueError("its end is missing")
        return np.atleast_3d(imagecodecs.png_decode(data))
    if kind == "WEBP" and not (data[12:16] == b"VP8X" and data[20] & 2):  # an animation's frames need a canvas
        return np.asarray(imagecodecs.webp_decode(data))
    if kind == "JPEG2000":
        if Image.open(io.BytesIO(data), formats=[kind]).mode == "CMYK":
            raise BadSampleError("it is a JPEG 2000 in CMYK, which cannot be read. Convert it to RGB")
        return np.atleast_3d(imagecodecs.jpeg2k_decode(data))
    if is_netpbm(data):
        values, white = netpbm_values(data)
        return (values.clip(max=white) * np.uint16(255) // white).astype(np.uint8) if white < 255 else values
    pixels = pillow_pixels(with_pillow(data, kind))
    if kind == "BMP" and not pixels[..., 3:].any():  # many programs declare an alpha channel and leave it empty
        return pixels[..., :3]
    return pixels
