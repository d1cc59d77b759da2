"""Decodes the frames that are asked for, and as few others as it can.

Each packet goes in with its own number for a time, and its frame comes out with that number. So no frame is ever known
by a timestamp or by counting from a seek. If what comes out is not what the frame table says, the decoder starts again
from further back, and in the end from the first packet.
"""

from collections.abc import Callable, Container, Generator
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.decode import oriented
from prefetch.workers.video.containers import as_bad_sample, av, make_strict, opened
from prefetch.workers.video.files import CHANGED, VideoFile
from prefetch.workers.video.frame_table import HIDDEN, Facts, FrameTable

# Each with its number, and the decoder that it is for.
_Packets = Generator[tuple[int, "av.Packet[Any]", av.VideoCodecContext], None, None]

_LONGEST_DELAY = 32  # packets, from a frame's own until it comes out
_READ_AT_ONCE = 2 << 20  # bytes


def checksum(frame: av.VideoFrame) -> int:
    """Of the first plane, without its padding."""
    plane = frame.planes[0]
    rows = np.frombuffer(plane, np.uint8, plane.height * abs(plane.line_size)).reshape(plane.height, -1)  # type: ignore[call-overload]
    row_bytes = plane.width * (2 if frame.format.components[0].bits > 8 else 1)
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(rows[::2, :row_bytes]).data) >> 32


class Converter:
    """From decoded frames to upright RGB. One thread may use it."""

    def __init__(self) -> None:
        self._reformatter = av.video.reformatter.VideoReformatter()

    def rgb(self, frame: av.VideoFrame, facts: Facts) -> Array:
        # What only the container states does not reach a decoder that is fed directly.
        if frame.colorspace == Facts().colorspace:
            frame.colorspace = facts.colorspace
        if facts.is_direct and facts.color_range:
            frame.color_range = facts.color_range
        with as_bad_sample():
            pixels = self._reformatter.reformat(frame, *facts.stored_size, "rgb24", threads=1).to_ndarray()
        return oriented(pixels, facts.orientation)


class Decoder:
    """For one video. Frames cost least when they are asked for in rising order."""

    def __init__(self, file: VideoFile, table: FrameTable, still_working: Callable[[], None]) -> None:
        self.table, self._file, self._still_working = table, file, still_working
        self._packets: _Packets | None = None
        self._ready: dict[int, av.VideoFrame] = {}
        self._skipped: set[int] = set()  # frames that it has passed over, and that have not yet had their turn
        self._start = self._next = 0  # the first packet that it was given, and the next
        self._shown = HIDDEN  # the last frame that came out
        self._may_skip = table.facts.may_skip

    def close(self) -> None:
        if self._packets:
            self._packets.close()
        self._packets = None
        self._ready.clear()
        self._skipped.clear()

    def frame(self, number: int, later: Container[int]) -> av.VideoFrame:
        """`later` has the frames that may be asked for next. Raises BadSampleError."""
        key = self.table.key_before(number)
        starts = [None] * self._is_on_the_way(number, key) + [key, max(key - 1, 0), 0]
        for attempt, start in enumerate(starts, 1):
            try:
                if start is not None:
                    self._restart(start, is_last_resort=attempt == len(starts))
                with as_bad_sample():
                    return self._go_to(number, later)
            except BaseException as error:
                self.close()
                if attempt == len(starts) or not isinstance(error, BadSampleError) or str(error) == CHANGED:
                    raise
        raise AssertionError

    def _is_on_the_way(self, number: int, key: int) -> bool:
        is_to_come = self._shown < number and number not in self._skipped
        is_near = self._start <= self.table.keys[key] <= self._next
        return self._packets is not None and (number in self._ready or (is_to_come and bool(is_near)))

    def _restart(self, key: int, is_last_resort: bool) -> None:
        self.close()
        facts = self.table.facts
        self._start = self._next = int(self.table.keys[key])
        self._shown, self._may_skip = HIDDEN, facts.may_skip and not is_last_resort
        self._packets = (_read_directly if facts.is_direct else _demuxed)(self._file, self.table, key)

    def _go_to(self, number: int, later: Container[int]) -> av.VideoFrame:
        assert self._packets
        table = self.table
        self._ready = {one: frame for one, frame in self._ready.items() if one == number or one in later}
        self._skipped = {one for one in self._skipped if one > number}
        while number not in self._ready:
            given = next(self._packets, None)
            if given is None or self._shown > number or self._next > table.packets[number] + _LONGEST_DELAY:
                raise BadSampleError(f"it is damaged, so that its frame {number:,} is missing")
            place, packet, codec = given
            self._next = place + 1
            if place < len(table.shows):
                packet.pts = place
                shown = int(table.shows[place])
                is_skipped = self._may_skip and shown != number and shown not in later
                self._skipped.update([shown] * (is_skipped and shown > number))
                codec.skip_frame = "NONREF" if is_skipped else "DEFAULT"
            for frame in self._decoded(codec, packet, place):
                if (shown := self._identify(frame)) == number or (shown > number and shown in later):
                    self._ready[shown] = self._checked(frame, shown)
            if not place % 16:
                self._still_working()
        return self._ready[number]

    def _decoded(self, codec: av.VideoCodecContext, packet: "av.Packet[Any]", place: int) -> list[av.VideoFrame]:
        try:
            return codec.decode(packet if packet.size else None)
        except av.InvalidDataError:
            if place < len(self.table.shows) and self._lacks_references(place):
                return []
            raise

    def _lacks_references(self, place: int) -> bool:
        """Whether a packet is one that refers to what lies before the start, and so cannot be decoded."""
        shows = self.table.shows
        return bool(shows[place] < shows[self._start] or (not self._start and place < self.table.packets[0]))

    def _identify(self, frame: av.VideoFrame) -> int:
        """Its number, or HIDDEN if it is not to be used."""
        shows, place = self.table.shows, frame.pts
        if place is None or not self._start <= place < len(shows):
            raise BadSampleError("it is damaged, so that a frame belongs to no packet")
        shown = int(shows[place])
        if shown == HIDDEN or shown < shows[self._start] * bool(self._start):
            return HIDDEN
        is_false_key = 0 < self._start == place and frame.pict_type != av.video.frame.PictureType.I
        if frame.is_corrupt or is_false_key or shown <= self._shown:
            raise BadSampleError(f"it is damaged at its frame {shown:,}")
        self._shown = shown
        return shown

    def _checked(self, frame: av.VideoFrame, number: int) -> av.VideoFrame:
        """A decode from the start is right by definition, even where another machine's decoder rounds differently."""
        is_plain_decode = not self._start and not self._may_skip
        if len(self.table.checksums) and not is_plain_decode and checksum(frame) != self.table.checksums[number]:
            raise BadSampleError(f"its frame {number:,} cannot be reached by seeking")
        return frame


def _read_directly(file: VideoFile, table: FrameTable, key: int) -> _Packets:
    """Like `_demuxed`. It saves opening the container, for which FFmpeg parses its whole index and decodes a frame."""
    facts = table.facts
    codec = av.CodecContext.create(facts.codec, "r")
    assert isinstance(codec, av.VideoCodecContext)
    codec.extradata, codec.reorder_depth = facts.extradata or None, facts.reorder_depth
    make_strict(codec, len(table.checksums) > 0)
    data, data_start = memoryview(b""), 0
    for place in range(table.keys[key], len(table.sizes)):
        start, size = int(table.offsets[place]), int(table.sizes[place])
        if not data_start <= start <= data_start + len(data) - size:
            data, data_start = memoryview(file.read(start, start + max(size, _READ_AT_ONCE))), start
        packet = av.Packet(size)  # its own memory has the padding that decoders need
        packet.update(data[start - data_start :][:size])  # type: ignore[arg-type]
        yield place, packet, codec
    yield len(table.sizes), av.Packet(), codec


def _demuxed(file: VideoFile, table: FrameTable, key: int) -> _Packets:
    """The packets from that key on, and then an empty one. If seeking misses the key, it counts from the start."""
    first = int(table.keys[key])
    for seeks in (True, False) if first else (False,):
        with opened(file) as container:
            stream = container.streams[table.facts.stream]
            assert isinstance(stream, av.VideoStream)
            make_strict(stream.codec_context, len(table.checksums) > 0)
            if seeks:
                try:
                    container.seek(int(table.key_times[key - 1]), stream=stream)  # some formats land a little late
                except av.FFmpegError:
                    continue
            packets = (packet for packet in container.demux(stream) if packet.size)
            place = first
            for packet in packets if seeks else islice(packets, first, None):
                if seeks and place == first and (packet.pos, packet.size) != (table.offsets[first], table.sizes[first]):
                    if (packet.pos or 0) > table.offsets[first]:
                        break
                    continue
                if place == len(table.sizes) or packet.size != table.sizes[place]:
                    raise BadSampleError(f"its packet {place:,} is not the one that was indexed")
                yield place, packet, stream.codec_context
                place += 1
            if place > first:
                yield len(table.sizes), av.Packet(), stream.codec_context
                return
