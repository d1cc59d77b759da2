"""Takes predictions from a sample's output pixels back to those of its original image."""

from dataclasses import dataclass

import numpy as np

from prefetch.shard.geometry import Homography
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class WayBack:
    """For one sample. Sizes are (width, height)."""

    forward: Homography  # from original pixels to output pixels
    original_size: tuple[int, int]
    size: tuple[int, int]  # before padding
    padded_size: tuple[int, int]
    mirrors: Array | None  # (classes, K): the keypoint that each one becomes in a mirror, or -1
    tile: list[int] | None  # the rectangle of the original that the sample was cut from

    def coordinates(self, values: Array, labels: Array | None = None) -> Array:
        """Boxes, points or keypoints, as their shape tells. `labels` are those of keypoints."""
        if values.shape in ((0,), (4,)) or (values.ndim == 2 and values.shape[1] == 4):
            return self.forward.inverse().boxes(values.reshape(-1, 4))
        if values.shape[-1:] == (2,):
            return self.forward.inverse().points(values)
        if values.ndim != 3 or values.shape[2] != 3:
            raise ValueError(
                "to_original takes boxes (n, 4), points (..., 2) or keypoints (n, K, 3), and was given the shape "
                f"{values.shape}. Leave out any scores and labels, and use mask_to_original for masks."
            )
        mapped = np.dstack([self.forward.inverse().points(values[..., :2]), values[..., 2]])
        mapped[~values.any(axis=2)] = 0  # the mark of a keypoint that does not show
        return self._unmirrored(mapped, labels) if self.forward.growth < 0 else mapped

    def _unmirrored(self, keypoints: Array, labels: Array | None) -> Array:
        mirrors, count = self.mirrors, keypoints.shape[1]
        if mirrors is None or mirrors.shape[1] != count:
            return keypoints
        if labels is not None:
            partners = mirrors.take(labels, axis=0, mode="clip")
        elif ((mirrors == (partners := mirrors.max(axis=0, keepdims=True))) | (mirrors < 0)).all():
            partners = partners.repeat(len(keypoints), axis=0)
        else:
            raise ValueError("The image is mirrored, and its classes pair their keypoints differently. Pass labels.")
        places = np.argsort(np.where(partners < 0, np.arange(count), partners), axis=1)
        return np.take_along_axis(keypoints, places[..., None], axis=1)

    def _stride(self, mask: Array) -> int:
        """By how much a mask is smaller than the output. It may fit both sizes, and models see the padded one."""
        shape = mask.shape[:-3:-1]
        if shape == self.size:
            return 1
        fitting = []
        for size in (self.padded_size, self.size) if len(shape) == 2 and all(shape) else ():
            stride = max(round(max(size) / max(shape)), 1)
            if shape in (tuple(side // stride for side in size), tuple(-(-side // stride) for side in size)):
                if stride.bit_count() == 1 or max(size) % stride == 0:
                    return stride
                fitting.append(stride)  # perhaps only by chance
        if fitting:
            return fitting[0]
        raise ValueError(
            f"A mask has the shape {mask.shape}. It must end in the image's size, {self.size[::-1]} or with "
            f"padding {self.padded_size[::-1]}, or in those divided by a whole number."
        )

    def resampled(self, mask: Array, fill: float, shown: Array | None = None) -> tuple[int, int, Array]:
        """x, y and the pixels of the part of the original that a rectangle of the output shows, by default all of it.

        Floats are interpolated, and anything else takes the nearest pixel.
        """
        stride, limits = self._stride(mask), np.array(self.tile or [0, 0, *self.original_size])
        window = self.forward.inverse().boxes(np.array([[0, 0, *self.size] if shown is None else shown], float))[0]
        x1, y1 = np.clip(np.floor(window[:2]), limits[:2], limits[2:]).astype(int).tolist()
        x2, y2 = np.clip(np.ceil(window[2:]), (x1, y1), limits[2:]).astype(int).tolist()
        mask = mask[..., : -(-self.size[1] // stride), : -(-self.size[0] // stride)]
        pixels = np.empty((*mask.shape[:-2], y2 - y1, x2 - x1), mask.dtype)
        for top in range(y1, y2, _ROWS_AT_ONCE):
            x, y = self._seen_at(np.arange(x1, x2) + 0.5, np.arange(top, min(top + _ROWS_AT_ONCE, y2))[:, None] + 0.5)
            rows = pixels[..., top - y1 : top - y1 + _ROWS_AT_ONCE, :]
            rows[...] = (_interpolated if mask.dtype.kind == "f" else _nearest)(mask, x / stride, y / stride)
            rows[..., (x < 0) | (x >= self.size[0]) | (y < 0) | (y >= self.size[1])] = fill
        return x1, y1, pixels

    def _seen_at(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Where a grid of the original lies in the output. Each axis stays a vector if it can."""
        (a, b, c), (d, e, f), (g, h, i) = self.forward.matrices.tolist()
        if not (b or d or g or h):
            return (a * x + c) / i, (e * y + f) / i
        depth = np.maximum(g * x + h * y + i, 1e-6)
        return (a * x + b * y + c) / depth, (d * x + e * y + f) / depth

    def patch(self, mask: Array) -> Patch:
        """One object's mask, (h, w), of which a float counts from 0.5. Only the pixels around the object are made."""
        stride, marked = self._stride(mask), mask > 0.5
        columns, rows = np.flatnonzero(marked.any(axis=0)), np.flatnonzero(marked.any(axis=1))
        if not len(rows):
            return Patch(0, 0, np.zeros((0, 0), np.uint8))
        around = np.array([columns[0] - 1, rows[0] - 1, columns[-1] + 2, rows[-1] + 2]) * stride
        x, y, pixels = self.resampled(mask.astype(np.float32), 0, around)
        return Patch(x, y, (pixels > 0.5).view(np.uint8))


def _nearest(mask: Array, x: Array, y: Array) -> Array:
    height, width = mask.shape[-2:]
    return mask[..., y.clip(0, height - 1).astype(np.intp), x.clip(0, width - 1).astype(np.intp)]


def _interpolated(mask: Array, x: Array, y: Array) -> Array:
    left, top = np.floor(x - 0.5), np.floor(y - 0.5)
    across, down = (x - 0.5 - left).astype(mask.dtype), (y - 0.5 - top).astype(mask.dtype)
    upper, lower = (
        _nearest(mask, left, row) * (1 - across) + _nearest(mask, left + 1, row) * across for row in (top, top + 1)
    )
    return np.asarray(upper * (1 - down) + lower * down)
