"""The idx files of MNIST and its kin."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from prefetch.arrays import Array
from prefetch.errors import ConfigError
from prefetch.workers.journal import Journal
from prefetch.workers.sources.base import Labelled
from prefetch.workers.table import Table


def _read_idx(path: Path, dimensions: int, content: str) -> Array:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data  # browsers unpack it and keep the name
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", data)
    except (OSError, EOFError, zlib.error, struct.error):
        raise ConfigError(f"{path} is cut short or damaged. Download it again.") from None
    if magic != 0x800 + dimensions:
        raise ConfigError(f"{path} is not an idx file of {content}. Are images and labels swapped?")
    values = np.frombuffer(data, np.uint8, offset=4 * (dimensions + 1))
    if len(values) != math.prod(shape):
        raise ConfigError(f"{path} holds {len(values)} values, and its header says {shape}. Download it again.")
    return values.reshape(shape)


class MnistSource(Labelled, frozen=True, tag="mnist"):
    images: Path
    labels: Path | None = None

    def files(self) -> list[Path]:
        return [self.images, *([self.labels] if self.labels else []), *super().files()]

    def scan(self, journal: Journal) -> Table:
        pixels = _read_idx(self.images, 3, "images")[..., None]
        labels = _read_idx(self.labels, 1, "labels").astype(np.int64) if self.labels else None
        if labels is not None and len(labels) != len(pixels):
            raise ConfigError(f"{self.images} has {len(pixels)} images, and {self.labels} has {len(labels)} labels.")
        return Table(len(pixels), labels=labels, pixels=pixels, sizes=np.tile(pixels.shape[2:0:-1], (len(pixels), 1)))
