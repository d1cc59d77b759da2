"""Encoded images to upright RGB. Pillow reads the header, and OpenCV the pixels of all but TIFF and AVIF."""

import io
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.complaints import complaints, with_complaints
from prefetch.workers.pixels.jpeg import PlainJpeg
from prefetch.workers.recorder import Recorder

MAX_PIXELS = 120_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PIXELS_ARE_LOST = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)
# The "grayscale" flags carry only the reduction; the colour ones cannot be combined with RGB.
_REDUCTIONS = {
    1: cv2.IMREAD_ANYDEPTH,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
UPRIGHT: dict[int, Callable[[Array], Array]] = {
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}
_UNDOING = {6: 8, 8: 6}  # every other orientation undoes itself


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, as delivered
    format: str = "JPEG"
    orientation: int = 1  # as its EXIF tag states
    turn: int = 1  # the orientation that is applied
    has_more_frames: bool = False


def _stated(file: BinaryIO) -> tuple[int, int, str, object, bool]:
    is_tiff = file.read(4) in _TIFF_STARTS
    file.seek(0)
    if is_tiff:
        from prefetch.workers.pixels import tiff

        width, height, tag, pages = tiff.describe(file)
        return width, height, "TIFF", tag, pages > 1
    image = Image.open(file, formats=_FORMATS)
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method decodes the pixels
    except Exception:  # a damaged tag does not spoil the picture
        orientation = None
    if image.format == "MPO":  # its further pictures are previews
        return *image.size, "JPEG", orientation, False
    return *image.size, str(image.format), orientation, getattr(image, "is_animated", False)


def read_header(file: BinaryIO, upright: bool) -> Header:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with complaints():
            width, height, kind, tag, has_more_frames = _stated(file)
    except Image.DecompressionBombError:
        raise BadSampleError(too_large) from None
    except Exception as error:
        if getattr(error, "errno", None):
            raise
        file.seek(0)
        if file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise BadSampleError("it is a HEIC image, which cannot be read. Convert it to JPEG") from None
        raise BadSampleError("it is empty, cut short, or not an image in a known format") from None
    if width * height > MAX_PIXELS:
        raise BadSampleError(too_large)
    orientation = next((known for known in UPRIGHT if known == tag), 1)
    turn = orientation if upright else 1
    return Header((height, width) if turn >= 5 else (width, height), kind, orientation, turn, has_more_frames)


def eight_bits(pixels: Array, recorder: Recorder) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "u" or pixels.itemsize != 2:
        raise BadSampleError(f"its pixels are {pixels.dtype}, and only 8 and 16 bits can be read")
    if 0 < pixels.max() < 4096:
        recorder.note(
            f"{recorder.sample} has 16 bits but no value above 4095, so its high byte is nearly black. "
            "Scale such images to the full range."
        )
    return (pixels >> 8).astype(np.uint8)


def _with_opencv(data: bytes | bytearray, reduction: int) -> tuple[Array | None, list[str]]:
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _REDUCTIONS[reduction]

    def decode() -> Array | None:
        with suppress(cv2.error):
            return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        return None

    return with_complaints(decode)


@dataclass(frozen=True)
class Encoded:
    data: bytes
    header: Header
    plain: PlainJpeg | None
    recorder: Recorder

    @classmethod
    def of(cls, data: bytes, upright: bool, recorder: Recorder) -> "Encoded":
        plain = PlainJpeg.of(data)
        if plain and not plain.may_be_turned and math.prod(plain.size) <= MAX_PIXELS:
            return cls(data, Header(plain.size), plain, recorder)
        header = read_header(io.BytesIO(data), upright)
        if header.has_more_frames:
            recorder.note(f"{recorder.sample} has several pages or frames, and only the first is used.")
        return cls(data, header, plain if header.turn == 1 else None, recorder)

    @property
    def size(self) -> tuple[int, int]:
        return self.header.size

    @property
    def reducible(self) -> bool:
        """A turned picture is not reduced, since its last, partial row would move to the front."""
        return self.header.format == "JPEG" and self.header.turn == 1

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        self.recorder.counts["decodes"] += 1
        if self.plain and rows and (top := self.plain.top(self.data, rows)):
            decoded, lines = _with_opencv(top, reduction)
            if decoded is not None and not lines:
                return decoded
        pixels = eight_bits(self._stored(reduction), self.recorder)
        if self.header.turn != 1:
            pixels = UPRIGHT[self.header.turn](pixels)
        if pixels.shape[1::-1] != tuple(-(-side // reduction) for side in self.size):
            raise BadSampleError(f"its header says {self.size}, and its pixels are {pixels.shape[1::-1]}")
        return pixels

    def _stored(self, reduction: int) -> Array:
        """At full depth, and not yet turned."""
        if self.header.format in ("TIFF", "AVIF"):
            try:
                with complaints():
                    return self._without_opencv()
            except BadSampleError:
                raise
            except Exception as error:
                raise BadSampleError(f"it cannot be decoded ({error})") from error
        pixels, lines = _with_opencv(self.data, reduction)
        if pixels is None or any(map(_PIXELS_ARE_LOST.search, lines)):
            detail = f" ({lines[-1]})" if lines else ""
            raise BadSampleError(f"it cannot be decoded, and is probably cut short or damaged{detail}")
        if lines and self.header.format == "JPEG":  # the other decoders only warn of metadata
            self.recorder.note(f"{self.recorder.sample} is used, but may be damaged: {lines[0]}.")
        return pixels

    def _without_opencv(self) -> Array:
        if self.header.format == "AVIF":
            return np.asarray(Image.open(io.BytesIO(self.data), formats=["AVIF"]).convert("RGB"))
        from prefetch.workers.pixels import tiff

        pixels, is_turned = tiff.decode(self.data)
        orientation = self.header.orientation
        return UPRIGHT[_UNDOING.get(orientation, orientation)](pixels) if is_turned and orientation > 1 else pixels
