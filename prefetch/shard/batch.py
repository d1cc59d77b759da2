"""A shard as the trainer sees it."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from prefetch.errors import ConfigError
from prefetch.shard.geometry import Homography
from prefetch.shard.legend import Legend
from prefetch.shard.way_back import WayBack
from prefetch.system.arrays import Array, as_array

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(eq=False, repr=False)
class Batch:
    """One rank's N samples of a step. It never changes while you hold it or any view of it, and you may write to it."""

    images: Array  # (N, C, H, W) or (N, H, W, C), with T after N for clips. Contiguous, in shared memory.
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
    _mirrors: Array | None = field(default=None, kw_only=True)  # (classes, K): what each keypoint becomes in a mirror
    _tiles: Array | None = field(default=None, kw_only=True)  # (N, 4) in the original images
    _legend: Legend | None = field(default=None, kw_only=True)  # the Loader adds it

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        return f"Batch(epoch={self.epoch}, step={self.step}, images={self.images.dtype}{list(self.images.shape)})"

    def to_original(self, i: int, x: ArrayLike, labels: ArrayLike | None = None) -> Array:
        """Maps coordinates from the output pixels of sample `i` to its original image's. Gives float32.

        `x` holds xyxy boxes (n, 4), points (..., 2) or keypoints (n, K, 3). If the sample was mirrored, left and right
        keypoints change places again. That needs their `labels` only if classes pair them differently.
        """
        classes = None if labels is None else as_array(labels)
        return self._way_back(i).coordinates(as_array(x).astype(np.float64), classes).astype(np.float32)

    def mask_to_original(self, i: int, mask: ArrayLike, fill: float = 0) -> Array:
        """A mask or label map (..., h, w) of sample `i`, at the size of its original image.

        It may have the sample's size, the padded size, or one of those divided by a model's stride. Floats are
        interpolated. What the sample does not show is `fill`.
        """
        way = self._way_back(i)
        x, y, shown = way.resampled(as_array(mask), fill)
        if shown.shape[:-3:-1] == way.original_size:
            return shown
        whole = np.zeros((*shown.shape[:-2], *way.original_size[::-1]), shown.dtype)  # its pages cost nothing yet
        if fill:
            whole[...] = fill
        whole[..., y : y + shown.shape[-2], x : x + shown.shape[-1]] = shown
        return whole

    def _way_back(self, i: int) -> WayBack:
        if np.isnan(self._mapping[i].matrices).any():
            raise ConfigError(
                f"to_original cannot follow a python transform that may have moved the pixels of {self.names[i]!r}. "
                "Use built-in crops, pads and flips. If yours only changes colours or resizes the whole image, give "
                "it moves_pixels: false."
            )
        is_planar = self._legend is None or self._legend.output.layout == "CHW"
        height, width = self.images.shape[-2:] if is_planar else self.images.shape[-3:-1]
        original_size, size = (tuple(sizes[i].tolist()[::-1]) for sizes in (self.original_sizes, self.sizes))
        mirrors = None if self._mirrors is None else as_array(self._mirrors)
        tile = self._tiles[i].tolist() if self._tiles is not None and self._tiles[i].any() else None
        return WayBack(self._mapping[i], original_size, size, (width, height), mirrors, tile)

    def _set_legend(self, legend: Legend) -> None:
        self._legend = legend
        for views in self.views.values():
            for view in views:
                view._legend = legend

    def show(self, bands: Sequence[int] | None = None) -> "Image":
        """Draws the samples with all that lies on them. A notebook displays the picture, and it has a `save` method.

        `bands` chooses one channel to draw as grey, or three as red, green and blue.
        """
        from prefetch.shard.drawing import sheet

        if not len(self) or self._legend is None:
            raise ValueError("This batch is empty, so there is nothing to draw.")
        image = sheet(self, self._legend, bands)
        if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
            importlib.import_module("IPython.display").display(image)
            vars(image)["_ipython_display_"] = lambda: None  # or a cell that ends with this call would display it again
        return image
