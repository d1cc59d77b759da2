"""Decodes only the part of a 16-bit PNG that is needed.

Most of the time goes into undoing its filters, for which libpng has no vector code at this depth. A pixel's filter
looks only up and to the left. So the rows are inflated by the faster libdeflate, cut off to the right of and below what
is needed, and handed to libpng as a smaller file without compression.
"""

import struct
from contextlib import suppress

import imagecodecs
import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.pixels.program import Rectangle

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBBBB")
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type
_LOOKS_UP = 2  # the filters from this one on do


def _chunk(kind: bytes, content: bytes) -> list[bytes]:
    checksum = imagecodecs.deflate_crc32(content, imagecodecs.deflate_crc32(kind))
    return [len(content).to_bytes(4), kind, content, checksum.to_bytes(4)]


def _compressed(data: bytes) -> bytes:
    """Raises for a file that is damaged, or that has a transparent colour."""
    parts: list[bytes] = []
    offset = len(_SIGNATURE)
    while True:
        length, kind = struct.unpack_from(">I4s", data, offset)
        end = offset + 8 + length
        content = data[offset + 8 : end]
        if kind == b"tRNS" or _chunk(kind, content)[-1] != data[end : end + 4]:
            raise ValueError(kind)
        if kind == b"IEND":
            return b"".join(parts)
        if kind == b"IDAT":
            parts.append(content)
        offset = end + 4


def deep_part(data: bytes, needed: Rectangle | None) -> Array | None:
    """(H, W, C) uint16, unset outside `needed`. None for a file that is unusual, or in which anything is amiss."""
    width, height, bits, colour_type, _, _, is_interlaced = _HEADER.unpack_from(data, 16)
    _, top, right, bottom = needed or (0, 0, width, height)
    if bits != 16 or is_interlaced or top >= bottom or not right:
        return None
    with suppress(ValueError, RuntimeError, KeyError, struct.error):
        channels = _CHANNELS[colour_type]
        inflated = imagecodecs.deflate_decode(_compressed(data), out=height * (1 + 2 * channels * width))
        rows = np.frombuffer(inflated, np.uint8).reshape(height, 1 + 2 * channels * width)
        first = int(np.flatnonzero(rows[: top + 1, 0] < _LOOKS_UP).max(initial=0))
        part = rows[first:bottom, : 1 + 2 * channels * right].tobytes()
        chunks = [
            *_chunk(b"IHDR", _HEADER.pack(right, bottom - first, bits, colour_type, 0, 0, 0)),
            *_chunk(b"IDAT", bytes(imagecodecs.deflate_encode(part, level=0))),
            *_chunk(b"IEND", b""),
        ]
        pixels = np.empty((height, width, channels), np.uint16)
        pixels[first:bottom, :right] = np.atleast_3d(imagecodecs.png_decode(b"".join([_SIGNATURE, *chunks])))
        return pixels
    return None
