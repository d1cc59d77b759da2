"""NumPy's own files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.arrays import KeyedArrays
from prefetch.workers.storage.files import ReadRows


def load_numpy(path: Path) -> Any:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} is not a whole .npy or .npz file of plain arrays: {error}") from None


class Npz(KeyedArrays, frozen=True, tag="npz"):
    """An .npz file, which is unpacked into shared memory, or an .npy file of images, which is read in place.

    With an .npy file, the other keys are the names of .npy files beside it.
    """

    path: AnyPath

    def _neighbours(self) -> dict[str, Path]:
        keys = [self.labels, self.names, self.ids, *self.extras] if self.path.suffix == ".npy" else []
        return {key: self.path.parent / key for key in keys if key}

    def files(self) -> list[Path]:
        return [*super().files(), *self._neighbours().values()]

    def scan(self, scan_log: ScanLog) -> Table:
        file = load_numpy(self.path)
        if isinstance(file, np.ndarray):
            arrays = {key.lstrip("/"): load_numpy(path) for key, path in self._neighbours().items()}
            return Table(len(file), sizes=self.picture_sizes(file), **self.table_columns(arrays, len(file)))
        try:
            with file:
                images = self.array(file, self.images, "images")
                sizes, columns = self.picture_sizes(images), self.table_columns(file, len(images))
            return Table(len(images), sizes=sizes, pixels=self.pictures(images), **columns)
        except (ValueError, zipfile.BadZipFile) as error:
            raise ConfigError(f"{self.path} cannot be used: {error}.") from None

    def row_reader(self, table: Table) -> ReadRows | None:
        if table.pixels is not None:
            return super().row_reader(table)
        images = np.asarray(load_numpy(self.path))
        return lambda indices: self.pictures(images[indices])
