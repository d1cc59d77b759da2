"""The settings of a map: an array that is aligned with a picture's pixels, such as labels or depth."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from prefetch.system.arrays import Array
from prefetch.system.settings import Natural, OptionalPath, Settings, default
from prefetch.workers.faults import BadSampleError

Label = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Colour = Annotated[tuple[Annotated[int, Meta(ge=0, le=255)], ...], Meta(min_length=3, max_length=3)]

_PACKING = np.array([1 << 16, 1 << 8, 1], np.int32)


class Map(Settings, frozen=True):
    """The map of `a/b.jpg` is the file `a/b` + `suffix` in the folder `path`, in any format, or else is in `column`."""

    path: OptionalPath = default(None)
    kind: Literal["labels", "values", "image"] = "labels"
    suffix: str = ""
    image_suffix: str = ""  # is cut from the image's name first
    colors: tuple[Colour, ...] | dict[Label, Colour] = ()  # each label's RGB, for maps that are painted
    remap: dict[Label, Label] = {}  # noqa: RUF012 (msgspec copies it)
    ignore: Label = 255  # the label of fill and padding
    scale: Annotated[float, Meta(ge=-1e30, le=1e30)] = 1.0
    drawn_on: Literal["upright", "stored"] | None = None  # which form of an image that EXIF rotates it fits
    column: str | Natural | None = None  # a table's, of paths or bytes, or the suffix of a tar's members

    def __post_init__(self) -> None:
        if self.column is not None and (self.suffix or self.image_suffix):
            raise ValueError("a column names each map itself, so it takes no suffix or image_suffix")
        if self.kind != "labels" and (self.colors or self.remap or self.ignore != 255):
            raise ValueError(f"colors, remap and ignore are for kind: labels, and this map has kind: {self.kind}")
        if self.kind != "values" and self.scale != 1:
            raise ValueError(f"scale is for kind: values, and this map has kind: {self.kind}")
        if len(set(map(tuple, self._painted.values()))) < len(self.colors):
            raise ValueError("two labels have the same colour")

    @property
    def _painted(self) -> dict[int, Colour]:
        return self.colors if isinstance(self.colors, dict) else dict(enumerate(self.colors))

    @property
    def fill(self) -> int:
        return self.ignore if self.kind == "labels" else 0

    def converted(self, stored: Array) -> Array:
        """From (H, W, C) as stored, to (H, W, 1): float32 values, or labels as uint8 or int32."""
        if self.colors and stored.shape[2] >= 3:
            stored = self._by_colour(stored[..., :3])
        elif stored.shape[2] >= 3 and (stored[..., :3] != stored[..., :1]).any():
            remedy = "Give each label's colour under colors" if self.kind == "labels" else "Use kind: image"
            raise BadSampleError(f"has colours, and {self.kind} need one channel. {remedy}")
        stored = stored[..., :1]
        if self.kind == "values":
            return np.asarray(stored * np.float32(self.scale), np.float32)
        if stored.dtype.kind == "f" and (stored != np.rint(stored)).any():
            raise BadSampleError("has fractions, which are no labels. Use kind: values")
        if stored.dtype.itemsize > 2 and abs(stored.astype(float)).max(initial=0) >= 2**31:
            raise BadSampleError(f"has the label {stored.max()}, and labels must fit into 32 bits")
        fits = stored.dtype in (np.uint8, bool) and all(0 <= new < 256 for new in (self.ignore, *self.remap.values()))
        labels: Array = np.array(stored, np.uint8 if fits else np.int32, order="C")
        if fits and self.remap:
            return np.array([self.remap.get(old, old) for old in range(256)], np.uint8).take(labels)
        for old, new in self.remap.items():
            labels[stored == old] = new
        return labels

    def _by_colour(self, pixels: Array) -> Array:
        packed, known = pixels @ _PACKING, np.array(list(self._painted.values())) @ _PACKING
        order = np.argsort(known)
        found = order[np.searchsorted(known[order], packed).clip(max=len(known) - 1)]
        if (unknown := known[found] != packed).any():
            raise BadSampleError(f"has the colour {pixels[unknown][0].tolist()}, which is not among its colors")
        labels = np.array(list(self._painted))
        return np.asarray(
            labels.astype(np.uint8 if 0 <= labels.min() <= labels.max() < 256 else np.int32)[found][..., None]
        )
