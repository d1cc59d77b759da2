"""Encoded images to upright RGB. A file is first only described, and decoded when its pixels are needed."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.pixels.program import Rectangle, within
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

# The orientations that mirror each axis of the upright image. Those from 5 on also swap the axes.
_MIRRORED = ((2, 3, 6, 7), (3, 4, 7, 8))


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

    @property
    def most_reduction(self) -> int:
        """A JPEG's last, partial pixel must not move to the front, so a reduction has to divide a mirrored side."""
        sides = [side for side, those in zip(self.size, _MIRRORED, strict=True) if self.applied_orientation in those]
        return math.gcd(8, *sides) if self.format == "JPEG" else 1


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


def _stored_rectangle(rectangle: Rectangle, upright_size: tuple[int, int], orientation: int) -> list[int]:
    """Where a rectangle of the upright image lies in the stored one."""
    (x1, y1, x2, y2), (width, height) = rectangle, upright_size
    x1, x2 = (width - x2, width - x1) if orientation in _MIRRORED[0] else (x1, x2)
    y1, y2 = (height - y2, height - y1) if orientation in _MIRRORED[1] else (y1, y2)
    return [y1, x1, y2, x2] if orientation >= 5 else [x1, y1, x2, y2]


@dataclass(frozen=True)
class Encoded:
    data: bytes
    header: Header
    plain: PlainJpeg | None
    recorder: Recorder
    background: Background = "white"
    cache: PictureCache | None = None

    @classmethod
    def of(
        cls,
        data: bytes,
        upright: bool,
        recorder: Recorder,
        background: Background = "white",
        cache: PictureCache | None = None,
    ) -> "Encoded":
        plain = PlainJpeg.of(data)
        if plain and not plain.may_have_orientation and math.prod(plain.size) <= MAX_PIXELS:
            return cls(data, Header(plain.size), plain, recorder, background, cache)
        header = read_header(io.BytesIO(data), upright)
        if header.has_more_frames:
            recorder.warn(f"{recorder.location} has several pages or frames, and only the first is used.")
        return cls(data, header, plain, recorder, background, cache)

    @property
    def size(self) -> tuple[int, int]:
        return self.header.size

    @property
    def most_reduction(self) -> int:
        return self.header.most_reduction

    @property
    def orientation(self) -> int:
        return self.header.orientation

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        if not (self.cache and self.cache.is_in_use):
            return self.decoded(reduction, needed)
        key = self._key(self.cache, reduction)
        rows = slice(*jpeg.reduced_rectangle(needed, reduction)[1::2]) if needed else slice(None)
        if hit := self.cache.get(key, rows):
            return hit.pixels
        if self.cache.has_room(3 * math.prod(jpeg.reduced(self.size, reduction))):
            times_warned = self.recorder.times_warned
            with suppress(BadSampleError):  # the damage may lie outside what is needed
                whole = self.decoded(reduction)
                if self.recorder.times_warned == times_warned:  # a doubtful file is decoded, and named, each time
                    self.cache.put(key, whole)
                    return whole
        return self.decoded(reduction, needed)

    def cached(self, needed: Rectangle) -> Array | None:
        """The unreduced pixels, if the picture cache has them."""
        cache = self.cache
        hit = cache and cache.is_in_use and cache.get(self._key(cache, 1), slice(*needed[1::2]), counts_a_miss=False)
        return hit.pixels if hit else None

    def _key(self, cache: PictureCache, reduction: int) -> bytes:
        background = self.header.format != "JPEG" and self.background
        return cache.key(self.data, "image", self.header.applied_orientation, background, reduction)

    def decoded(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        """As `pixels`, but never from the picture cache."""
        self.recorder.counts["decodes"] += 1
        size, orientation = jpeg.reduced(self.size, reduction), self.header.applied_orientation
        if self.plain and needed:
            shown = jpeg.reduced_rectangle(needed, reduction)
            stored = _stored_rectangle(shown, size, orientation)
            top = self.plain.top(self.data, stored[3] * reduction, reduction)
            if orientation != 1 and stored[0] < stored[2] and stored[1] < stored[3]:
                part = within(self._whole(reduction) if top is None else top, stored)
                pixels = np.empty((*size[::-1], 3), np.uint8)
                within(pixels, shown)[...] = oriented(part, orientation)
                return pixels
            if orientation == 1 and top is not None:
                return top
        return oriented(self._whole(reduction), orientation)

    def _whole(self, reduction: int) -> Array:
        """RGB, not yet upright."""
        with decoding():
            pixels = self._as_stored(reduction)
        if pixels.shape[2] == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        if pixels.shape[1::-1] != jpeg.reduced(self.header.stored_size, reduction):
            raise BadSampleError(f"its header says {self.header.stored_size}, and its pixels are {pixels.shape[1::-1]}")
        return np.ascontiguousarray(pixels)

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
