"""One sample, as the user's own dataset gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike

ImageLike = str | PathLike[str] | bytes | ArrayLike


@dataclass(frozen=True, eq=False)
class Sample:
    """A picture and whatever lies on it. Coordinates are pixels of the upright picture."""

    __module__ = "prefetch"  # caches store it under its public name

    image: ImageLike  # a path, encoded bytes, a Pillow image, or uint8 pixels (H, W, 3) in RGB or (H, W)
    label: int | str | None = None  # the picture's class: a number, or a name among the dataset's `classes`
    boxes: ArrayLike | None = None  # (n, 4): x1, y1, x2, y2
    labels: ArrayLike | None = None  # (n,) the objects' classes, as numbers or names
    masks: ArrayLike | Sequence[Any] | None = None  # (n, H, W), or for each object a list of polygons (k, 2)
    keypoints: ArrayLike | None = None  # (n, K, 3): x, y and visibility
    maps: Mapping[str, ImageLike] = field(default_factory=dict)  # each aligned with the picture
    extras: Mapping[str, Any] = field(default_factory=dict)  # delivered as they are
    name: str | None = None  # by default the path, or else the index
    id: Any = None  # by default the index
    corners: ArrayLike | None = None  # (n, 4, 2): oriented boxes

    def __getstate__(self) -> dict[str, Any]:
        """Caches compare samples by their pickles, and those of format 1 have no `corners`."""
        return {name: value for name, value in vars(self).items() if name != "corners" or value is not None}
