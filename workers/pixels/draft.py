"""A shard in the making: pictures that have not moved yet, and all that transforms have decided about them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from prefetch.shard.geometry import Affine, Geometry
from prefetch.system.arrays import Array
from prefetch.workers.targets.objects import Objects


class Picture(Protocol):
    """An image whose size is known, and whose pixels are decoded only when asked for."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""

    @property
    def reducible(self) -> bool:
        """Whether `pixels` takes a reduction of 2, 4 or 8."""

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        """(H, W, C) uint8, RGB or grey. Never write to it. What lies below `rows`, at full size, may be missing."""


@dataclass(frozen=True)
class Decoded:
    array: Array
    reducible = False

    @property
    def size(self) -> tuple[int, int]:
        return self.array.shape[1], self.array.shape[0]

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        return self.array


Pictures = Sequence[Picture] | Array  # the latter is a stack, (N, H, W, C)


def sizes_of(pictures: Pictures) -> Array:
    if isinstance(pictures, np.ndarray):
        return np.tile(pictures.shape[2:0:-1], (len(pictures), 1))
    return np.array([picture.size for picture in pictures], np.int64).reshape(-1, 2)


@dataclass(frozen=True)
class Colours:
    """One `color_jitter`. Gains of 1 and a hue of 0 change nothing."""

    values: Array  # (N, 4): gains of brightness, contrast and saturation, and the hue's shift in turns
    hsv: bool


@dataclass(frozen=True)
class Draft:
    indices: Array  # (N,) places in the source
    pictures: Pictures
    geometry: Geometry
    original_sizes: Array  # (N, 2) width and height
    history: Affine  # from original pixels to the pixels of `pictures`
    objects: Sequence[Objects] | None  # in the pixels of `pictures`
    extras: Sequence[dict[str, Any]] = field(default=())  # from user functions; none, or a dict a sample
    colours: tuple[Colours, ...] = ()
    erased: tuple[Array, ...] = ()  # (N, 4) rectangles of the canvas

    def __len__(self) -> int:
        return len(self.indices)

    def picture(self, row: int) -> Picture:
        return Decoded(self.pictures[row]) if isinstance(self.pictures, np.ndarray) else self.pictures[row]
