"""Makes a video's frame table.

For the usual codecs in MP4 and Matroska, each packet is one frame and carries its time, so only the first few are
decoded. Any other video is decoded whole, since nothing else tells which frames it shows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from prefetch.system.arrays import Array
from prefetch.system.object_storage import Stamp
from prefetch.workers.faults import BadSampleError
from prefetch.workers.video.containers import as_bad_sample, av, declared_size, make_strict, opened
from prefetch.workers.video.decoder import checksum
from prefetch.workers.video.files import VideoFile
from prefetch.workers.video.frame_table import HIDDEN, Facts, FrameTable

MAX_FRAMES = 10_000_000

_PLAIN_CODECS = ("h264", "hevc", "vp9", "libdav1d")
_PLAIN_FORMATS = ("mov", "matroska")
_LONGEST_BLOCK_HEADER = 12  # bytes. In Matroska, a packet's position is that of its block.
_MOST_REORDERED = 16  # frames, by which a codec may store one out of its turn
# By the signs of the display matrix's first four numbers.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip


@contextmanager
def hearing_errors() -> Iterator[None]:
    """Around all calls of `probe`. A demuxer skips damage, and only says so in FFmpeg's log."""
    level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        yield
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeated)


def probe(file: VideoFile, stamp: Stamp, still_working: Callable[[], None]) -> FrameTable:
    """Raises BadSampleError. Any thread may call it."""
    if (declared := declared_size(file)) > file.size:
        raise BadSampleError(f"it is cut short: it has {file.size:,} of its {declared:,} bytes")
    with as_bad_sample():
        try:
            found = _read(file, still_working, decodes_all=False)
            if not found.is_decoded and (not found.times_tell_the_order() or found.needs_checksums()):
                found = _read(file, still_working, decodes_all=True)
        except _OpenStartError:
            found = _read(file, still_working, decodes_all=True, is_lenient=True)
    return found.table(stamp)


class _OpenStartError(Exception):
    """H.264 that was cut from a longer video still lets go of pictures from before its first keyframe."""


@dataclass
class _Findings:
    stream: int
    codec: str
    extradata: bytes
    tick: float
    usual_step: int  # between two frames, in ticks
    is_decoded: bool  # all of it, and not only its start
    is_direct: bool
    reorder_depth: int = 0
    digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    times: list[int | None] = field(default_factory=list)
    discarded: list[bool] = field(default_factory=list)
    keys: dict[int, int] = field(default_factory=dict)  # with their times
    first: av.VideoFrame | None = None
    shown: list[int] = field(default_factory=list)  # the packets of the frames that were decoded
    checksums: list[int] = field(default_factory=list)

    def add_packet(self, packet: av.Packet, stored: bytes) -> None:  # type: ignore[type-arg]
        """`stored` is what the file has at its position."""
        if packet.is_corrupt:
            raise BadSampleError(f"it is cut short or damaged at its packet {len(self.sizes):,}")
        if len(self.sizes) >= MAX_FRAMES:
            raise BadSampleError(f"it has more than the limit of {MAX_FRAMES:,} frames")
        data = bytes(packet)
        self.digest.update(data)
        shift = next((at for at in range(_LONGEST_BLOCK_HEADER) if stored.startswith(data, at)), None)
        self.is_direct &= shift is not None and not packet.has_sidedata("new_extradata")
        if packet.is_keyframe:
            self.keys[len(self.sizes)] = packet.dts if packet.dts is not None else packet.pts or 0
        self.offsets.append((packet.pos or 0) + (shift or 0))
        self.sizes.append(packet.size)
        self.times.append(packet.pts)
        self.discarded.append(packet.is_discard)

    def add_frame(self, frame: av.VideoFrame) -> None:
        if frame.is_corrupt or frame.pts is None:
            raise BadSampleError(f"it is damaged at its frame {len(self.shown):,}")
        self.first = self.first or frame
        self.shown.append(frame.pts)
        if self.is_decoded:
            self.checksums.append(checksum(frame))

    def _by_time(self) -> Array:
        """The packets that are shown, in the order of their times."""
        order = np.argsort(np.array(self.times), kind="stable")
        return order.compress(~np.array(self.discarded, bool)[order])

    def times_tell_the_order(self) -> bool:
        if not self.first or self.first.interlaced_frame or 0 not in self.keys or None in self.times:
            return False
        steps = np.diff(np.array(self.times))
        hides_its_order = self.reorder_depth > 0 and (steps > 0).all()  # as when it was copied from an AVI
        is_unique = len(set(self.times)) == len(self.times)
        return is_unique and not hides_its_order and self._by_time()[: len(self.shown)].tolist() == self.shown

    def needs_checksums(self) -> bool:
        """Whether it is H.264 with open groups of pictures, where a frame shows before its keyframe."""
        falls = np.flatnonzero(np.diff(np.array(self.times)) < 0)
        return self.codec == "h264" and bool(np.isin(falls, list(self.keys)).any())

    def _times_of(self, packets: Array) -> Array:
        """From 0. Even steps stand in for times that are missing, or that start again as in joined recordings."""
        times = np.array([time for packet in packets.tolist() if (time := self.times[packet]) is not None])
        order, frames = np.argsort(times, kind="stable"), np.arange(len(packets))
        if len(times) < len(packets) or not np.ptp(times) or abs(order - frames).max() > _MOST_REORDERED:
            return frames * self.usual_step
        return np.asarray(times[order] - times.min())

    def table(self, stamp: Stamp) -> FrameTable:
        if not self.first:
            raise BadSampleError("it has no frame that can be decoded")
        packets = np.array(self.shown) if self.is_decoded else self._by_time()
        if len(np.unique(packets)) < len(packets):
            raise BadSampleError("it has several frames in one packet, which cannot be told apart. Encode it again")
        shows = np.full(len(self.sizes), HIDDEN)
        shows[packets] = np.arange(len(packets))
        keys = {0: 0} | self.keys
        # With several layers in time, a higher one may refer to a picture that HEVC marks as no reference.
        has_one_layer = self.codec == "hevc" and len(self.extradata) > 21 and self.extradata[21] >> 3 & 7 == 1
        facts = Facts(
            stamp=stamp,
            digest=self.digest.digest(),
            stream=self.stream,
            codec=self.codec,
            extradata=self.extradata,
            reorder_depth=self.reorder_depth,
            stored_size=(self.first.width, self.first.height),
            orientation=_orientation(self.first),
            colorspace=int(self.first.colorspace),
            color_range=int(self.first.color_range),
            tick=self.tick,
            is_direct=self.is_direct,
            may_skip=self.codec == "h264" or (has_one_layer and not self.is_decoded),
        )
        columns = self.offsets, self.sizes, shows, list(keys), list(keys.values()), self._times_of(packets)
        return FrameTable(facts, *(np.array(column, np.int64) for column in (*columns, self.checksums)))


def _read(file: VideoFile, still_working: Callable[[], None], decodes_all: bool, is_lenient: bool = False) -> _Findings:
    with av.logging.Capture() as errors, opened(file) as container, file.open() as stored:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise BadSampleError("it has no video stream that can be decoded")
        codec, format_name = stream.codec_context, container.format.name
        make_strict(codec, is_lenient)
        is_plain = codec.name in _PLAIN_CODECS and format_name.partition(",")[0] in _PLAIN_FORMATS
        tick = float(stream.time_base or 1 / 25)
        step = max(round(1 / (float(stream.guessed_rate or 25) * tick)), 1)
        found = _Findings(
            stream.index, codec.name, codec.extradata or b"", tick, step, decodes_all or not is_plain, is_plain
        )
        found.digest.update(found.extradata)
        for packet in container.demux(stream):
            if not packet.size:
                continue
            if found.is_direct:
                stored.seek(packet.pos or 0)
            found.add_packet(packet, stored.read(packet.size + _LONGEST_BLOCK_HEADER) if found.is_direct else b"")
            if found.is_decoded or not found.first:
                packet.pts = len(found.sizes) - 1  # a frame comes out with the time of its packet
                for frame in _decoded(codec, packet, len(found.keys), [] if is_lenient else errors):
                    found.add_frame(frame)
            if not len(found.sizes) % 16:
                still_working()
        for frame in codec.decode(None) if found.is_decoded or not found.first else ():
            found.add_frame(frame)
        found.reorder_depth = codec.reorder_depth
    for _, name, text in errors:
        if name == format_name == "matroska,webm":
            raise BadSampleError(f"it is cut short or damaged ({text.strip()})")
    return found


def _decoded(
    codec: av.VideoCodecContext, packet: "av.Packet[Any]", keys_so_far: int, errors: list[tuple[int, str, str]]
) -> list[av.VideoFrame]:
    """A recording may start in the middle of a group of pictures, which shows nothing."""
    try:
        return codec.decode(packet)
    except av.InvalidDataError:
        if not keys_so_far:
            return []
        if keys_so_far == 1 and errors and errors[-1][2].startswith("mmco: unref"):
            raise _OpenStartError from None
        raise


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    numbers = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    signs = np.rint(numbers / max(abs(numbers).max(), 1)).astype(int)
    return _ORIENTATIONS.get(tuple(signs.tolist()), 1)
