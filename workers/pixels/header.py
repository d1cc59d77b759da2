"""What a file says about its image before any pixel is decoded."""

import math
from typing import NamedTuple

# The orientations that mirror each axis of the upright image. Those from 5 on also swap the axes.
MIRRORED = ((2, 3, 6, 7), (3, 4, 7, 8))


class Declared(NamedTuple):
    """What the stored numbers do not tell by themselves."""

    white: float | None = None  # if it is not the largest number of their dtype
    no_data: float | None = None  # the number that stands for a missing pixel
    has_other_pages: bool = False  # that cannot be bands of the first


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, as delivered
    format: str = "JPEG"
    orientation: int = 1  # as its EXIF tag states
    applied_orientation: int = 1  # the orientation that is applied
    has_more_frames: bool = False
    has_alpha: bool = False  # if so, it is the last band
    bands: int = 3
    is_deep: bool = False  # False if it is sure to be grey or RGB of 8 bits, with or without alpha
    declared: Declared = Declared()

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.applied_orientation >= 5 else self.size

    @property
    def most_reduction(self) -> int:
        """A JPEG's last, partial pixel must not move to the front, so a reduction has to divide a mirrored side."""
        sides = [side for side, those in zip(self.size, MIRRORED, strict=True) if self.applied_orientation in those]
        return math.gcd(8, *sides) if self.format == "JPEG" else 1
