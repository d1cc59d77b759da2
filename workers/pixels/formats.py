"""Describes and decodes the formats that have no module of their own, and Pillow's images.

These decoders raise where OpenCV's would print to standard error. Pixels come as (H, W, C) at their full depth, with
alpha last if there is any.
"""

import io
import math
import re
import struct
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.header import Declared, Header

NPY_START = b"\x93NUMPY"

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "AVIF")
_JP2_START, _CODESTREAM_START = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
_AV1_CONFIGURATION = re.compile(rb"\x00\x00\x00.av1C\x81.(.)", re.DOTALL)
_MOST_LEADING_BANDS = 16
_NETPBM_TEXT, _NETPBM_BINARY = (b"P2", b"P3"), (b"P5", b"P6")


def describe(file: BinaryIO, start: bytes) -> Header:
    """`start` is the file's first bytes."""
    if start.startswith(NPY_START):
        return _describe_npy(file)
    if start.startswith((_JP2_START, _CODESTREAM_START)):
        return _describe_jpeg2000(file.read())
    image = Image.open(file, formats=_FORMATS)
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # PNG's own method would decode
    except Exception:  # a damaged tag does not spoil the picture
        orientation = 1
    if image.format == "MPO":  # its further pictures are previews
        return Header(image.size, "JPEG", orientation, bands=len(image.getbands()))
    is_deep = image.mode.startswith(("I", "F")) or (image.format == "PNG" and start[24] == 16)
    if image.format == "AVIF":
        file.seek(0)
        is_deep = _avif_bits(file.read()) > 8
    if is_netpbm(start):
        file.seek(0)
        white = _netpbm_white(file.read(image.tile[0].offset))
        declared = Declared(max(white, 255))  # a lower one is stretched to 255 when it is decoded
        return Header(image.size, "PPM", bands=len(image.getbands()), is_deep=white > 255, declared=declared)
    has_more_frames, has_alpha = getattr(image, "is_animated", False), image.has_transparency_data
    bands = len(image.getbands())
    return Header(image.size, str(image.format), orientation, 1, has_more_frames, has_alpha, bands, is_deep)


def _describe_jpeg2000(data: bytes) -> Header:
    """Pillow opens at most four bands, and does not tell their depth."""
    start = data.index(_CODESTREAM_START)
    right, bottom, left, top, bands = struct.unpack_from(">4I16xH", data, start + 8)
    has_8_bits = max(data[start + 42 : start + 42 + 3 * bands : 3]) < 8  # each is its bits less 1, and a bit for a sign
    has_alpha = bands in (2, 4) and (has_8_bits or b"cdef" in data[:start])
    is_deep = not has_8_bits or bands > 4
    return Header((right - left, bottom - top), "JPEG2000", has_alpha=has_alpha, bands=bands, is_deep=is_deep)


def _avif_bits(data: bytes) -> int:
    """Pillow does not tell. Each AV1 configuration box has a flag for more than 8 bits, and one for 12."""
    flags = next((byte for (byte,) in _AV1_CONFIGURATION.findall(data) if byte & 0x40), 0)
    return 12 if flags & 0x20 else 10 if flags else 8


def avif_values(data: bytes) -> Array:
    """The numbers as they are stored, which Pillow would cut to 8 bits."""
    return np.atleast_3d(imagecodecs.avif_decode(data, index=0))


def has_bands_first(shape: tuple[int, ...]) -> bool:
    """Whether an array of three axes is taken for (C, H, W), and not for (H, W, C)."""
    first, middle, last = shape
    if last in (1, 3, 4) or first == middle:
        return False
    return middle == last or first <= min(_MOST_LEADING_BANDS, middle, last)


def _describe_npy(file: BinaryIO) -> Header:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if len(shape) not in (2, 3) or dtype.kind not in "biuf" or not all(shape):
        raise BadSampleError(f"it holds {dtype} {shape}, and an image needs numbers shaped (H, W) or (H, W, C)")
    height, width, bands = (*shape[1:], shape[0]) if len(shape) == 3 and has_bands_first(shape) else (*shape, 1)[:3]
    has_alpha = dtype == np.uint8 and bands == 4
    is_deep = dtype != np.uint8 or bands not in (1, 3, 4)
    return Header((width, height), "NPY", has_alpha=has_alpha, bands=bands, is_deep=is_deep)


def as_numbers(pixels: Array) -> Array:
    """In this machine's byte order, and with True as white."""
    if pixels.dtype.kind == "b":
        return np.asarray(pixels * np.uint8(255))
    if pixels.dtype.kind not in "iuf":
        raise BadSampleError(f"its pixels are {pixels.dtype}, and only real numbers can be read")
    return pixels if pixels.dtype.isnative else pixels.astype(pixels.dtype.newbyteorder("="))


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


def _netpbm_white(header: bytes) -> int:
    return int(header.split()[-1])


def netpbm_values(data: bytes) -> tuple[Array, int]:
    """The numbers as they are stored, which Pillow would scale, and the one that stands for white."""
    image = Image.open(io.BytesIO(data), formats=["PPM"])
    shape, start = (image.height, image.width, len(image.getbands())), image.tile[0].offset
    white = _netpbm_white(data[:start])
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
        if b"colr\1\0\0\0\0\0\x0c" in data[: data.index(_CODESTREAM_START)]:
            raise BadSampleError("it is a JPEG 2000 in CMYK, which cannot be read. Convert it to RGB")
        return np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False))
    if kind == "AVIF" and (bits := _avif_bits(data)) > 8:  # stretched to 16 bits by repeating the highest ones
        values = avif_values(data)
        return values if values.dtype == np.uint8 else values << (16 - bits) | values >> (2 * bits - 16)
    if kind == "NPY":
        values = np.load(io.BytesIO(data), allow_pickle=False)
        return (
            values.transpose(1, 2, 0) if values.ndim == 3 and has_bands_first(values.shape) else np.atleast_3d(values)
        )
    if is_netpbm(data):
        values, white = netpbm_values(data)
        return (values.clip(max=white) * np.uint16(255) // white).astype(np.uint8) if white < 255 else values
    pixels = pillow_pixels(with_pillow(data, kind))
    if kind == "BMP" and not pixels[..., 3:].any():  # many programs declare an alpha channel and leave it empty
        return pixels[..., :3]
    return pixels
