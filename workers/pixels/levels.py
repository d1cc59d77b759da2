"""From the numbers that an image stores to levels, on which every step works.

A level is 0 for black and 255 for white, whatever the depth. Pixels have one of two forms, and their dtype tells which:

    uint8     grey or RGB, with whole levels
    float32   a deep image: any number of bands, neither rounded nor clipped, with NaN where a pixel is missing

So a fill, a mean or a partner means the same at any depth, and no step has to know a range. Floats and signed numbers
without a `value_range` are their own levels. Caches of decoded images hold the stored numbers, which are smaller.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.alpha import Alpha, Background, without_alpha
from prefetch.workers.pixels.formats import as_numbers
from prefetch.workers.pixels.header import Declared
from prefetch.workers.pixels.program import Decoded, Picture, Rectangle, within

_WHITES = {"uint8": 255, "uint16": 65535}
_STATED_LEEWAY = 1 / 16  # a `value_range` may be wide on purpose, so only one that leaves next to nothing is refused


class StoredPicture(Picture, Protocol):
    """One whose `pixels` are the stored numbers, in any dtype."""

    @property
    def declared(self) -> Declared: ...


class BandRanges(NamedTuple):
    """The lowest and the highest stored number of each band. A band without any has infinity and minus infinity."""

    low: Array
    high: Array

    @classmethod
    def of(cls, stored: Array, no_data: float | None = None) -> "BandRanges":
        planes = np.ascontiguousarray(stored.reshape(-1, stored.shape[-1]).T)
        if stored.dtype.kind == "f" or no_data is not None:
            is_there = np.isfinite(planes) & ~_is_no_data(planes, no_data)
            planes = planes.astype(np.float64)
            return cls(planes.min(1, initial=np.inf, where=is_there), planes.max(1, initial=-np.inf, where=is_there))
        return cls(planes.min(axis=1).astype(np.float64), planes.max(axis=1).astype(np.float64))

    def overall(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())


@dataclass(frozen=True)
class ImageForm:
    """What a stream makes of its images. By default it takes grey and RGB of any depth."""

    bands: tuple[int, ...] | None = None  # those that the output takes, unless that is RGB, BGR or gray
    takes_all: bool = False  # whether an image may have no bands but those
    rounds: bool = False  # whether deep grey and RGB become uint8 at once, as they may for a uint8 output
    needs_range: str = ""  # the setting that has to know black and white, if there is one
    least_span: float = 0  # of that range, that a deep image has to fill by itself, since the set was not seen to
    has_range: bool = True  # False if the images that were seen have no black and white
    keeps_stored: bool = False  # whether readers give the stored numbers instead, for a look at them
    # The source's own settings:
    value_range: tuple[float, float] | None = None
    background: Background = "white"

    @property
    def chooses_bands(self) -> bool:
        return self.takes_all or self.bands is not None

    @property
    def alpha(self) -> Alpha:
        return "band" if self.chooses_bands else self.background

    @property
    def keeps_8_bits(self) -> bool:
        """Whether grey and RGB of 8 bits pass as they are."""
        return not self.chooses_bands and self.value_range is None

    def picture(self, stored: StoredPicture) -> Picture:
        is_unchanged = self.keeps_stored or (self.keeps_8_bits and not stored.is_deep)
        return stored if is_unchanged else Levelled(stored, self)

    def decoded(self, stored: Array) -> Decoded:
        """From the user's own (H, W, C) array, which it does not keep."""
        levels = self.levels(self.without_alpha(stored))
        return Decoded(np.array(levels, order="C") if np.may_share_memory(levels, stored) else levels)

    def without_alpha(self, array: Array) -> Array:
        """An array cannot say what its bands are. A fourth one is taken for alpha only at 8 bits."""
        array = as_numbers(array)
        return without_alpha(array, self.alpha) if array.dtype == np.uint8 and array.shape[-1] == 4 else array

    def stored_range(self, dtype: np.dtype[np.generic], declared: Declared) -> tuple[float, float] | None:
        """Black and white, if they are known."""
        white = declared.white or (_WHITES.get(dtype.name) if dtype.kind == "u" else None)
        return self.value_range or ((0, white) if white else None)

    def levels(self, stored: Array, declared: Declared = Declared()) -> Array:  # noqa: B008 (it cannot change)
        """Takes (..., C) in any dtype."""
        if self.keeps_stored or (self.keeps_8_bits and _is_plain(stored) and not declared.has_other_pages):
            return stored
        stored = self.chosen_bands(stored, declared)
        black, white = self.checked_range(stored, declared) or (0, 255)
        if _is_plain(stored) and (black, white, declared.no_data) == (0, 255, None):
            return stored
        may_round = self.rounds and stored.shape[-1] in (1, 3)
        if may_round and stored.dtype == np.uint16 and (black, white, declared.no_data) == (0, 65535, None):
            return np.ascontiguousarray(stored >> 8, np.uint8)
        levels = _scaled(stored, black, white, declared.no_data)
        if may_round and np.isfinite(levels).all():
            return np.ascontiguousarray(np.rint(levels).clip(0, 255), np.uint8)
        return levels

    def chosen_bands(self, stored: Array, declared: Declared) -> Array:
        count = stored.shape[-1]
        if declared.has_other_pages and (self.takes_all or self.bands is None):
            raise BadSampleError(
                "it has several pages, which differ in size or kind and so cannot be bands. To take the first page "
                f"alone, set output.channels to its bands, {list(range(count))}"
            )
        if self.bands is None:
            if count in (1, 3) or self.takes_all:
                return stored
            if count == 4 and self.background == "ignore":
                return stored[..., :3]
            advice = ", or alpha: ignore if the fourth is alpha" if count == 4 else ""
            raise BadSampleError(
                f"it has {count} bands, {_seen(stored, declared)}, and the output takes only grey or RGB. Set "
                f"output.channels to all or to band numbers, such as {[3, 2, 1] if count > 3 else [0]}{advice}"
            )
        if len(self.bands) == count and self.bands == tuple(range(count)):
            return stored
        if count == 1 and stored.dtype == np.uint8 and len(self.bands) == 3 and max(self.bands) < 3:
            return stored  # a grey photo among RGB ones
        if self.takes_all:
            raise BadSampleError(
                f"it has {count} bands, and the other images have {len(self.bands)}. Set output.channels to the "
                "numbers of bands that all of them have"
            )
        if max(self.bands) >= count:
            raise BadSampleError(f"it has {count} bands, counted from 0, and output.channels is {list(self.bands)}")
        return stored.take(self.bands, axis=-1)

    def checked_range(self, stored: Array, declared: Declared) -> tuple[float, float] | None:
        known = self.stored_range(stored.dtype, declared)
        if known is None and self.needs_range:
            raise BadSampleError(
                f"it holds {stored.dtype.name}, {_seen(stored, declared)}, and {self.needs_range} needs to know black "
                f"and white. Set value_range on the source, or use a float output with normalize: none or dataset"
            )
        if known and self.judges_each_image and stored.dtype != np.uint8 and stored.size:
            self.require_span(*BandRanges.of(stored, declared.no_data).overall(), known, "its values")
        return known

    @property
    def judges_each_image(self) -> bool:
        return self.least_span > 0 and self.value_range is None

    def require_span(self, low: float, high: float, stored_range: tuple[float, float], what: str) -> None:
        black, white = stored_range
        least_span = self.least_span * (_STATED_LEEWAY if self.value_range else 1)
        if 0 < high - low < least_span * (white - black):
            raise BadSampleError(
                f"{what} run only from {low:g} to {high:g}, where black is {black:g} and white {white:g}, so "
                f"{self.needs_range} would flatten them. Set value_range on the source, such as [{low:g}, {high:g}], "
                "or use a float output with normalize: dataset"
            )


class Levelled:
    """A stored picture as levels. Only the part that is needed is converted."""

    most_reduction = 1

    def __init__(self, stored: StoredPicture, form: ImageForm) -> None:
        self._stored, self._form = stored, form
        self.size, self.orientation = stored.size, getattr(stored, "orientation", 1)

    @property
    def is_deep(self) -> bool:
        return True

    @property
    def no_data(self) -> float | None:
        declared, value_range = self._stored.declared, self._form.value_range
        if declared.no_data is None:
            return None
        black, white = value_range or (0, declared.white or 255)
        return float(_scaled(np.array([[declared.no_data]]), black, white, None)[0, 0])

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        if needed is None or self._form.judges_each_image or list(needed) == [0, 0, *self.size]:
            return self._form.levels(self._stored.pixels(), self._stored.declared)
        part = self._form.levels(within(self._stored.pixels(1, needed), needed), self._stored.declared)
        width, height = self.size
        if part.dtype == np.uint8:
            whole: Array = np.empty((height, width, part.shape[2]), np.uint8)
        else:
            whole = np.empty((part.shape[2], height, width), np.float32).transpose(1, 2, 0)
        within(whole, needed)[...] = part
        return whole


def _is_plain(stored: Array) -> bool:
    return stored.dtype == np.uint8 and stored.shape[-1] in (1, 3)


def _seen(stored: Array, declared: Declared) -> str:
    return "with values from {:g} to {:g}".format(*BandRanges.of(stored, declared.no_data).overall())


def _is_no_data(stored: Array, no_data: float | None) -> Array:
    with np.errstate(over="ignore"):  # it may lie beyond float32
        return np.asarray(False if no_data is None else stored == no_data)


def _scaled(stored: Array, black: float, white: float, no_data: float | None) -> Array:
    """(..., C) float32, whose bands lie one after the other in memory."""
    bands, axes = stored.shape[-1], tuple(range(stored.ndim))
    if stored.dtype == np.uint16 and stored.flags.c_contiguous and bands > 1 and stored.size:
        planes = cv2.transpose(stored.reshape(-1, bands)).reshape(bands, *stored.shape[:-1])  # four times NumPy's speed
    else:
        planes = stored.transpose(axes[-1], *axes[:-1])
    levels: Array = planes.astype(np.float32 if stored.itemsize <= 2 or not black else np.float64, order="C")
    if black:
        levels -= black
    if white - black > 255:  # of the two ways, the one that makes white exactly 255
        levels /= (white - black) / 255
    elif white - black < 255:
        levels *= 255 / (white - black)
    if no_data is not None:
        levels[_is_no_data(planes, no_data)] = np.nan
    return levels.astype(np.float32, copy=False).transpose(*axes[1:], 0)
