"""Decodes JPEG with simplejpeg, which raises libjpeg's complaints. They are the only sign of most damage."""

import io
import math
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL import Image

from prefetch.system.arrays import Array

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAME, _SCAN, _EXIF_OR_XMP = 0xFFC0, 0xFFDA, 0xFFE1
_ADOBE = 0xFFEE
_USUAL_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_SKIPPED = {0xFFC4, 0xFFDB, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # tables, comments and metadata
_PIXELS_ARE_LOST = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_READ_AHEAD = 16  # bytes that libjpeg may ask for beyond the last pixel's


class PlainJpeg(NamedTuple):
    """The commonest file, a whole baseline JPEG of one scan, for which there are short cuts."""

    size: tuple[int, int]  # width and height, as stored
    may_have_orientation: bool  # whether it has metadata that can hold an orientation
    height_offset: int
    block_height: int  # rows that are decoded together
    is_usual: bool  # whether it is grey, or YCbCr in one of the samplings that every decoder reads alike

    @classmethod
    def of(cls, data: bytes) -> "PlainJpeg | None":
        if not (data.startswith(_START) and data.endswith(_END)):
            return None
        offset, frame, may_have_orientation, is_rgb = 2, 0, False, False
        try:
            while True:
                marker, length = struct.unpack_from(">HH", data, offset)
                if marker == _SCAN and frame:
                    height, width, channels = struct.unpack_from(">HHB", data, frame)
                    sampling = max(data[frame + 6 + 3 * channel] & 15 for channel in range(channels))
                    is_plain = height and width and sampling and channels == data[offset + 4]
                    components = data[frame + 5 : frame + 5 + 3 * channels]  # a name, a sampling and a table for each
                    is_usual = components[1::3] in _USUAL_SAMPLINGS and components[::3] != b"RGB" and not is_rgb
                    return (
                        cls((width, height), may_have_orientation, frame, 8 * sampling, is_usual) if is_plain else None
                    )
                if marker == _FRAME:
                    frame = offset + 5
                elif marker not in _SKIPPED or data.startswith(b"MPF", offset + 4):  # several pictures in one file
                    return None
                may_have_orientation |= marker == _EXIF_OR_XMP
                is_rgb |= marker == _ADOBE and data[offset + 15] == 0
                offset += 2 + length
        except (struct.error, IndexError, ValueError):
            return None

    def top(self, data: bytes, rows: int, reduction: int) -> Array | None:
        """Decodes little more than the first `rows` rows. None if nothing is saved, or if anything is amiss."""
        # Subsampled colour is interpolated from the next block too.
        height = rows + -rows % self.block_height + (self.block_height if self.block_height > 8 else 0)
        if height >= self.size[1]:
            return None
        shorter = bytearray(data)
        struct.pack_into(">H", shorter, self.height_offset, height)
        width, height = reduced((self.size[0], height), reduction)
        pixels = np.empty((height, width, 3), np.uint8)
        try:
            simplejpeg.decode_jpeg(shorter, min_width=width, min_height=height, buffer=pixels)
        except ValueError as complaint:
            # The first complaint is raised. If it is of the rows that were left unread, all others are in the buffer.
            if not str(complaint).endswith("extraneous bytes before marker 0xd9"):
                return None
        return pixels


def reduced(size: tuple[int, int], reduction: int) -> tuple[int, int]:
    return math.ceil(size[0] / reduction), math.ceil(size[1] / reduction)


def reduced_rectangle(rectangle: Sequence[int], reduction: int) -> list[int]:
    """The whole pixels that cover it."""
    x1, y1, x2, y2 = rectangle
    return [x1 // reduction, y1 // reduction, *reduced((x2, y2), reduction)]


def decode(data: bytes, size: tuple[int, int], reduction: int) -> tuple[Array, str]:
    """(H, W, 3), and libjpeg's complaint if it had one and yet found every pixel. Raises ValueError otherwise."""
    width, height = reduced(size, reduction)
    try:
        pixels = simplejpeg.decode_jpeg(data, min_width=width, min_height=height)
    except ValueError as error:
        complaint = str(error)
        if _PIXELS_ARE_LOST.search(complaint):
            raise
        return _leniently(data, (width, height), reduction), "" if "subsampling level" in complaint else complaint
    if reduction > 1 and max(size) < 8:  # several scales give this size, and simplejpeg may have taken another
        return _leniently(data, (width, height), reduction), ""
    return pixels, ""


def _leniently(data: bytes, size: tuple[int, int], reduction: int) -> Array:
    """Pillow's libjpeg gives the same pixels. It passes over oddities, and reads rare kinds of subsampling too."""
    if PlainJpeg.of(data):  # at an early end mark it would fill in grey, and without one it runs out of data
        data = data.removesuffix(_END) + bytes(_READ_AHEAD)
    mode = "CMYK" if Image.open(io.BytesIO(data), formats=["JPEG"]).mode == "CMYK" else "RGB"
    pixels = np.asarray(Image.frombytes(mode, size, data, "jpeg", mode, "", reduction, 0))
    if mode == "RGB":
        return pixels
    inks, brightness = 255 - pixels[..., :3], pixels[..., 3:].astype(np.uint16)  # both are stored inverted
    return np.asarray(brightness - (inks * brightness >> 8), np.uint8)
