"""Encoded images to upright RGB. A file is first only described, and decoded when its pixels are needed."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels import jpeg
from prefetch.workers.pixels.alpha import Background, split_alpha, without_alpha
from prefetch.workers.pixels.formats import stored_pixels
from prefetch.workers.pixels.jpeg import PlainJpeg
from prefetch.workers.pixels.quiet import quietly
from prefetch.workers.recorder import Recorder

MAX_PIXELS = 120_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_UPRIGHT: dict[int, Callable[[Array], Array]] = {
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, as delivered
    format: str = "JPEG"
    orientation: int = 1  # as its EXIF tag states
    applied_orientation: int = 1  # the orientation that is applied
    has_more_frames: bool = False
    has_alpha: bool = False

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.applied_orientation >= 5 else self.size


def _stated(file: BinaryIO) -> tuple[str, int, int, object, bool, bool]:
    """The format, the width, the height, the orientation tag, and whether there are more frames, and alpha."""
    is_tiff = file.read(4) in _TIFF_STARTS
    file.seek(0)
    if is_tiff:
        from prefetch.workers.pixels import tiff

        return "TIFF", *tiff.describe(file)
    image = Image.open(file, formats=_FORMATS)
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method decodes the pixels
    except Exception:  # a damaged tag does not spoil the picture
        orientation = None
    if image.format == "MPO":  # its further pictures are previews
        return "JPEG", *image.size, orientation, False, False
    has_alpha = image.has_transparency_data
    return str(image.format), *image.size, orientation, getattr(image, "is_animated", False), has_alpha


def read_header(file: BinaryIO, upright: bool) -> Header:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with quietly():
            kind, width, height, tag, has_more_frames, has_alpha = _stated(file)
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
    orientation = next((known for known in _UPRIGHT if known == tag), 1)
    applied_orientation = orientation if upright else 1
    size = (height, width) if applied_orientation >= 5 else (width, height)
    return Header(size, kind, orientation, applied_orientation, has_more_frames, has_alpha)


def _eight_bits(pixels: Array, recorder: Recorder) -> Array:
    if pixels.dtype.kind != "u" or pixels.itemsize != 2:
        raise BadSampleError(f"its pixels are {pixels.dtype}, and only 8 and 16 bits can be read")
    if 0 < pixels.max() < 4096:
        recorder.warn(
            f"{recorder.location} has 16 bits but no value above 4095, so its high byte is nearly black. "
            "Scale such images to the full range."
        )
    return (pixels >> 8).astype(np.uint8)


def delivered(pixels: Array, background: Background, recorder: Recorder, is_premultiplied: bool = False) -> Array:
    """From (..., C) as stored, with or without alpha, to grey or RGB of 8 bits."""
    if pixels.dtype != np.uint8:
        colours, alpha = split_alpha(pixels)
        pixels = _eight_bits(colours, recorder)
        if alpha is not None:
            pixels = np.concatenate([pixels, (alpha >> 8).astype(np.uint8)], axis=-1)
    return without_alpha(pixels, background, is_premultiplied)


@contextmanager
def decoding() -> Iterator[None]:
    """Whatever a decoder raises within it makes a bad sample."""
    try:
        with quietly():
            yield
    except (BadSampleError, MemoryError):
        raise
    except Exception as error:
        raise BadSampleError(f"it cannot be decoded, and is probably cut short or damaged ({error})") from error


def oriented(pixels: Array, orientation: int) -> Array:
    """(H, W, C) pixels that were stored with this EXIF orientation, upright."""
    if orientation == 1:
        return pixels
    if pixels.dtype == np.uint8:
        return np.atleast_3d(_UPRIGHT[orientation](pixels))
    places = np.arange(pixels.shape[0] * pixels.shape[1], dtype=np.int32).reshape(pixels.shape[:2])
    return pixels.reshape(places.size, -1)[_UPRIGHT[orientation](places)]  # OpenCV takes only some dtypes


def unoriented(pixels: Array, orientation: int) -> Array:
    return oriented(pixels, {6: 8, 8: 6}.get(orientation, orientation))  # every other orientation undoes itself


@dataclass(frozen=True)
class Encoded:
    data: bytes
    header: Header
    plain: PlainJpeg | None
    recorder: Recorder
    background: Background = "white"

    @classmethod
    def of(cls, data: bytes, upright: bool, recorder: Recorder, background: Background = "white") -> "Encoded":
        plain = PlainJpeg.of(data)
        if plain and not plain.may_have_orientation and math.prod(plain.size) <= MAX_PIXELS:
            return cls(data, Header(plain.size), plain, recorder)
        header = read_header(io.BytesIO(data), upright)
        if header.has_more_frames:
            recorder.warn(f"{recorder.location} has several pages or frames, and only the first is used.")
        return cls(data, header, plain if header.applied_orientation == 1 else None, recorder, background)

    @property
    def size(self) -> tuple[int, int]:
        return self.header.size

    @property
    def reducible(self) -> bool:
        """A turned picture is not reduced, since its last, partial row would move to the front."""
        return self.header.format == "JPEG" and self.header.applied_orientation == 1

    @property
    def orientation(self) -> int:
        return self.header.orientation

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        self.recorder.counts["decodes"] += 1
        if self.plain and rows and (top := self.plain.top(self.data, rows, reduction)) is not None:
            return top
        with decoding():
            pixels = self._as_stored(reduction)
        if pixels.shape[2] == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        pixels = oriented(np.ascontiguousarray(pixels), self.header.applied_orientation)
        if pixels.shape[1::-1] != jpeg.reduced(self.size, reduction):
            raise BadSampleError(f"its header says {self.size}, and its pixels are {pixels.shape[1::-1]}")
        return pixels

    def _as_stored(self, reduction: int) -> Array:
        if self.header.format == "JPEG":
            pixels, complaint = jpeg.decode(self.data, self.header.stored_size, reduction)
            if complaint:
                self.recorder.warn(f"{self.recorder.location} is used, though its decoder says: {complaint}.")
            return pixels
        if self.header.format != "TIFF":
            return delivered(stored_pixels(self.data, self.header.format), self.background, self.recorder)
        from prefetch.workers.pixels import tiff

        pixels, is_oriented, is_premultiplied = tiff.decode(self.data)
        pixels = delivered(pixels, self.background, self.recorder, is_premultiplied)
        return unoriented(pixels, self.orientation) if is_oriented else pixels
