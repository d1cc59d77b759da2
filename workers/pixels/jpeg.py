"""Short cuts for the commonest file, a whole baseline JPEG of one scan. Other files go the general way."""

import struct
from typing import NamedTuple

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAME, _SCAN, _EXIF_OR_XMP = 0xFFC0, 0xFFDA, 0xFFE1
_ADOBE = 0xFFEE
_USUAL_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_SKIPPED = {0xFFC4, 0xFFDB, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # tables, comments and metadata


class PlainJpeg(NamedTuple):
    size: tuple[int, int]  # width and height, as stored
    may_be_turned: bool  # whether it has metadata that can hold an orientation
    height_offset: int
    block_height: int  # rows that are decoded together
    is_usual: bool  # whether it is grey, or YCbCr in one of the samplings that every decoder reads alike

    @classmethod
    def of(cls, data: bytes) -> "PlainJpeg | None":
        if not (data.startswith(_START) and data.endswith(_END)):
            return None
        offset, frame, may_be_turned, is_rgb = 2, 0, False, False
        try:
            while True:
                marker, length = struct.unpack_from(">HH", data, offset)
                if marker == _SCAN and frame:
                    height, width, channels = struct.unpack_from(">HHB", data, frame)
                    sampling = max(data[frame + 6 + 3 * channel] & 15 for channel in range(channels))
                    is_plain = height and width and sampling and channels == data[offset + 4]
                    components = data[frame + 5 : frame + 5 + 3 * channels]  # a name, a sampling and a table for each
                    is_usual = components[1::3] in _USUAL_SAMPLINGS and components[::3] != b"RGB" and not is_rgb
                    return cls((width, height), may_be_turned, frame, 8 * sampling, is_usual) if is_plain else None
                if marker == _FRAME:
                    frame = offset + 5
                elif marker not in _SKIPPED or data.startswith(b"MPF", offset + 4):  # several pictures in one file
                    return None
                may_be_turned |= marker == _EXIF_OR_XMP
                is_rgb |= marker == _ADOBE and data[offset + 15] == 0
                offset += 2 + length
        except (struct.error, IndexError, ValueError):
            return None

    def top(self, data: bytes, rows: int) -> bytearray | None:
        """A file that decodes sooner, to a picture whose first `rows` rows are the same. None if nothing is saved."""
        # Subsampled colour is interpolated from the next block too.
        height = rows + -rows % self.block_height + (self.block_height if self.block_height > 8 else 0)
        if height >= self.size[1]:
            return None
        shorter = bytearray(memoryview(data)[: -len(_END)])  # at the end mark, libjpeg would warn of the unread data
        struct.pack_into(">H", shorter, self.height_offset, height)
        return shorter
