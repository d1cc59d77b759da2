"""The idx files of MNIST and its kin."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import ClassVar

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.settings import AnyPath, OptionalPath, default
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import Labelled

MAX_VALUES = 1 << 33


def _read_idx(path: Path, dimensions: int, content: str) -> Array:
    """Reads no more than the header declares, however far the file would inflate."""
    with path.open("rb") as raw:
        file = (
            gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        )  # browsers unpack it and keep the name
        try:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * (dimensions + 1)))
            if magic != 0x800 + dimensions:
                raise ConfigError(f"{path} is not an idx file of {content}. Are images and labels swapped?")
            if math.prod(shape) > MAX_VALUES:
                raise ConfigError(f"{path} declares {shape}, more than the limit of {MAX_VALUES:,} values.")
            values = np.frombuffer(file.read(math.prod(shape) + 1), np.uint8)
        except (OSError, EOFError, zlib.error, struct.error):
            raise ConfigError(f"{path} is cut short or damaged. Download it again.") from None
    if len(values) != math.prod(shape):
        amount = "more values than that" if len(values) > math.prod(shape) else f"only {len(values)} values"
        raise ConfigError(f"{path} declares {shape} in its header, and holds {amount}. Download it again.")
    return values.reshape(shape)


class Mnist(Labelled, frozen=True, tag="mnist"):
    """The idx files of MNIST and its kin, gzipped or not."""

    needs_local_files: ClassVar[bool] = True

    images: AnyPath
    labels: OptionalPath = default(None)

    def files(self) -> list[Path]:
        return [self.images, *([self.labels] if self.labels else []), *super().files()]

    def scan(self, scan_log: ScanLog) -> Table:
        pixels = _read_idx(self.images, 3, "images")[..., None]
        labels = _read_idx(self.labels, 1, "labels").astype(np.int64) if self.labels else None
        if labels is not None and len(labels) != len(pixels):
            raise ConfigError(f"{self.images} has {len(pixels)} images, and {self.labels} has {len(labels)} labels.")
        return Table(len(pixels), labels=labels, pixels=pixels, sizes=np.tile(pixels.shape[2:0:-1], (len(pixels), 1)))
