"""Arrays in an HDF5 file, read in place."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.settings import AnyPath
from prefetch.workers.faults import BadSampleError
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.arrays import KeyedArrays
from prefetch.workers.sources.hdf5_storage import check_storage, load_filters, open_hdf5
from prefetch.workers.storage.files import CompressedRows, ReadRows

_WASTEFUL = 8  # images in a compressed chunk


def _is_compressed(dataset: Any) -> bool:
    return bool(dataset.id.get_create_plist().get_nfilters())


class Hdf5(KeyedArrays, frozen=True, tag="hdf5"):
    """An HDF5 file of images, or of encoded images."""

    path: AnyPath

    def scan(self, scan_log: ScanLog) -> Table:
        with open_hdf5(self.path) as file:
            arrays: dict[str, Any] = {}
            file.visit_links(lambda key: arrays.update({key: item} if hasattr(item := file.get(key), "dtype") else {}))
            gaps = {}
            for key in filter(None, (self.images, self.labels, self.names, self.ids, *self.extras)):
                key, link = key.lstrip("/"), file.get(key, getlink=True)
                if key in arrays:
                    gaps[key] = check_storage(arrays[key], scan_log)
                elif hasattr(link, "filename"):
                    raise ConfigError(f"{self.path}: {key} links to {link.filename}, which is missing or cut short.")
            images = self.array(arrays, self.images, "images")
            encoded = images.ndim == 1 and images.dtype.kind in "OSV"
            sizes = None if encoded else self.picture_sizes(images)
            if images.chunks and images.chunks[0] >= _WASTEFUL and _is_compressed(images):
                scan_log.notes.append(
                    f"{self.path}: {self.images} is compressed with {images.chunks[0]} images a chunk, so reading one "
                    f"at random unpacks them all. Rewrite it with chunks={(1, *images.shape[1:])}, or add a cache."
                )
            columns = self.table_columns(arrays, len(images))
            unwritten = np.zeros(len(images), bool)
            for key, rows in gaps.items():
                if rows.any():
                    scan_log.count(
                        "rows that were never written, which are bad samples", f"{self.path}: {key}", int(rows.sum())
                    )
                    unwritten |= rows  # of a column that lies on its side, the one row counts for all
            return Table(len(images), sizes=sizes, unwritten=unwritten if unwritten.any() else None, **columns)

    def row_reader(self, table: Table) -> ReadRows:
        read, unwritten = self._reader(table), table.unwritten
        if unwritten is None:
            return read

        def read_written(indices: Array) -> Any:
            if unwritten[indices].any():
                raise BadSampleError("it was never written to the file, in whole or in part")
            return read(indices)

        return read_written

    def _reader(self, table: Table) -> ReadRows:
        images = open_hdf5(self.path)[self.images]
        if images.is_virtual or _is_compressed(images):
            load_filters()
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

        if not _is_compressed(images):
            return read
        form = [images.name, self.layout, self.channels]
        return CompressedRows(read, Path(images.file.filename), str(form))
