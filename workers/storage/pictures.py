"""Reads the pictures of a source, through the cache if there is one, and knows which sample it is on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.inputs import stamp
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.decode import Encoded, eight_bits
from prefetch.workers.pixels.draft import Picture, Pictures
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import Source
from prefetch.workers.storage.cache import Cache
from prefetch.workers.storage.files import FileReader


class PictureReader:
    def __init__(self, source: Source, table: Table, recorder: Recorder) -> None:
        self.table, self.recorder = table, recorder
        self.cache: Cache | None = None  # set where decoded pixels are to be kept
        self.files = FileReader()
        self._upright = source.exif == "apply"
        self._reader = source.reader(table, recorder)
        self._origin = source.origin()
        self.are_files = table.root is not None
        self.are_stacked = not self.are_files and table.sizes is not None

    def describe(self, index: int) -> str:
        return self.table.path(index) if self.are_files else f"{self._origin}[{index}]"

    def at(self, stage: str, index: int) -> None:
        self.recorder.at(stage, self.describe(index), index)

    def stamp(self, index: int) -> object:
        """What changes when the sample does, beyond the source's own files."""
        if not self.are_files:
            return None
        path = self.table.path(index)
        # Release 0.1.0 misread some kinds of TIFF, so what it stored of them is made again.
        return (stamp(path), 2) if path.lower().endswith((".tif", ".tiff")) else stamp(path)

    def expect(self, indices: Array) -> None:
        if self.are_files and self.cache is None:
            self.files.expect(self.table.path(index) for index in indices.tolist())

    def pictures(self, indices: Array) -> Pictures:
        if self.are_stacked:
            return self._cached_stack(indices, self.cache) if self.cache and len(indices) else self._stack(indices)
        self.expect(indices)
        return [self._picture(index) for index in indices.tolist()]

    def encoded(self, index: int) -> Encoded:
        self.at("read", index)
        data = self._reader(np.array([index]))[0] if self._reader else self.files.read(self.table.path(index))
        self.recorder.at("decode")
        return Encoded.of(data, self._upright, self.recorder)

    def _picture(self, index: int) -> Picture:
        if self.cache is None:
            return self.encoded(index)
        self.at("read", index)
        return _CachedPicture(self, self.cache, index, self.stamp(index))

    def _read_stack(self, indices: Array) -> Array:
        assert self._reader
        return eight_bits(np.asarray(self._reader(indices)), self.recorder)

    def _stack(self, indices: Array) -> Array:
        self.recorder.at("read", self._origin)
        try:
            return self._read_stack(indices)
        except Exception:
            for index in indices.tolist():  # to find the sample at fault
                self.at("read", index)
                self._read_stack(np.array([index]))
            raise

    def _cached_stack(self, indices: Array, cache: Cache) -> Array:
        self.recorder.at("read", self._origin)
        found = {index: hit[0] for index in indices.tolist() if (hit := cache.get(index, 1, None))}
        if missing := sorted(set(indices.tolist()) - set(found)):
            for index, pixels in zip(missing, self._stack(np.array(missing)), strict=True):
                cache.put(index, 1, None, pixels)
                found[index] = pixels
        return np.stack([found[index] for index in indices.tolist()])


@dataclass
class _CachedPicture:
    """Opens its file only for what the cache lacks. Record 0 is the header, and 1 to 4 are the reductions."""

    samples: PictureReader
    cache: Cache
    index: int
    stamp: object

    def __post_init__(self) -> None:
        hit = self.cache.get(self.index, 0, self.stamp)
        header: Sequence[object] = hit[0] if hit else (self._encoded.size, self._encoded.reducible)
        if not hit:
            self.cache.put(self.index, 0, self.stamp, header)
        self.size: tuple[int, int]
        self.reducible: bool
        self.size, self.reducible = header  # type: ignore[assignment]

    @cached_property
    def _encoded(self) -> Encoded:
        return self.samples.encoded(self.index)

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        kind = reduction.bit_length()
        if hit := self.cache.get(self.index, kind, self.stamp):
            return np.asarray(hit[0])
        pixels = self._encoded.pixels(reduction)
        self.cache.put(self.index, kind, self.stamp, pixels)
        return pixels
