"""Reads TIFF with tifffile. OpenCV scrambles planar files and multiplies by alpha, and Pillow refuses many kinds."""

import io
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.formats import pillow_pixels

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}


class TiffPixels(NamedTuple):
    pixels: Array  # (H, W, C) of 8 or 16 bits: grey or RGB, and perhaps alpha
    is_oriented: bool  # whether they have been made upright already
    is_premultiplied: bool  # whether the colours have been multiplied by alpha


def _orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _has_alpha(page: Any) -> bool:
    """A further band is alpha unless the file calls it unspecified."""
    if page.extrasamples:
        return bool(page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED)
    return bool(page.samplesperpixel - 1 == _COLOURS.get(page.photometric))


def describe(file: BinaryIO) -> tuple[int, int, int, bool, bool]:
    """The first page's width, height and orientation, whether more than thumbnails follow, and whether it has alpha."""
    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        pages = sum(not getattr(one, "subfiletype", 0) & 0b101 for one in tiff.pages[:1000])
        return page.imagewidth, page.imagelength, _orientation(page), max(pages, page.imagedepth) > 1, _has_alpha(page)


def _is_whole(data: bytes, start: int, size: int, page: Any) -> bool:
    """Of one strip or tile. The JPEG decoder would fill what is missing with grey."""
    if page.compression == tifffile.COMPRESSION.JPEG and size:
        return data[start : start + size].rstrip(b"\0").endswith(b"\xff\xd9")
    return start + size <= len(data)


def _bands(page: Any) -> Array:
    """(H, W, C), as stored."""
    stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, H, W, interleaved bands)
    return np.asarray(stored[0] if len(stored) == 1 else stored[..., 0].transpose(1, 2, 0))


def decode(data: bytes) -> TiffPixels:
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
            return TiffPixels(pillow_pixels(Image.open(io.BytesIO(data), formats=["TIFF"])), True, False)
        pixels = _bands(page)[..., : colours + _has_alpha(page)]
    white = (1 << page.bitspersample) - 1
    if page.bitspersample < 8:
        pixels, white = pixels.astype(np.uint8) * np.uint8(255 // white), 255
    elif page.bitspersample not in (8, 16):
        pixels, white = pixels << (16 - page.bitspersample), 65535
    if page.photometric == _WHITE_IS_ZERO:
        pixels = np.dstack([white - pixels[..., :1], pixels[..., 1:]])
    return TiffPixels(pixels, False, tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples)


def values(data: bytes) -> tuple[Array, Array | None]:
    """(H, W, C) as stored, in any dtype. If they are a palette's indices, also its colours, (n, 3) uint8."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        page: Any = tiff.pages.first
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return _bands(page)[..., :1], (page.colormap.T >> 8).astype(np.uint8)
        if page.samplesperpixel in (2, 4) and not _has_alpha(page):
            raise BadSampleError(f"it has {page.samplesperpixel} bands, and a map has one, or RGB")
        return _bands(page), None
