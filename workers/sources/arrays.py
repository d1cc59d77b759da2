"""What the array formats share: which axis is which, and how labels and further columns are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.settings import AnyPath
from prefetch.workers.index.table import id_column, text_column, texts
from prefetch.workers.sources.base import Labelled
from prefetch.workers.sources.label_texts import MISSING, named_labels


def as_text(column: Array) -> Array:
    return text_column(v.decode(errors="surrogateescape") if isinstance(v, bytes) else str(v) for v in column.tolist())


class KeyedArrays(Labelled, frozen=True):
    """A file of named arrays, each with a row for every sample."""

    needs_local_files: ClassVar[bool] = True

    path: AnyPath
    images: str = "images"
    labels: str | None = None
    extras: tuple[str, ...] = ()
    names: str | None = None
    ids: str | None = None
    layout: Literal["auto", "NHWC", "NCHW"] = "auto"
    channels: Literal["RGB", "BGR"] = "RGB"

    def files(self) -> list[Path]:
        return [self.path, *super().files()]

    def array(self, arrays: Mapping[str, Any], key: str, setting: str) -> Any:
        if key.lstrip("/") not in arrays:
            raise ConfigError(f"{setting} is {key!r}, which {self.path} does not hold. {suggestion(key, arrays)}")
        return arrays[key.lstrip("/")]

    def _column(self, arrays: Mapping[str, Any], key: str, setting: str, count: int) -> Array:
        column = np.asarray(self.array(arrays, key, setting)[()])
        if column.shape == (1, count):
            column = column[0]
        if column.shape[:1] != (count,):
            raise ConfigError(f"{self.path}: {key} has the shape {column.shape}, and there are {count} images.")
        column = column.reshape(count) if column.size == count else column
        if column.dtype.kind in "OSU":
            return as_text(column.ravel()).reshape(column.shape)
        return np.array(column, column.dtype.newbyteorder("="), order="C")

    def _labels(self, column: Array) -> dict[str, Any]:
        if column.ndim != 1:
            raise ConfigError(
                f"{self.path}: {self.labels} has the shape {column.shape}, and labels needs one value an image. "
                "Name it under extras instead."
            )
        if column.dtype.kind == "S":
            classes, labels = np.unique(column, return_inverse=True)
            for missing in MISSING.intersection(texts(classes)):
                raise ConfigError(f"{self.path}: {self.labels} holds {missing!r}, which stands for a missing label.")
            return named_labels(texts(classes), labels)
        if column.dtype.kind == "f" and not (np.isfinite(column) & (column == np.rint(column))).all():
            raise ConfigError(f"{self.path}: {self.labels} holds fractions. Name it under extras instead of labels.")
        return {"labels": column.astype(np.int64)}

    def table_columns(self, arrays: Mapping[str, Any], count: int) -> dict[str, Any]:
        columns: dict[str, Any] = {"extras": {key: self._column(arrays, key, "extras", count) for key in self.extras}}
        if self.labels:
            columns |= self._labels(self._column(arrays, self.labels, "labels", count))
        if self.names:
            columns["names"] = as_text(self._column(arrays, self.names, "names", count))
        if self.ids:
            ids = self._column(arrays, self.ids, "ids", count)
            columns["ids"] = id_column(texts(ids) if ids.dtype.kind == "S" else ids.tolist())
        return columns

    def _channels_first(self, shape: tuple[int, ...]) -> bool:
        if self.layout != "auto":
            return self.layout == "NCHW"
        first, last = (shape[axis] in (1, 3, 4) for axis in (1, 3))
        if not first and not last:  # then the images have to be square
            first, last = shape[2] == shape[3], shape[1] == shape[2]
        if first == last:
            raise ConfigError(f"{self.path}: {self.images} has the shape {shape}. Set layout to NHWC or NCHW.")
        return first

    def picture_sizes(self, images: Any) -> Array:
        """Each picture's (width, height), after checking that `pictures` can read them."""
        shape = images.shape
        if len(shape) not in (3, 4):
            raise ConfigError(
                f"{self.path}: {self.images} has the shape {shape}, which is no stack of images. Set images."
            )
        if images.dtype.kind not in "biuf":
            raise ConfigError(f"{self.path}: {self.images} is {images.dtype}, and images need real numbers.")
        height, width = shape[2:] if len(shape) == 4 and self._channels_first(shape) else shape[1:3]
        return np.broadcast_to(np.array([width, height], np.int32), (shape[0], 2))

    def pictures(self, rows: Array) -> Array:
        """Stored rows as (N, H, W, C), in their own dtype, with red first."""
        if rows.ndim == 3:
            rows = rows[..., None]
        elif self._channels_first(rows.shape):
            rows = rows.transpose(0, 2, 3, 1)
        if self.channels == "BGR" and rows.shape[3] >= 3:
            rows = rows[..., [2, 1, 0, *range(3, rows.shape[3])]]
        return np.ascontiguousarray(rows, rows.dtype.newbyteorder("="))
