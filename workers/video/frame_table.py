"""What the index knows about one video: its packets, which frame each one shows, and when."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np

from prefetch.system.arrays import Array

HIDDEN = -1  # in place of a frame's number, for a packet that shows none


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    problem: str = ""  # why it is a bad sample. If so, nothing else is known.
    files: list[bytes] = []  # of a folder of frames, in order. If so, nothing else is known.
    stamp: tuple[int, int] | None = None  # of the file, if it is one of its own
    digest: bytes = b""  # of all packets
    stream: int = 0
    codec: str = ""
    extradata: bytes = b""
    reorder_depth: int = 0
    stored_size: tuple[int, int] = (0, 0)
    orientation: int = 1  # as EXIF would state it
    colorspace: int = 2  # FFmpeg's numbers, of which these defaults mean "not stated"
    color_range: int = 0
    tick: float = 0.0  # the seconds in one unit of `times`
    is_direct: bool = False  # whether the packets lie in the file as they are, so that no demuxer is needed
    may_skip: bool = False  # whether a frame that no other refers to may be left out


def _empty() -> Array:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class FrameTable:
    facts: Facts
    # For each packet, in the order of decoding:
    offsets: Array = field(default_factory=_empty)
    sizes: Array = field(default_factory=_empty)
    shows: Array = field(default_factory=_empty)  # a frame's number, or HIDDEN
    # For each packet that a decoder can start from. The first packet is always among them.
    keys: Array = field(default_factory=_empty)  # its number
    key_times: Array = field(default_factory=_empty)  # what the demuxer is asked to seek
    # For each frame:
    times: Array = field(default_factory=_empty)  # from 0
    checksums: Array = field(default_factory=_empty)  # only of a video that had to be decoded to be indexed

    def to_bytes(self) -> Array:
        """Steps between neighbours compress far better than the numbers do."""
        gaps = np.diff(self.offsets, prepend=0) - np.append(0, self.sizes[:-1])[: len(self.sizes)]
        steps = [np.diff(column, prepend=0) for column in (self.shows, self.keys, self.key_times, self.times)]
        columns = [column.astype("<i8").tobytes() for column in (gaps, self.sizes, *steps, self.checksums)]
        return np.frombuffer(zlib.compress(msgspec.msgpack.encode((self.facts, columns))), np.uint8)

    @classmethod
    def from_bytes(cls, packed: Array) -> "FrameTable":
        facts, columns = msgspec.msgpack.decode(zlib.decompress(packed.data), type=tuple[Facts, list[bytes]])
        gaps, sizes, *steps, checksums = (np.frombuffer(column, "<i8") for column in columns)
        shows, keys, key_times, times = (column.cumsum() for column in steps)
        return cls(facts, (gaps + sizes).cumsum() - sizes, sizes, shows, keys, key_times, times, checksums)

    @property
    def frame_count(self) -> int:
        return len(self.facts.files) or len(self.times)

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, when it is upright."""
        width, height = self.facts.stored_size
        return (height, width) if self.facts.orientation >= 5 else (width, height)

    @cached_property
    def seconds(self) -> Array:
        """When each frame appears."""
        return self.times * self.facts.tick

    @cached_property
    def packets(self) -> Array:
        """The packet of each frame."""
        return np.argsort(self.shows, kind="stable")[len(self.shows) - len(self.times) :]

    @cached_property
    def _first_frames(self) -> Array:
        """For each key, the first frame that is right when decoding starts there.

        In an open group of pictures, those shown before the keyframe refer to the group before it.
        """
        later = np.where(self.shows == HIDDEN, self.frame_count, self.shows)
        earliest = np.minimum.accumulate(later[::-1])[::-1]
        firsts = np.where(self.shows[self.keys] == HIDDEN, earliest[self.keys], self.shows[self.keys])
        return np.maximum.accumulate(np.append(0, firsts[1:]))

    def since_keyframe(self, frames: Array) -> Array:
        """For each, how many frames are decoded before it."""
        return np.asarray(frames - self._first_frames[np.searchsorted(self._first_frames, frames, side="right") - 1])

    def key_before(self, frame: int) -> int:
        """The place among `keys` of the last one from which that frame can be decoded."""
        by_time = np.searchsorted(self._first_frames, frame, side="right")
        return int(min(by_time, np.searchsorted(self.keys, self.packets[frame], side="right"))) - 1
