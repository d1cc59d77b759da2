"""Reads images that are stored as rows of one array. They come as a whole stack, through the cache if there is one."""

from functools import cached_property

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleFailure, SampleRef
from prefetch.workers.pixels.draft import Pictures
from prefetch.workers.reading.base import MAIN_CACHE, Storage
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.files import CompressedRows, ReadRows

_PIXELS = 1  # the kind of their records


class ImageArray:
    def __init__(self, source: BuiltInSource, read_rows: ReadRows, first_used: Array, storage: Storage) -> None:
        self._read_rows, self._first_used, self._storage = read_rows, first_used, storage
        self._origin, self._form = source.origin(), source.image_form(storage.form)
        self._opened_as = read_rows.identity() if isinstance(read_rows, CompressedRows) else None

    @cached_property
    def has_alpha(self) -> bool:
        return bool(np.asarray(self._read_rows(self._first_used)).shape[-1] == 4)

    def read(self, indices: Array) -> Pictures:
        """(N, H, W, C) levels, unless the images differ in their form."""
        if not len(indices):
            return np.empty((*np.shape(self._read_rows(indices))[:3], 1), np.uint8)
        stored = self._stored(indices)
        with self._storage.recorder.working_on("decode", SampleRef(None, self._origin)):
            levels = self._form.levels(self._form.without_alpha(stored))
            if (
                self._form.rounds
                and not self._form.keeps_stored
                and levels.dtype != np.uint8
                and levels.shape[3] in (1, 3)
            ):
                return list(map(self._form.decoded, stored))  # only those with missing pixels stay deep
            return levels

    def _stored(self, indices: Array) -> Array:
        cache = self._storage.cache(MAIN_CACHE)
        if cache is None:
            return self._through_picture_cache(indices)
        hits = {index: cache.get(index, _PIXELS, None, was_right=self._was_read_right) for index in indices.tolist()}
        found = {index: hit[0] for index, hit in hits.items() if hit}
        if missing := sorted(hits.keys() - found.keys()):
            for index, pixels in zip(missing, self._uncached(np.array(missing)), strict=True):
                cache.put(index, _PIXELS, None, pixels)
                found[index] = pixels
        return np.stack([found[index] for index in indices.tolist()])

    def _through_picture_cache(self, indices: Array) -> Array:
        cache, rows, recorder = self._storage.picture_cache, self._read_rows, self._storage.recorder
        is_wanted = cache and cache.is_in_use
        if not (cache and is_wanted and isinstance(rows, CompressedRows) and rows.identity() == self._opened_as):
            return self._uncached(indices)
        keys = {index: cache.key(self._opened_as, "row", index) for index in indices.tolist()}
        with recorder.working_on("decode"):
            found = {index: hit.pixels for index, key in keys.items() if (hit := cache.get(key))}
        if missing := sorted(keys.keys() - found.keys()):
            found |= zip(missing, self._uncached(np.array(missing)), strict=True)
            is_sound = not recorder.times_warned and rows.identity() == self._opened_as
            for index in missing:
                if cache.has_room(found[index].nbytes) and is_sound:
                    cache.put(keys[index], found[index])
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
        with recorder.working_on("decode" if self._opened_as else "read", blamed):
            return np.asarray(self._read_rows(indices))
