"""A source's `tiles`: where they lie on an image."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from prefetch.system.arrays import Array
from prefetch.system.settings import Settings, Size


class Tiles(Settings, frozen=True):
    """Cuts each image into tiles of `size`, of which neighbours share `overlap` of a side, or more at its end."""

    size: Size
    overlap: Annotated[float, Meta(ge=0, le=0.95)] = 0.2

    def spans(self, length: int, axis: int) -> Array:
        """(n, 2): the start and the stop of each tile along x (0) or y (1). The last ends at the image's edge."""
        side = min(self.size if isinstance(self.size, int) else self.size[1 - axis], length)
        starts = np.append(np.arange(0, length - side, max(round(side * (1 - self.overlap)), 1)), length - side)
        return np.column_stack([starts, starts + side])
