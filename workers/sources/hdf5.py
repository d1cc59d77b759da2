"""Arrays in an HDF5 file, read in place."""

import math
import os
from typing import Any

import numpy as np

from prefetch.arrays import Array
from prefetch.errors import ConfigError
from prefetch.workers.journal import Journal
from prefetch.workers.sources.arrays import KeyedArrays
from prefetch.workers.sources.base import Reader
from prefetch.workers.table import Table

_CHUNK_CACHE = 32 << 20
_WASTEFUL = 8  # images in a compressed chunk


class Hdf5Source(KeyedArrays, frozen=True, tag="hdf5"):
    def _open(self) -> Any:
        import h5py

        self.path.stat()  # for a plainer error than HDF5's
        try:
            # Some file systems have no locks. A rewrite is caught by the file's size and time instead.
            return h5py.File(self.path, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE)
        except OSError as error:
            raise ConfigError(f"{self.path} cannot be opened as HDF5: {error}") from None

    def scan(self, journal: Journal) -> Table:
        with self._open() as file:
            arrays: dict[str, Any] = {}
            file.visit_links(lambda key: arrays.update({key: item} if hasattr(item := file.get(key), "dtype") else {}))
            images = self.array(arrays, self.images, "images")
            encoded = images.ndim == 1 and images.dtype.kind in "OSV"
            sizes = None if encoded else self.picture_sizes(images)
            self._check_storage(images, journal)
            return Table(len(images), sizes=sizes, **self.table_columns(arrays, len(images)))

    def _check_storage(self, images: Any, journal: Journal) -> None:
        for part in images.virtual_sources() if images.is_virtual else []:
            if part.file_name != "." and not (self.path.parent / part.file_name).exists():
                raise ConfigError(f"{self.path}: {self.images} draws on {part.file_name}, which is missing.")
        if images.compression and images.chunks[0] >= _WASTEFUL:
            journal.note(
                f"{self.path}: {self.images} is compressed with {images.chunks[0]} images a chunk, so reading one "
                f"at random unpacks them all. Rewrite it with chunks={(1, *images.shape[1:])}, or add a cache."
            )

    def reader(self, table: Table, journal: Journal) -> Reader:
        images = self._open()[self.images]
        if table.sizes is None:
            return lambda indices: [bytes(images[index]) for index in indices.tolist()]
        # A link may lead into another file, and space that was never written has no offset.
        offset = images.id.get_offset() if os.path.samefile(images.file.filename, self.path) else None
        if offset is not None and images.id.get_storage_size() == math.prod(images.shape) * images.dtype.itemsize:
            mapped = np.asarray(np.memmap(self.path, images.dtype, "r", offset, images.shape))
            return lambda indices: self.pictures(mapped[indices])

        def read(indices: Array) -> Array:
            rows = np.empty((len(indices), *images.shape[1:]), images.dtype)
            for row in np.argsort(indices).tolist():  # in the file's order, so that a chunk is unpacked once
                rows[row] = images[indices[row]]
            return self.pictures(rows)

        return read
