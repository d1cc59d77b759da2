"""Instance masks on their way to the trainer: one bit a pixel, and only the patch around each object."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prefetch.system.arrays import Array


class Patch(NamedTuple):
    """The part of a mask that is not known to be empty."""

    x: int
    y: int
    pixels: Array  # (h, w) uint8, 0 or 1

    @property
    def rectangle(self) -> list[int]:
        return [self.x, self.y, self.x + self.pixels.shape[1], self.y + len(self.pixels)]

    def within(self, rectangle: list[int]) -> Array:
        """Its pixels in a rectangle of the canvas, which it has to span."""
        x1, y1, x2, y2 = rectangle
        return self.pixels[y1 - self.y : y2 - self.y, x1 - self.x : x2 - self.x]


@dataclass(frozen=True)
class PackedMasks:
    height: int
    width: int
    places: list[tuple[int, int, int, int]]  # each patch's x, y, height and width
    bits: bytes

    @classmethod
    def of(cls, patches: list[Patch], height: int, width: int) -> "PackedMasks":
        places = [(x, y, len(pixels), pixels.shape[1]) for x, y, pixels in patches]
        return cls(height, width, places, b"".join(np.packbits(patch.pixels).tobytes() for patch in patches))

    def unpack(self) -> Array:
        """(n, height, width) uint8."""
        masks = np.zeros((len(self.places), self.height, self.width), np.uint8)
        bits = np.frombuffer(self.bits, np.uint8)
        for mask, (x, y, height, width) in zip(masks, self.places, strict=True):
            mask[y : y + height, x : x + width] = np.unpackbits(bits, count=height * width).reshape(height, width)
            bits = bits[-(-height * width // 8) :]
        return masks
