"""A shard as the trainer sees it."""

import importlib
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from prefetch.errors import ConfigError
from prefetch.shard.geometry import Homography
from prefetch.shard.legend import Legend
from prefetch.system.arrays import Array, as_list

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(eq=False, repr=False)
class Batch:
    """One rank's N samples of a step. It never changes while you hold it or any view of it, and you may write to it."""

    images: Array  # (N, C, H, W) or (N, H, W, C), contiguous, in shared memory
    sizes: Array  # (N, 2) height and width before padding
    original_sizes: Array  # (N, 2) height and width as decoded
    scales: Array  # (N, 2) x and y. NaN where `to_original` cannot follow a python transform.
    indices: Array  # (N,) places in the source
    names: list[str]  # paths relative to the source
    ids: list[Any]  # the source's own ids, with their type
    valid: Array  # (N,) False for the filler of `tail: pad`
    substituted: Array  # (N,) True for the substitutes of `on_error: substitute`
    labels: Array | None  # (N,) int64 or, from several columns, (N, K) float32
    targets: list[dict[str, Array]]  # N dicts; empty ones where the source has no objects
    extras: dict[str, Any]
    epoch: int
    step: int
    maps: dict[str, Array] = field(default_factory=dict, kw_only=True)  # each (N, H, W), or like `images`
    soft_labels: Array | None = field(
        default=None, kw_only=True
    )  # (N, classes) float32, if labels are mixed or smoothed
    views: dict[str, list[Self]] = field(default_factory=dict, kw_only=True)  # its own fields are those of the first
    _mapping: Homography = field(kw_only=True)  # from original pixels to output pixels
    _legend: Legend | None = field(default=None, kw_only=True)  # the Loader adds it

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"Batch(epoch={self.epoch}, step={self.step}, images={self.images.dtype}{list(self.images.shape)})"

    def to_original(self, i: int, boxes: ArrayLike) -> Array:
        """Maps (n, 4) xyxy boxes from the output pixels of sample `i` to its original image's. Gives float32."""
        if np.isnan(self._mapping[i].matrices).any():
            raise ConfigError(
                f"to_original cannot follow a python transform that may have moved the pixels of {self.names[i]!r}. "
                "Use built-in crops, pads and flips. If yours only changes colours or resizes the whole image, give "
                "it moves_pixels: false."
            )
        corners = np.asarray(as_list(boxes), np.float64).reshape(-1, 4)
        return self._mapping[i].inverse().boxes(corners).astype(np.float32)

    def _set_legend(self, legend: Legend) -> None:
        self._legend = legend
        for views in self.views.values():
            for view in views:
                view._legend = legend

    def show(self) -> "Image":
        """Draws the samples with all that lies on them. A notebook displays the picture, and it has a `save` method."""
        from prefetch.shard.drawing import sheet

        if not len(self) or self._legend is None:
            raise ValueError("This batch is empty, so there is nothing to draw.")
        image = sheet(self, self._legend)
        if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
            importlib.import_module("IPython.display").display(image)
            vars(image)["_ipython_display_"] = lambda: None  # or a cell that ends with this call would display it again
        return image
