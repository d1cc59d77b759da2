"""Reads the pictures of a source, through the cache if there is one."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.inputs import stamp
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.decode import Encoded, eight_bits
from prefetch.workers.pixels.draft import Pictures
from prefetch.workers.pixels.program import Picture
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.files import FileReader, Reader


class PictureReader:
    def __init__(
        self,
        table: Table,
        origin: str,
        reader: Reader | None,
        upright: bool,
        recorder: Recorder,
        cache: Callable[[], CacheFile | None],
    ) -> None:
        """`origin` is what messages call the source. `cache` opens the file that keeps decoded pixels."""
        self.table, self.upright, self.recorder, self._open_cache = table, upright, recorder, cache
        self.files = FileReader()
        self.paths: dict[int, str] = {}  # that the user's dataset has given for this shard
        self._origin, self._reader = origin, reader
        self.are_files = table.root is not None
        self.are_stacked = not self.are_files and table.sizes is not None

    @property
    def cache(self) -> CacheFile | None:
        return self._open_cache()

    def describe(self, index: int) -> str:
        if self.are_files:
            return self.table.path(index)
        return (self.paths.get(index) if self.paths else None) or f"{self._origin}[{index}]"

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
            self.files.expect(self.table.path(index) for index in dict.fromkeys(indices.tolist()))

    def pictures(self, indices: Array) -> Pictures:
        if self.are_stacked:
            return self._cached_stack(indices, self.cache) if self.cache and len(indices) else self._stack(indices)
        self.expect(indices)
        return list(map(cache(self.picture), indices.tolist()))  # copies of a sample are one picture

    def encoded(self, index: int, source: str | bytes | None = None) -> Encoded:
        """`source` is a path or a file's bytes, and by default the table's."""
        self.at("read", index)
        if source is None:
            source = self._reader(np.array([index]))[0] if self._reader else self.table.path(index)
        data = self.files.read(source) if isinstance(source, str) else source
        self.recorder.at("decode")
        return Encoded.of(data, self.upright, self.recorder)

    def picture(self, index: int, source: str | bytes | None = None) -> Picture:
        if self.cache is None:
            return self.encoded(index, source)
        self.at("read", index)
        seal = (
            self.stamp(index)
            if source is None
            else (source, stamp(source))
            if isinstance(source, str)
            else zlib.crc32(source)
        )
        return _CachedPicture(partial(self.encoded, index, source), self.cache, index, seal)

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

    def _cached_stack(self, indices: Array, cache: CacheFile) -> Array:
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

    open: Callable[[], Encoded]
    cache: CacheFile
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
        return self.open()

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        kind = reduction.bit_length()
        if hit := self.cache.get(self.index, kind, self.stamp):
            return np.asarray(hit[0])
        pixels = self._encoded.pixels(reduction)
        self.cache.put(self.index, kind, self.stamp, pixels)
        return pixels
