"""Opens a video with PyAV, and tells whether its file is cut short."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from prefetch.errors import ConfigError
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.decode import MAX_PIXELS
from prefetch.workers.video.files import VideoFile

try:
    import av as av
except ImportError:
    raise ConfigError("Videos need an extra: pip install 'prefetchd[video]'.") from None

# FFmpeg also knows playlists, which would make it open whatever they name.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,ivf,yuv4mpegpipe,gif,h264,hevc"
_MATROSKA, _SEGMENT = 0x1A45DFA3, 0x18538067
_SYNC, _TRANSPORT_PACKETS = b"G", ((0, 188), (4, 192))  # where that byte lies in a packet of .ts and .mts, and its size
_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"sidx", b"styp", b"uuid")


@contextmanager
def as_bad_sample() -> Iterator[None]:
    try:
        yield
    except av.error.MemoryError:
        raise
    except av.FFmpegError as error:
        raise BadSampleError(f"it is cut short, damaged, or no video of a known kind ({error.strerror})") from None


@contextmanager
def opened(file: VideoFile) -> Iterator[av.container.InputContainer]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    with av.open(file.open(), "r", options=options, metadata_errors="replace") as container:
        yield container


def make_strict(codec: av.VideoCodecContext, is_verified: bool = False) -> None:
    """It then raises where it would paint over damage, and starts no threads.

    Strict H.264 cannot start in an open group of pictures. So it is lenient if each frame `is_verified` in another way.
    """
    codec.thread_count = 1
    codec.options = {"max_pixels": str(MAX_PIXELS)}
    if not (is_verified and codec.name == "h264"):
        codec.options["err_detect"] = "explode"


def declared_size(file: VideoFile) -> int:
    """The bytes that an MP4, Matroska, AVI or MPEG-TS file must have. A demuxer just stops where a file ends."""
    with file.open() as stream:
        start = stream.read(1024)
        if start[4:8] in _BOXES or start.startswith(b"RIFF"):
            return _end_of_chunks(stream, file.size, is_riff=start.startswith(b"RIFF"))
        for first, length in _TRANSPORT_PACKETS:
            if start[first::length].startswith(_SYNC * 4):
                return file.size + -file.size % length
        return _end_of_segment(stream) if int.from_bytes(start[:4]) == _MATROSKA else 0


def _end_of_chunks(stream: BinaryIO, size: int, is_riff: bool) -> int:
    end = 0
    while end + 16 <= size:
        stream.seek(end)
        header = stream.read(16)
        if is_riff:
            kind, length = struct.unpack_from("<4sI", header)
            length = length + 8 if kind == b"RIFF" and length < 0xFFFFFFFF else 0  # a stream has no length
        else:
            length, kind, long_length = struct.unpack(">I4sQ", header)
            length = (long_length if length == 1 else length) * (kind in _BOXES)  # phones add trailers of their own
        if length < 8:
            break
        end += length
    return end


def _end_of_segment(stream: BinaryIO) -> int:
    end = 0
    for expected in (_MATROSKA, _SEGMENT):
        stream.seek(end)
        header = stream.read(12)
        if len(header) < 12 or int.from_bytes(header[:4]) != expected:
            return 0
        width = 9 - header[4].bit_length()
        unknown = (1 << 7 * width) - 1  # as in a live recording
        if (length := int.from_bytes(header[4 : 4 + width]) & unknown) == unknown:
            return 0
        end += 4 + width + length
    return end
