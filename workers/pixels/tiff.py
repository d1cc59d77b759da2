"""Reads TIFF with tifffile. OpenCV scrambles planar files and multiplies by alpha, and Pillow refuses many kinds.

Pages of one size and kind count as further bands. Thumbnails, overviews and masks are passed over.
"""

import io
import math
import struct
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels import tiff_chunks
from prefetch.workers.pixels.formats import pillow_pixels
from prefetch.workers.pixels.header import Declared, Header
from prefetch.workers.pixels.quiet import quietly

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_COLOURS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}
_MOST_PAGES = 4096
_COMPRESSION, _NO_DATA = 259, 42113
_LAYOUT_TAGS = {258, 273, 279, 324, 325, 338, 339, _NO_DATA}  # those that decide the pixels and may not fit an entry
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4}


class TiffPixels(NamedTuple):
    pixels: Array  # (H, W, C) in any dtype
    is_oriented: bool  # whether they have been made upright already
    is_premultiplied: bool  # whether the colours have been multiplied by alpha


class PlainTiff(NamedTuple):
    """One uncompressed page, whose pixels can be used where they lie. Files that are laid out alike share one."""

    header: Header
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, data: bytes) -> "PlainTiff | None":
        """tifffile takes longer to parse a small file than we may take for all of it, so its answer is remembered."""
        if not data.startswith(b"II*\0"):
            return None
        start = int.from_bytes(data[4:8], "little")
        directory = data[start + 2 : start + 6 + 12 * int.from_bytes(data[start : start + 2], "little")]
        if (spans := _layout_spans(directory)) is None:
            return None
        key = (directory, len(data), *(data[span] for span in spans))
        with suppress(KeyError):
            return _plain_layouts[key]
        if len(_plain_layouts) >= 256:
            _plain_layouts.clear()
        plain = _plain_layouts[key] = cls._parsed(data)
        return plain

    @classmethod
    def _parsed(cls, data: bytes) -> "PlainTiff | None":
        # If anything is wrong, the long way will tell what.
        with suppress(Exception), quietly(), tifffile.TiffFile(io.BytesIO(data)) as tiff:
            page: Any = tiff.pages.first
            header = _header(tiff)
            is_as_stored = page.is_final and page.photometric in (_BLACK_IS_ZERO, _RGB) and not header.has_alpha
            is_whole = page.dataoffsets[0] + page.nbytes <= len(data) and sum(page.databytecounts) >= page.nbytes
            if is_as_stored and is_whole and header.orientation == 1 and page.bitspersample == 8 * page.dtype.itemsize:
                return cls(header, page.dataoffsets[0], page.dtype, page.shaped)
        return None

    def pixels(self, data: bytes) -> Array:
        return _as_bands(np.frombuffer(data, self.dtype, math.prod(self.shape), self.offset).reshape(self.shape))


_plain_layouts: dict[tuple[object, ...], PlainTiff | None] = {}


@lru_cache(256)
def _layout_spans(directory: bytes) -> list[slice] | None:
    """Where the values lie that a directory only points to. None unless it is the only one, and uncompressed."""
    if len(directory) % 12 != 4 or not directory.endswith(bytes(4)):
        return None
    spans = []
    for tag, kind, count, value in struct.iter_unpack("<HHII", directory[:-4]):
        if tag == _COMPRESSION and value & 0xFFFF != 1:
            return None
        if tag in _LAYOUT_TAGS and (size := count * _TYPE_SIZES.get(kind, 8)) > 4:
            spans.append(slice(value, value + size))
    return spans


def _has_alpha(page: Any) -> bool:
    """One further band is alpha unless the file calls it unspecified."""
    if page.samplesperpixel - 1 != _COLOURS.get(page.photometric, page.samplesperpixel - 1):
        return False
    if page.extrasamples:
        return bool(page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED)
    return page.photometric in _COLOURS


def _is_for_pillow(page: Any) -> bool:
    """A palette, CMYK, YCbCr or a fax."""
    return page.photometric not in _COLOURS or page.bitspersample not in range(2, 65)


def _pages(tiff: tifffile.TiffFile) -> tuple[list[Any], bool]:
    """Those that are bands, and whether there are others."""
    pages: list[Any] = list(tiff.pages[: _MOST_PAGES + 1])
    first, *rest = pages
    if len(rest) == _MOST_PAGES:
        raise BadSampleError(f"it has more than the limit of {_MOST_PAGES:,} pages")
    rest = [page for page in rest if not getattr(page, "subfiletype", 0) & 0b101]
    kinds = {
        (one.shaped, one.dtype, one.photometric, one.bitspersample) for one in (p.keyframe for p in (first, *rest))
    }
    are_bands = len(kinds) == 1 and not _is_for_pillow(first)
    return ([first, *rest], False) if are_bands else ([first], bool(rest))


def _header(tiff: tifffile.TiffFile) -> Header:
    pages, has_other_pages = _pages(tiff)
    page, no_data = pages[0], None
    bands, bits = len(pages) * page.imagedepth * page.samplesperpixel, page.bitspersample
    has_alpha = _has_alpha(page) and bands == page.samplesperpixel
    is_unsigned = page.dtype is not None and page.dtype.kind == "u"
    is_8_bits = _is_for_pillow(page) or (is_unsigned and bits <= 8 and bands - has_alpha in (1, 3))
    with suppress(ValueError):
        no_data = float(page.tags.valueof(_NO_DATA, ""))
    white = (1 << bits) - 1 if is_unsigned and not _is_for_pillow(page) and bits <= 16 else None
    return Header(
        size=(page.imagewidth, page.imagelength),
        format="TIFF",
        orientation=int(page.tags.valueof("Orientation", 1)),
        has_alpha=has_alpha,
        bands=bands,
        is_deep=has_other_pages or not is_8_bits,
        declared=Declared(white and max(white, 255), no_data, has_other_pages),
    )


def describe(file: BinaryIO) -> Header:
    with tifffile.TiffFile(file) as tiff:
        return _header(tiff)


def _is_whole(data: bytes, start: int, size: int, page: Any) -> bool:
    """Of one strip or tile. The JPEG decoder would fill what is missing with grey."""
    if page.keyframe.compression == tifffile.COMPRESSION.JPEG and size:
        return data[start : start + size].rstrip(b"\0").endswith(b"\xff\xd9")
    return start + size <= len(data)


def _as_bands(stored: Array) -> Array:
    """(H, W, C) from tifffile's (planes, depth, H, W, interleaved bands)."""
    return stored.transpose(2, 3, 1, 0, 4).reshape(*stored.shape[2:4], -1)


def _bands(page: Any) -> Array:
    if tiff_chunks.can_stop_early(page):
        return tiff_chunks.decoded(page)
    return _as_bands(page.asarray(squeeze=False, maxworkers=1))


def _page_pixels(page: Any) -> Array:
    pixels, bits = _bands(page), page.keyframe.bitspersample
    if pixels.dtype.kind != "u":
        return pixels
    white = (1 << bits) - 1
    if bits < 8:
        pixels, white = pixels.astype(np.uint8) * np.uint8(255 // white), 255
    if page.keyframe.photometric == _WHITE_IS_ZERO:
        return np.dstack([white - pixels[..., :1], pixels[..., 1:]]) if _has_alpha(page.keyframe) else white - pixels
    return pixels


def decode(data: bytes) -> TiffPixels:
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        pages = _pages(tiff)[0]
        for page in pages:
            parts = zip(page.dataoffsets, page.databytecounts, strict=False)
            if not all(_is_whole(data, *part, page) for part in parts):
                raise BadSampleError("it is cut short")
        if _is_for_pillow(pages[0]):
            return TiffPixels(pillow_pixels(Image.open(io.BytesIO(data), formats=["TIFF"])), True, False)
        planes = [_page_pixels(page).transpose(2, 0, 1) for page in pages]
    pixels = (planes[0] if len(planes) == 1 else np.concatenate(planes)).transpose(1, 2, 0)
    return TiffPixels(pixels, False, tifffile.EXTRASAMPLE.ASSOCALPHA in pages[0].extrasamples)


def values(data: bytes) -> tuple[Array, Array | None]:
    """A map's (H, W, C) as stored, in any dtype. If they are a palette's indices, also its colours, (n, 3) uint8."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        (page, *further_pages), has_other_pages = _pages(tiff)
        if further_pages or has_other_pages or page.imagedepth > 1:
            raise BadSampleError("it has several pages, and a map has one. Save each page as a map of its own")
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return _bands(page)[..., :1], (page.colormap.T >> 8).astype(np.uint8)
        if page.samplesperpixel in (2, 4) and not _has_alpha(page):
            raise BadSampleError(f"it has {page.samplesperpixel} bands, and a map has one, or RGB")
        return _bands(page), None
