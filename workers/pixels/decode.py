"""Encoded images to upright RGB. Pillow reads the header and OpenCV the pixels."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from prefetch.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.journal import Journal
from prefetch.workers.pixels.jpeg import PlainJpeg

MAX_PIXELS = 120_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000")
# The "grayscale" flags carry only the reduction; the colour ones cannot be combined with RGB.
_REDUCTIONS = {
    1: cv2.IMREAD_ANYDEPTH,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
_UPRIGHT: dict[int, Callable[[Array], Array]] = {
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
    turn: int  # the EXIF orientation to apply to what OpenCV decodes
    jpeg: bool


def read_header(file: BinaryIO, upright: bool) -> Header:
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise BadSampleError(too_large) from None
    except Exception as error:
        if getattr(error, "errno", None):
            raise
        raise BadSampleError("it is empty, cut short, or not an image in a known format") from None
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise BadSampleError(too_large)
    try:
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method decodes the pixels
    except Exception:  # a damaged tag does not spoil the picture
        tag = None
    orientation = tag if tag in _UPRIGHT else 1
    if image.format == "TIFF":  # both libraries turn a TIFF upright whatever they are told
        turn = 1 if upright else _UNDOING.get(orientation, orientation)
    else:
        turn = orientation if upright else 1
    # A turned picture is not reduced, since its last, partial row would move to the front.
    return Header(
        (height, width) if turn >= 5 else (width, height), turn, image.format in ("JPEG", "MPO") and turn == 1
    )


def eight_bits(pixels: Array, journal: Journal) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "u" or pixels.itemsize != 2:
        raise BadSampleError(f"its pixels are {pixels.dtype}, and only 8 and 16 bits can be read")
    if 0 < pixels.max() < 4096:
        journal.note(
            f"{journal.sample} has 16 bits but no value above 4095, so its high byte is nearly black. "
            "Scale such images to the full range."
        )
    return (pixels >> 8).astype(np.uint8)


def _decoded(data: bytes | bytearray, reduction: int) -> Array | None:
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION | _REDUCTIONS[reduction]
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        return None


@dataclass(frozen=True)
class Encoded:
    data: bytes
    header: Header
    plain: PlainJpeg | None
    journal: Journal

    @classmethod
    def of(cls, data: bytes, upright: bool, journal: Journal) -> "Encoded":
        plain = PlainJpeg.of(data)
        if plain and not plain.may_be_turned and math.prod(plain.size) <= MAX_PIXELS:
            return cls(data, Header(plain.size, turn=1, jpeg=True), plain, journal)
        header = read_header(io.BytesIO(data), upright)
        return cls(data, header, plain if header.turn == 1 else None, journal)

    @property
    def size(self) -> tuple[int, int]:
        return self.header.size

    @property
    def reducible(self) -> bool:
        return self.header.jpeg

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        top = self.plain.top(self.data, rows) if self.plain and rows else None
        if top and (decoded := _decoded(top, reduction)) is not None:
            return decoded
        decoded = _decoded(self.data, reduction)
        if decoded is None:
            raise BadSampleError("it cannot be decoded, and is probably cut short or damaged")
        pixels = eight_bits(decoded, self.journal)
        if self.header.turn != 1:
            pixels = _UPRIGHT[self.header.turn](pixels)
        if pixels.shape[1::-1] != tuple(-(-side // reduction) for side in self.size):
            raise BadSampleError(f"its header says {self.size}, and its pixels are {pixels.shape[1::-1]}")
        return pixels
