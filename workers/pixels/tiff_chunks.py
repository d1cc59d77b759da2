"""Decodes a tiled TIFF whose last row of chunks is mostly not needed, as in a window of a larger file.

Inflating is nearly all that such a window costs, and it can stop at the last row that is needed. That skips the chunk's
checksum, so a process does it only for a chunk that it has once inflated to its end.
"""

import zlib
from typing import Any

import imagecodecs
import numpy as np
import xxhash

from prefetch.system.arrays import Array

_DEFLATE = (8, 32946)
_NO_PREDICTOR, _DIFFERENCES = 1, 2
_MOST_REMEMBERED = 100_000

_intact: set[int] = set()  # hashes of compressed chunks


def can_stop_early(page: Any) -> bool:
    """Python's zlib, which can stop, is half as fast as the libdeflate that inflates whole chunks."""
    if not (page.keyframe is page and page.is_tiled and page.compression in _DEFLATE and page.shaped[:2] == (1, 1)):
        return False
    is_plain = page.dtype is not None and page.bitspersample == 8 * page.dtype.itemsize and page.fillorder == 1
    is_predicted_plainly = is_plain and page.predictor in (_NO_PREDICTOR, _DIFFERENCES * (page.dtype.kind in "iu"))
    return (
        is_predicted_plainly
        and all(page.databytecounts)
        and 0 < 2 * (page.imagelength % page.tilelength) <= page.tilelength
    )


def decoded(page: Any) -> Array:
    """(H, W, C), of a page that `can_stop_early`."""
    pixels, file = np.empty(page.shaped[2:], page.dtype), page.parent.filehandle
    across = -(-page.imagewidth // page.tilewidth)
    if len(page.dataoffsets) != across * -(-page.imagelength // page.tilelength):
        raise ValueError("some of its chunks are missing")
    for number, (offset, size) in enumerate(zip(page.dataoffsets, page.databytecounts, strict=True)):
        y, x = number // across * page.tilelength, number % across * page.tilewidth
        part = pixels[y : y + page.tilelength, x : x + page.tilewidth]
        file.seek(offset)
        part[...] = _top_of(file.read(size), len(part), page, number)[: len(part), : part.shape[1]]
    return pixels


def _top_of(data: bytes, rows: int, page: Any, number: int) -> Array:
    """At least so many rows of one chunk."""
    digest = xxhash.xxh3_128_intdigest(data)
    if rows == page.tilelength or digest not in _intact:
        whole: Array = page.decode(data, number)[0][0]
        if len(_intact) >= _MOST_REMEMBERED:
            _intact.clear()
        _intact.update([digest] if whole.shape[:2] == (page.tilelength, page.tilewidth) else [])
        return whole
    stored = np.dtype(page.parent.byteorder + page.dtype.char)
    start = zlib.decompressobj().decompress(data, rows * page.tilewidth * page.samplesperpixel * stored.itemsize)
    top = np.frombuffer(start, stored).reshape(rows, page.tilewidth, -1).astype(page.dtype, copy=False)
    return np.asarray(imagecodecs.delta_decode(top, axis=1)) if page.predictor == _DIFFERENCES else top
