"""Reads TIFF with tifffile. OpenCV scrambles planar files and multiplies by alpha, and Pillow refuses many kinds."""

import io
import logging
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}

tifffile.logger().addHandler(logging.NullHandler())  # its messages name no file


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def describe(file: BinaryIO) -> tuple[int, int, int, int]:
    """The first page's width, height and orientation, and the number of pages that are no thumbnails."""
    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        pages = sum(not getattr(one, "subfiletype", 0) & 0b101 for one in tiff.pages[:1000])
        return page.imagewidth, page.imagelength, _orientation(page), max(pages, page.imagedepth)


def _is_whole(data: bytes, start: int, size: int, page: Any) -> bool:
    """Of one strip or tile. The JPEG decoder would fill what is missing with grey."""
    if page.compression == tifffile.COMPRESSION.JPEG and size:
        return data[start : start + size].rstrip(b"\0").endswith(b"\xff\xd9")
    return start + size <= len(data)


def decode(data: bytes) -> tuple[Array, bool]:
    """(H, W, 3) of 8 or 16 bits, and whether it has been turned upright already."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page: Any = tiff.pages.first
        colours = _COLOURS.get(page.photometric)
        if page.dtype is not None and (page.dtype.kind not in "ub" or page.dtype.itemsize > 2):
            raise BadSampleError(
                f"its pixels are {page.dtype}, and only unsigned 8 and 16 bits can be read as an image"
            )
        if colours and page.samplesperpixel > colours + 1:
            raise BadSampleError(f"it has {page.samplesperpixel} bands, and only grey or RGB, with alpha, can be read")
        if not all(_is_whole(data, *part, page) for part in zip(page.dataoffsets, page.databytecounts, strict=False)):
            raise BadSampleError("it is cut short")
        if not colours or page.bitspersample not in range(2, 17):  # a palette, CMYK, YCbCr or a fax
            return np.asarray(Image.open(io.BytesIO(data), formats=["TIFF"]).convert("RGB")), True
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, interleaved bands)
    pixels = (stored[0] if len(stored) == 1 else stored[..., 0].transpose(1, 2, 0))[..., :colours]
    white = (1 << page.bitspersample) - 1
    if page.bitspersample < 8:
        pixels, white = pixels.astype(np.uint8) * np.uint8(255 // white), 255
    elif page.bitspersample not in (8, 16):
        pixels, white = pixels << (16 - page.bitspersample), 65535
    pixels = white - pixels if page.photometric == _WHITE_IS_ZERO else pixels
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))), False


def values(data: bytes, as_colours: bool) -> Array:
    """(H, W, C) as stored, in any dtype. A palette gives its indices, or with `as_colours` its RGB."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page: Any = tiff.pages.first
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        if as_colours and page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return np.asarray((page.colormap.T[stored[0, ..., 0]] >> 8).astype(np.uint8))
    return np.asarray(stored[0] if len(stored) == 1 else stored[..., 0].transpose(1, 2, 0))
