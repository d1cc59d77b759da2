"""Reads images that are stored as rows of one array. They come as a whole stack, through the cache if there is one."""

from functools import cached_property

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleFailure, SampleRef
from prefetch.workers.pixels.decode import delivered
from prefetch.workers.reading.base import MAIN_CACHE, Storage
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.files import ReadRows

_PIXELS = 1  # the kind of their records


class ImageArray:
    def __init__(self, source: BuiltInSource, read_rows: ReadRows, first_used: Array, storage: Storage) -> None:
        self._source, self._read_rows, self._first_used, self._storage = source, read_rows, first_used, storage
        self._origin = source.origin()

    @cached_property
    def has_alpha(self) -> bool:
        return bool(np.asarray(self._read_rows(self._first_used)).shape[-1] == 4)

    def read(self, indices: Array) -> Array:
        """(N, H, W, C) uint8."""
        cache = self._storage.cache(MAIN_CACHE)
        if cache is None or not len(indices):
            return self._uncached(indices)
        hits = {index: cache.get(index, _PIXELS, None, was_right=self._was_read_right) for index in indices.tolist()}
        found = {index: hit[0] for index, hit in hits.items() if hit}
        if missing := sorted(hits.keys() - found.keys()):
            for index, pixels in zip(missing, self._uncached(np.array(missing)), strict=True):
                cache.put(index, _PIXELS, None, pixels)
                found[index] = pixels
        return np.stack([found[index] for index in indices.tolist()])

    def _was_read_right(self, pixels: Array) -> bool:
        """Of a record of format 1. Alpha was dropped, and unwritten chunks of HDF5 were read as black."""
        return not self.has_alpha and bool(pixels.any())

    def _uncached(self, indices: Array) -> Array:
        try:
            return self._rows(indices, SampleRef(None, self._origin))
        except SampleFailure:
            for index in indices.tolist():  # to find the sample at fault
                self._rows(np.array([index]), SampleRef(index, f"{self._origin}[{index}]"))
            raise

    def _rows(self, indices: Array, blamed: SampleRef) -> Array:
        recorder = self._storage.recorder
        with recorder.working_on("read", blamed):
            return delivered(np.asarray(self._read_rows(indices)), self._source.alpha, recorder)
