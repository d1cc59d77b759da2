"""Reads the pictures of a source, through the cache if there is one."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp, stamp
from prefetch.system.object_storage import is_url
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.decode import Encoded, eight_bits
from prefetch.workers.pixels.draft import Pictures
from prefetch.workers.pixels.program import Picture
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.files import Job, ReadAhead, Reader, read_file
from prefetch.workers.storage.packs import PackReader


class PictureReader:
    def __init__(
        self,
        table: Table,
        origin: str,
        reader: Reader | None,
        upright: bool,
        recorder: Recorder,
        caches: Callable[[bool], CacheFile | None],
    ) -> None:
        """`origin` is what messages call the source. `caches` opens the file for decoded pixels, or else for files."""
        self.table, self.upright, self.recorder, self._caches = table, upright, recorder, caches
        self.ahead = ReadAhead()
        self.first = 0  # the place of its first sample in a mix
        self.paths: dict[int, str] = {}  # that the user's dataset has given for this shard
        self.packs = PackReader(table.packs, recorder.progress) if table.packs else None
        self._origin, self._reader = origin, reader
        self.are_files = table.root is not None
        self.are_stacked = not self.are_files and not table.parts and table.sizes is not None

    @property
    def cache(self) -> CacheFile | None:
        return self._caches(True)

    @property
    def _file_cache(self) -> CacheFile | None:
        """Beside decoded pixels it serves slow storage, since each new reduction of a JPEG needs the file again."""
        return self._caches(False) if self.ahead.is_slow or self.cache is None else None

    def describe(self, index: int) -> str:
        if self.are_files or self.packs:
            return self.table.describe(index)
        return (self.paths.get(index) if self.paths else None) or f"{self._origin}[{index}]"

    def at(self, stage: str, index: int) -> None:
        self.recorder.at(stage, self.describe(index), index + self.first if self.first else index)

    def _read_file(self, path: str) -> bytes:
        return read_file(path, self.table.version(path) if is_url(path) else None)

    def read_file(self, path: str) -> bytes:
        return self.ahead.get(self._read_file, path)

    def file_stamp(self, path: str) -> Stamp:
        return self.table.version(path) if is_url(path) else self.ahead.get(stamp, path)

    def stamp(self, index: int) -> object:
        """What changes when the sample does, beyond the source's own files."""
        if packs := self.table.packs:
            number, start, _ = packs.span(index)
            return packs.files[number].stamp, packs.files[number].group, start
        if not self.are_files:
            return None
        own = self.file_stamp(path := self.table.path(index))
        # Release 0.1.0 misread some kinds of TIFF, so what it stored of them is made again.
        return (own, 2) if path.lower().endswith((".tif", ".tiff")) else own

    def jobs(self, path: str, is_stamped: bool, is_held: bool) -> Iterator[Job]:
        """What will wait for storage when a file is used."""
        if is_stamped and not is_url(path):
            yield stamp, path
        if not is_held:
            yield self._read_file, path

    def jobs_for(self, index: int, is_held: bool | None = None, path: str | None = None) -> Iterator[Job]:
        """`is_held` says whether a cache of later results has the sample, if there is such a cache."""
        caches = list(filter(None, (self.cache, self._file_cache)))
        is_stamped, is_held = bool(caches) or is_held is not None, is_held or any(one.has(index) for one in caches)
        if path or self.are_files:
            yield from self.jobs(path or self.table.path(index), is_stamped, is_held)
        elif self.packs and not is_held:
            yield self.packs.read, index

    def pictures(self, indices: Array) -> Pictures:
        if self.are_stacked:
            return self._cached_stack(indices, self.cache) if self.cache and len(indices) else self._stack(indices)
        return list(map(cache(self.picture), indices.tolist()))  # copies of a sample are one picture

    def fetch(self, index: int) -> bytes:
        """The sample's file, from its storage. Any thread may call it."""
        if self._reader:
            return bytes(self._reader(np.array([index]))[0])
        return self.packs.read(index) if self.packs else self._read_file(self.table.path(index))

    def _data(self, index: int, path: str | None) -> bytes:
        if path or self.are_files:
            return self.read_file(path or self.table.path(index))
        return self.ahead.get(self.packs.read, index) if self.packs else self.fetch(index)

    def encoded(self, index: int, source: str | bytes | None = None, seal: tuple[object] | None = None) -> Encoded:
        """`source` is a path or a file's bytes, and by default the table's. With a `seal` the file may be cached."""
        self.at("read", index)
        files = self._file_cache if seal else None
        if isinstance(source, bytes):
            data = source
        elif files and seal and (hit := files.get(index, 0, seal[0], counts=self.cache is None)):
            data = hit[0].tobytes()
        else:
            data = self._data(index, source)
            if files and seal:
                files.put(index, 0, seal[0], np.frombuffer(data, np.uint8))
        self.recorder.at("decode")
        return Encoded.of(data, self.upright, self.recorder)

    def picture(self, index: int, source: str | bytes | None = None) -> Picture:
        if self.cache is None and self._file_cache is None:
            return self.encoded(index, source)
        self.at("read", index)
        if isinstance(source, bytes):
            seal: object = zlib.crc32(source)
        else:
            seal = (source, self.file_stamp(source)) if source else self.stamp(index)
        if self.cache is None:
            return self.encoded(index, source, (seal,))
        return _CachedPicture(partial(self.encoded, index, source, (seal,)), self.cache, index, seal)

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
