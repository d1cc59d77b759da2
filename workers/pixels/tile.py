"""A rectangle of an image, as a picture of its own."""

from dataclasses import dataclass
from functools import cached_property

from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.header import Declared
from prefetch.workers.pixels.levels import StoredPicture
from prefetch.workers.pixels.program import Rectangle, within


@dataclass(frozen=True, eq=False)
class WholeImage:
    """The image that tiles are cut from."""

    picture: StoredPicture
    is_kept: bool  # whether it is decoded whole and once, since further tiles will follow

    @cached_property
    def _pixels(self) -> Array | None:
        try:
            return self.picture.pixels()
        except BadSampleError:  # the damage may lie outside a tile
            return None

    def pixels(self, needed: Rectangle) -> Array:
        return self._pixels if self.is_kept and self._pixels is not None else self.picture.pixels(1, needed)


@dataclass(frozen=True, eq=False)
class Tile:
    whole: WholeImage
    rectangle: Rectangle
    most_reduction = 1  # so that all tiles share one entry in the picture cache

    @property
    def size(self) -> tuple[int, int]:
        return self.rectangle[2] - self.rectangle[0], self.rectangle[3] - self.rectangle[1]

    @property
    def is_deep(self) -> bool:
        return self.whole.picture.is_deep

    @property
    def declared(self) -> Declared:
        return self.whole.picture.declared

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        (x, y, _, _), (x1, y1, x2, y2) = self.rectangle, needed or (0, 0, *self.size)
        return within(self.whole.pixels([x + x1, y + y1, x + x2, y + y2]), self.rectangle)
