"""Pillow images whose pixels are decoded, cropped and resized by us, and only once they are touched.

Such an image is the object that Pillow made, with its class swapped for a subclass. Any use of its pixels fills it and
swaps the class back, so no code can see wrong ones. All that are left are filled before their batch ends.
"""

import dis
import io
import math
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image, ImageFilter

from prefetch.system.arrays import Array
from prefetch.torch.conversion.attempt import Attempt, answering_for
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.pixels.planes import StoredMap
from prefetch.workers.pixels.program import Decoded, Picture, Rectangle, within
from prefetch.workers.storage.files import MAX_FILE_BYTES

_FLIPS = {Image.Transpose.FLIP_LEFT_RIGHT: 1, Image.Transpose.FLIP_TOP_BOTTOM: 0}
_KERNELS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic", None: "bicubic"}
HAS_FAST_RESIZE = torch.backends.cpu.get_cpu_capability().startswith("AVX")
_PNG_END = len(b"\0\0\0\0IEND\0\0\0\0")


def resized_as_pillow(pixels: Array, size: Sequence[int], kernel: str) -> Array:
    """torch has Pillow's algorithm in vector instructions, and comes within a level or two of it."""
    (width, height), (old_height, old_width) = size, pixels.shape[:2]
    if kernel == "bilinear" and width >= old_width and height >= old_height:
        return np.atleast_3d(cv2.resize(pixels, (width, height)))
    batch = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    batch = torch.nn.functional.interpolate(batch, (height, width), mode=kernel, antialias=True)
    return batch[0].permute(1, 2, 0).contiguous().numpy()


def _gaussian_taps(sigma: float) -> Array:
    """Pillow blurs three times with a box that has a third of the variance, and whose end pixels count only in part."""
    variance = sigma**2 / 3
    reach = int((math.sqrt(12 * variance + 1) - 1) / 2)
    end = (2 * reach + 1) * (3 * variance - reach * (reach + 1)) / (6 * ((reach + 1) ** 2 - variance))
    box = np.array([end, *[1] * (2 * reach + 1), end])
    return np.asarray(np.convolve(np.convolve(box, box), box) / box.sum() ** 3, np.float32)


class FilePicture:
    """The pixels that Pillow would give for a file. One that several transforms start from is decoded once."""

    is_deep = False

    def __init__(self, data: bytes, mode: str, size: tuple[int, int], attempt: Attempt) -> None:
        self.size, self.users = size, 0
        self._data, self._attempt = data, attempt
        self._kept: dict[int, Array] = {}  # by reduction
        self.encoded = (
            Encoded.of(data, False, attempt.recorder, "ignore", attempt.picture_cache) if mode == "RGB" else None
        )
        self.most_reduction = self.encoded.most_reduction if self.encoded else 1

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        if reduction in self._kept:
            return self._kept[reduction]
        is_shared = self.users > 1
        with self._attempt.timing("decode", "decoding"):
            pixels = self._decoded(reduction, None if is_shared else needed)
        if is_shared or needed is None:
            self._kept[reduction] = pixels
        return pixels

    def _decoded(self, reduction: int, needed: Rectangle | None) -> Array:
        with suppress(BadSampleError):
            if self.encoded:
                return self.encoded.pixels(reduction, needed)
            return StoredMap.through(self._attempt.picture_cache, self._data).values
        try:  # Pillow takes many a damaged file
            (image := Image.open(io.BytesIO(self._data))).load()
            return np.atleast_3d(np.asarray(image.reduce(reduction) if reduction > 1 else image))
        except Exception as error:
            self._attempt.unreadable.add(self._data)
            self._attempt.has_failed = True
            raise BadSampleError(str(error)) from error


@dataclass(frozen=True)
class _Cropped:
    picture: Picture
    box: Rectangle
    most_reduction = 1
    is_deep = False

    @property
    def size(self) -> tuple[int, int]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        return within(self.picture.pixels(1, self.box), self.box)


class _Pending(Image.Image):
    """It comes before the image's real class among the bases of its present one."""

    _real_class: type
    _picture: Picture
    _attempt: Attempt

    def _release(self) -> Any:
        """Makes it an ordinary image again, which Pillow has not yet loaded."""
        picture = vars(self).pop("_picture")
        del self._attempt
        self.__class__ = self._real_class
        return picture

    def fill(self) -> None:
        pixels = np.ascontiguousarray(self._picture.pixels())
        self._end_reading()
        self._release()
        self._im, self.readonly = Image.frombytes(self.mode, self.size, pixels.data).im, 0
        Image.Image.load(self)  # which applies a palette

    def _end_reading(self) -> None:
        """Does to its file what loading it would."""
        image: Any = self
        if getattr(image, "tile", None):
            if image.fp and image._exclusive_fp and image._close_exclusive_fp_after_loading:
                image.fp.close()
            if image.format == "PNG":
                image._text = image.png.im_text
            image.tile, image.fp = [], None

    def take_picture(self) -> Picture:
        """For something that is made from this image."""
        self._end_reading()
        return used(self._picture)

    def _derived(self, picture: Picture, call: str = "") -> Image.Image:
        if call:
            self._attempt.answered[f"Pillow's {call}"] = None
        return pending_image(picture, self._attempt, self.info)

    @property
    def _im(self) -> Any:
        self.fill()
        return self._im

    @_im.setter
    def _im(self, core: Any) -> None:
        self._release()
        self._im = core

    def load(self) -> Any:
        if self.mode == "RGB" and _result_is_discarded(sys._getframe(1)):
            return self._end_reading()
        self.fill()
        return self.load()

    def convert(self, mode: str | None = None, *more: Any, **options: Any) -> Image.Image:
        is_a_copy = mode == self.mode == "RGB" and not more and not options
        return self.copy() if is_a_copy else super().convert(mode, *more, **options)

    def copy(self) -> Image.Image:
        self._end_reading()
        return self._derived(self._picture) if self.mode == "RGB" else super().copy()

    def crop(self, box: Any = None) -> Image.Image:
        is_plain = self.mode == "RGB" and box is not None and [type(corner) for corner in box] == [int] * 4
        if is_plain and 0 <= box[0] < box[2] <= self.width and 0 <= box[1] < box[3] <= self.height:
            return self._derived(_Cropped(self.take_picture(), tuple(box)), "crop")
        return super().crop(box)

    def transpose(self, method: Any) -> Image.Image:
        if self.mode != "RGB" or method not in _FLIPS:
            return super().transpose(method)
        return self._derived(Decoded(cv2.flip(self.take_picture().pixels(), _FLIPS[method])), "flip")

    def resize(self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Image.Image:
        is_plain = self.mode == "RGB" and box is None and reducing_gap is None and resample in _KERNELS
        if not (is_plain and HAS_FAST_RESIZE and [type(side) for side in size] == [int, int] and min(size) > 0):
            return super().resize(size, resample, box, reducing_gap)
        pixels = self.take_picture().pixels()
        with self._attempt.timing("transform", "resizing"):
            resized = resized_as_pillow(pixels, size, _KERNELS[resample])
        return self._derived(Decoded(resized), "resize")

    def filter(self, filter: Any) -> Image.Image:
        radius: Any = filter.radius if type(filter) is ImageFilter.GaussianBlur else None
        if self.mode != "RGB" or not isinstance(radius, int | float) or not 0 < radius <= min(self.size) / 16:
            return super().filter(filter)
        pixels, taps = self.take_picture().pixels(), _gaussian_taps(radius)
        with self._attempt.timing("transform", "blurring"):
            blurred = cv2.sepFilter2D(pixels, -1, taps, taps, borderType=cv2.BORDER_REPLICATE)
        return self._derived(Decoded(blurred), "GaussianBlur")

    @property
    def __array_interface__(self) -> Any:
        if self.mode == "P":
            return super().__array_interface__
        pixels = self.take_picture().pixels()
        shape = pixels.shape[:2] if self.mode == "L" else pixels.shape
        return {"shape": shape, "typestr": "|u1", "version": 3, "data": pixels.tobytes()}

    def __eq__(self, other: object) -> bool:
        for image in (self, other):
            if isinstance(image, _Pending):
                image.fill()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fill()
        return self.__reduce_ex__(protocol)


def _left_to_pillow(name: str) -> Any:
    """For a method that changes what would be decoded, or that reads the file."""

    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        self._release() if getattr(self, "tile", None) else self.fill()
        return getattr(self, name)(*arguments, **options)

    return method


@cache
def _pending_class(real: type) -> type:
    members = {name: _left_to_pillow(name) for name in ("draft", "seek", "verify") if hasattr(real, name)}
    return type(real)(real.__name__, (_Pending, real), {"_real_class": real, "__module__": real.__module__, **members})


def _result_is_discarded(caller: Any) -> bool:
    """As in `image.load()` on a line by itself, with which Hugging Face only closes the file."""
    following = caller.f_code.co_code[caller.f_lasti + 2 : caller.f_lasti + 24 : 2]
    return next((dis.opname[code] for code in following if dis.opname[code] != "CACHE"), "") == "POP_TOP"


def _made_pending(image: Any, picture: Picture, attempt: Attempt) -> Image.Image:
    image._picture, image._attempt = picture, attempt
    image.__class__ = _pending_class(type(image))  # type: ignore[arg-type]
    attempt.pending_images.append(weakref.ref(image))
    return image  # type: ignore[no-any-return]


def pending_image(picture: Picture, attempt: Attempt, info: Any) -> Image.Image:
    """A new RGB image."""
    image = Image.Image()
    image._mode, image._size, image.info = "RGB", picture.size, dict(info)
    return _made_pending(image, picture, attempt)


def used(picture: Picture) -> Picture:
    if isinstance(picture, FilePicture):
        picture.users += 1
    return picture


def picture_of(image: Image.Image) -> Picture:
    """Of an RGB or grey image. Later changes to the image do not reach it."""
    return image.take_picture() if isinstance(image, _Pending) else Decoded(np.atleast_3d(np.asarray(image)))


def fill_those_left(attempt: Attempt) -> None:
    """Those that are in the batch, or that the dataset has kept."""
    for reference in attempt.pending_images:
        if isinstance(image := reference(), _Pending):
            try:
                image.fill()
            except BadSampleError:  # the attempt has failed
                image.close()


def _is_usual(image: Any, data: bytes) -> bool:
    """Whether it is a whole file, whose loading would change nothing but its pixels."""
    if image.format in ("JPEG", "MPO"):
        return image.mode in ("RGB", "L") and data.endswith(b"\xff\xd9")
    last_pixels = data.rfind(b"IDAT")
    ends_after_them = last_pixels + 8 + int.from_bytes(data[last_pixels - 4 : last_pixels]) + _PNG_END == len(data)
    has_plain_pixels = image.mode == "P" or (image.mode in ("RGB", "RGBA", "L") and "transparency" not in image.info)
    return ends_after_them and has_plain_pixels and data[24] == 8 and not image.is_animated


def open_image(attempt: Attempt, original: Any, *arguments: Any, **options: Any) -> Any:
    """The answer to `Image.open`. Pillow itself reads the header, and so raises what it would."""
    image = original(*arguments, **options)
    if image.format in ("JPEG", "MPO", "PNG") and type(image).__module__.startswith("PIL."):
        with suppress(BadSampleError), attempt.timing("read", "reading files"), answering_for(None):
            place, size = image.fp.tell(), image.fp.seek(0, io.SEEK_END)
            image.fp.seek(0)
            data = image.fp.read() if (size or 0) < MAX_FILE_BYTES else b""
            image.fp.seek(place)
            if _is_usual(image, data) and not (attempt.unreadable and data in attempt.unreadable):
                attempt.answered["Image.open"] = None
                return _made_pending(image, FilePicture(data, image.mode, image.size, attempt), attempt)
    return image
