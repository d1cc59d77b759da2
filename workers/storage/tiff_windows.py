"""Reads a part of a large TIFF, as a small TIFF of its own.

A TIFF's pixels lie in chunks, tiles or strips, that are compressed one by one. The chunks under a rectangle are copied
as they are, with the tags that say how to decode them. So every decoder and cache treats the part as any other file.
"""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, ClassVar

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.workers.faults import BadSampleError
from prefetch.workers.storage.files import LooseFile, StoredFile, require_readable_size
from prefetch.workers.storage.packs import opened

_WIDTH, _HEIGHT, _STRIP_OFFSETS, _STRIP_ROWS, _STRIP_SIZES = 256, 257, 273, 278, 279
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_SIZES = 322, 323, 324, 325
# Bits, compression, colours, bands, predictor, palette, alpha, number format, JPEG's tables, YCbCr, no data and LERC.
_DECODING_TAGS = {258, 259, 262, 266, 277, 280, 281, 284, 292, 293, 317, 320, 332, 338, 339, 347, 529, 530, 531, 532}
_DECODING_TAGS |= {42113, 50674}
_LONG, _OLD_JPEG = 4, 6

Entry = tuple[int, int, bytes]  # a tag's type, its count and its value
Rectangle = tuple[int, int, int, int]


@dataclass(frozen=True, eq=False)
class TiffLayout:
    size: tuple[int, int]  # width and height
    chunk: tuple[int, int]  # the same of a tile or a strip
    is_tiled: bool
    pixel_bytes: int  # in one chunk, if those are uncompressed strips, which can be cut anywhere. Otherwise 0.
    offsets: Array  # (planes, rows, columns) of the chunks
    lengths: Array
    byte_order: str
    tags: dict[int, Entry]

    def around(self, rectangle: Rectangle) -> Rectangle:
        """The least that can be read to get a rectangle."""
        if self.pixel_bytes:
            return rectangle
        (x1, y1, x2, y2), (width, height) = rectangle, self.chunk
        x2, y2 = (x2, y2) if self.is_tiled else (self.size[0], min(y2 + -y2 % height, self.size[1]))
        return x1 - x1 % width, y1 - y1 % height, x2, y2

    def spans(self, window: Rectangle) -> tuple[Array, Array]:
        """The offsets and the lengths of the bytes of a window that `around` gave."""
        (x1, y1, x2, y2), (width, height) = window, self.chunk
        if self.pixel_bytes:
            strips, rows = np.divmod(np.arange(y1, y2), height)
            offsets = (self.offsets[:, strips, 0] + (rows * width + x1) * self.pixel_bytes).ravel()
            return offsets, np.full(len(offsets), (x2 - x1) * self.pixel_bytes)
        chunks = np.s_[:, y1 // height : -(-y2 // height), x1 // width : -(-x2 // width)]
        return self.offsets[chunks].ravel(), self.lengths[chunks].ravel()

    def file_start(self, window: Rectangle, lengths: Array) -> bytes:
        """All that comes before the pixels, in a TIFF of this window whose chunks have these lengths."""
        order, (width, height) = self.byte_order, (window[2] - window[0], window[3] - window[1])
        if self.is_tiled:
            offsets_tag, numbers = _TILE_OFFSETS, {_TILE_WIDTH: self.chunk[0], _TILE_HEIGHT: self.chunk[1]}
        else:
            lengths = lengths.reshape(-1, height).sum(axis=1) if self.pixel_bytes else lengths  # one strip a plane
            offsets_tag, numbers = _STRIP_OFFSETS, {_STRIP_ROWS: height if self.pixel_bytes else self.chunk[1]}

        def longs(values: Any) -> Entry:
            return _LONG, np.size(values), np.asarray(values).astype(f"{order}u4").tobytes()

        entries = self.tags | {tag: longs(value) for tag, value in (numbers | {_WIDTH: width, _HEIGHT: height}).items()}
        entries[offsets_tag] = entries[_TILE_SIZES if self.is_tiled else _STRIP_SIZES] = longs(lengths)
        values_start = 14 + 12 * len(entries)
        pixels_start = values_start + sum(_aligned(len(value)) for _, _, value in entries.values() if len(value) > 4)
        entries[offsets_tag] = longs((pixels_start + lengths.cumsum() - lengths) * (lengths > 0))
        directory, values = struct.pack(f"{order}2sHIH", b"II" if order == "<" else b"MM", 42, 8, len(entries)), b""
        for tag, (kind, count, value) in sorted(entries.items()):
            if len(value) > 4:
                offset = struct.pack(f"{order}I", values_start + len(values))
                value, values = offset, values + value.ljust(_aligned(len(value)), b"\0")
            directory += struct.pack(f"{order}HHI4s", tag, kind, count, value)
        return directory + bytes(4) + values


def _aligned(length: int) -> int:
    return length + length % 2


def _parsed(file: IO[bytes]) -> TiffLayout | None:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page, *others = (one for one in tiff.pages[:64] if not getattr(one, "subfiletype", 0) & 0b101)
        if others or not isinstance(page, tifffile.TiffPage) or page.imagedepth > 1:
            return None
        if page.tags.valueof("Orientation", 1) != 1 or page.compression == _OLD_JPEG:
            return None
        size = page.imagewidth, page.imagelength
        chunk = (page.tilewidth, page.tilelength) if page.is_tiled else (size[0], min(page.rowsperstrip, size[1]))
        grid = -1, math.ceil(size[1] / chunk[1]), math.ceil(size[0] / chunk[0])
        offsets, lengths = (
            np.array(values, np.int64).reshape(grid) for values in (page.dataoffsets, page.databytecounts)
        )
        is_plain = page.compression == page.predictor == 1 and page.bitspersample % 8 == 0 and not page.is_subsampled
        can_be_cut = is_plain and not page.is_tiled and lengths.all()
        if not can_be_cut and grid[1:] == (1, 1):
            return None
        tags = {}
        for tag in (tag for tag in page.tags if tag.code in _DECODING_TAGS):
            file.seek(tag.valueoffset)
            tags[tag.code] = int(tag.dtype), tag.count, file.read(tag.valuebytecount)
        pixel_bytes = page.bitspersample // 8 * page.samplesperpixel // len(offsets) if can_be_cut else 0
        return TiffLayout(size, chunk, page.is_tiled, pixel_bytes, offsets, lengths, tiff.byteorder, tags)


@lru_cache(128)
def _layout(file: LooseFile, stamp: object) -> TiffLayout | None:
    from prefetch.workers.pixels.quiet import quietly

    with opened(file.path, file.listed, 1 << 16) as stream, quietly():
        try:
            return _parsed(stream)
        except Exception as error:  # reading it whole will tell what is wrong with it
            if getattr(error, "errno", None) or isinstance(error, ConnectionError | TimeoutError):
                raise
            return None


def layout_of(file: StoredFile) -> TiffLayout | None:
    """None unless it is a TIFF with one upright page, of which parts can be read."""
    if isinstance(file, LooseFile) and file.path.partition("?")[0].lower().endswith((".tif", ".tiff")):
        with suppress(FileNotFoundError):
            return _layout(file, file.stamp())
    return None


@dataclass(frozen=True)
class TiffWindow(StoredFile):
    reading_waits: ClassVar[bool] = True

    file: LooseFile
    layout: TiffLayout
    window: Rectangle  # from `layout.around`

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def stamp_waits(self) -> bool:
        return self.file.stamp_waits

    def stamp(self) -> object:
        return self.file.stamp(), self.window

    def read(self) -> bytes:
        offsets, lengths = self.layout.spans(self.window)
        require_readable_size(int(lengths.sum()))
        parts = [self.layout.file_start(self.window, lengths)]
        with opened(self.path, self.file.listed, 1 << 20) if is_url(self.path) else open(self.path, "rb", 0) as file:
            for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                file.seek(offset)
                parts.append(file.read(length))
        if sum(map(len, parts[1:])) < lengths.sum():
            raise BadSampleError("it is cut short")
        return b"".join(parts)
