"""Encoded images to upright pixels. A file is first only described, and decoded when its pixels are needed.

Grey and RGB of 8 bits come as RGB. Any other image comes as it is stored, and `levels` takes it from there.
"""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels import formats, jpeg, png
from prefetch.workers.pixels.alpha import Alpha, without_alpha
from prefetch.workers.pixels.header import MIRRORED, Declared, Header
from prefetch.workers.pixels.jpeg import PlainJpeg
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.pixels.program import Rectangle, within
from prefetch.workers.pixels.quiet import quietly
from prefetch.workers.recorder import Recorder

MAX_PIXELS = 120_000_000
MAX_VALUES = 4 * MAX_PIXELS  # of all bands together

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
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


def _stated(file: BinaryIO) -> Header:
    """With the size as it is stored."""
    start = file.read(132)
    file.seek(0)
    if start[128:] == b"DICM":
        from prefetch.workers.pixels import dicom

        return dicom.describe(file)
    if start.startswith(_TIFF_STARTS):
        from prefetch.workers.pixels import tiff

        return tiff.describe(file)
    if start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS and b"avif" not in start[: int.from_bytes(start[:4])]:
        from prefetch.workers.pixels import heic

        return heic.describe(file)
    return formats.describe(file, start)


def _within_limits(header: Header) -> bool:
    return math.prod(header.size) <= min(MAX_PIXELS, MAX_VALUES // max(header.bands, 1))


def read_header(file: BinaryIO, upright: bool) -> Header:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels, or of {MAX_VALUES:,} values in all its bands"
    try:
        with quietly():
            header = _stated(file)
    except Image.DecompressionBombError:
        raise BadSampleError(too_large) from None
    except (BadSampleError, ConfigError):
        raise
    except Exception as error:
        if getattr(error, "errno", None):
            raise
        raise BadSampleError("it is empty, cut short, or not an image in a known format") from None
    if not _within_limits(header):
        raise BadSampleError(too_large)
    orientation = next((known for known in _UPRIGHT if known == header.orientation), 1)
    applied_orientation = orientation if upright else 1
    size = header.size[::-1] if applied_orientation >= 5 else header.size
    return header._replace(size=size, orientation=orientation, applied_orientation=applied_orientation)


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
    if pixels.dtype == np.uint8 and pixels.shape[2] <= 4:
        return np.atleast_3d(_UPRIGHT[orientation](pixels))
    places = np.arange(pixels.shape[0] * pixels.shape[1], dtype=np.int32).reshape(pixels.shape[:2])
    return pixels.reshape(places.size, -1)[_UPRIGHT[orientation](places)]  # OpenCV takes only some dtypes


def unoriented(pixels: Array, orientation: int) -> Array:
    return oriented(pixels, {6: 8, 8: 6}.get(orientation, orientation))  # every other orientation undoes itself


def _stored_rectangle(rectangle: Rectangle, upright_size: tuple[int, int], orientation: int) -> list[int]:
    """Where a rectangle of the upright image lies in the stored one."""
    (x1, y1, x2, y2), (width, height) = rectangle, upright_size
    x1, x2 = (width - x2, width - x1) if orientation in MIRRORED[0] else (x1, x2)
    y1, y2 = (height - y2, height - y1) if orientation in MIRRORED[1] else (y1, y2)
    return [y1, x1, y2, x2] if orientation >= 5 else [x1, y1, x2, y2]


@dataclass(frozen=True)
class Encoded:
    data: bytes
    header: Header
    plain: PlainJpeg | None
    recorder: Recorder
    alpha: Alpha = "white"
    cache: PictureCache | None = None
    in_place: Callable[[bytes], Array] | None = None  # gives the pixels, if the file holds them as they are

    @classmethod
    def of(
        cls,
        data: bytes,
        upright: bool,
        recorder: Recorder,
        alpha: Alpha = "white",
        cache: PictureCache | None = None,
    ) -> "Encoded":
        plain = PlainJpeg.of(data) if alpha != "band" else None  # its short cuts make RGB of grey
        if plain and not plain.may_have_orientation and math.prod(plain.size) <= MAX_PIXELS:
            return cls(data, Header(plain.size), plain, recorder, alpha, cache)
        if data.startswith(_TIFF_STARTS) and data[128:132] != b"DICM":
            from prefetch.workers.pixels.tiff import PlainTiff

            if (layout := PlainTiff.of(data)) and _within_limits(layout.header):
                return cls(data, layout.header, None, recorder, alpha, None, layout.pixels)
        header = read_header(io.BytesIO(data), upright)
        if header.has_more_frames:
            recorder.warn(f"{recorder.location} has several frames, and only the first is used.")
        return cls(data, header, plain, recorder, alpha, cache)

    @property
    def is_deep(self) -> bool:
        return self.header.is_deep

    @property
    def declared(self) -> Declared:
        """A photo of 8 bits keeps its black, even where that stands for no data."""
        return self.header.declared if self.is_deep or self.alpha == "band" else Declared()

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
        if hit := self.cache.get(key, needed and jpeg.reduced_rectangle(needed, reduction)):
            return hit.pixels
        bytes_a_pixel = 2 * self.header.bands if self.is_deep else 3  # an estimate
        if self.cache.has_room(bytes_a_pixel * math.prod(jpeg.reduced(self.size, reduction))):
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
        hit = cache and cache.is_in_use and cache.get(self._key(cache, 1), needed, counts_a_miss=False)
        return hit.pixels if hit else None

    def key_if_cached(self) -> bytes | None:
        """That of its unreduced pixels, if the picture cache has them."""
        cache = self.cache
        return key if cache and cache.is_in_use and cache.has(key := self._key(cache, 1)) else None

    def _key(self, cache: PictureCache, reduction: int) -> bytes:
        alpha = (self.header.format != "JPEG" or self.alpha == "band") and self.alpha
        return cache.key(self.data, "image", self.header.applied_orientation, alpha, reduction)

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
        if self.is_deep and self.header.format == "PNG" and orientation == 1:
            is_plain = not self.header.has_alpha or self.alpha == "band"
            if (deep := png.deep_part(self.data, needed if is_plain else None)) is not None:
                return without_alpha(deep, self.alpha)
        return oriented(self._whole(reduction), orientation)

    def _whole(self, reduction: int) -> Array:
        """Not yet upright."""
        if self.in_place:
            pixels = self.in_place(self.data)
        else:
            with decoding():
                pixels = self._as_stored(reduction)
        if pixels.shape[1::-1] != jpeg.reduced(self.header.stored_size, reduction):
            raise BadSampleError(f"its header says {self.header.stored_size}, and its pixels are {pixels.shape[1::-1]}")
        if self.is_deep:
            return formats.as_numbers(pixels)
        if pixels.shape[2] == 1 and self.alpha != "band":
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        return np.ascontiguousarray(pixels)

    def _as_stored(self, reduction: int) -> Array:
        header = self.header
        if header.format == "JPEG":
            pixels, complaint = jpeg.decode(self.data, header.stored_size, reduction)
            if complaint:
                self.recorder.warn(f"{self.recorder.location} is used, though its decoder says: {complaint}.")
            return pixels[..., :1] if header.bands == 1 and self.alpha == "band" else pixels
        if header.format == "DICOM":
            from prefetch.workers.pixels import dicom

            return dicom.decode(self.data)
        if header.format == "HEIC":
            from prefetch.workers.pixels import heic

            return heic.decode(self.data, self.alpha)
        alpha = self.alpha if header.has_alpha or not header.is_deep else "band"
        if header.format != "TIFF":
            return without_alpha(formats.stored_pixels(self.data, header.format), alpha)
        from prefetch.workers.pixels import tiff

        pixels, is_oriented, is_premultiplied = tiff.decode(self.data)
        if alpha == "white" and pixels.shape[2] == 4 and not header.is_deep and 0 < pixels[..., 3].max() < 255:
            raise BadSampleError(
                "its fourth band is called alpha but is nowhere opaque, so it may be infrared. Set output.channels: "
                "all to keep it, or alpha: ignore to drop it"
            )
        pixels = without_alpha(pixels, alpha, is_premultiplied)
        return unoriented(pixels, self.orientation) if is_oriented else pixels
