"""Reads the pictures of a source, through the cache if there is one."""

import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.system.url_secrets import public_name
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.alpha import Background
from prefetch.workers.pixels.decode import Encoded, Header, delivered, read_header
from prefetch.workers.pixels.draft import Pictures
from prefetch.workers.pixels.program import Picture
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile, file_state
from prefetch.workers.storage.files import Job, ReadAhead, Reader, current_stamp, read_file
from prefetch.workers.storage.packs import PackReader


def _state(path: str) -> object:
    return current_stamp(path) if is_url(path) else file_state(path)


def _was_read_right(header: Header) -> bool:
    """Whether releases that wrote caches of format 1 decoded such a file as this one does."""
    return not header.has_alpha and header.format not in ("BMP", "PPM")


class PictureReader:
    def __init__(
        self,
        table: Table,
        origin: str,
        reader: Reader | None,
        upright: bool,
        background: Background,
        recorder: Recorder,
        caches: Callable[[bool], CacheFile | None],
    ) -> None:
        """`origin` is what messages call the source. `caches` opens the file for decoded pixels, or else for files."""
        self.table, self.upright, self.recorder, self._caches = table, upright, recorder, caches
        self.background = background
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

    def fetch_file(self, path: str) -> bytes:
        """From its storage, and not through what is read ahead."""
        return read_file(path, self.table.version(path) if is_url(path) else None)

    def read_file(self, path: str) -> bytes:
        return self.ahead.get(self.fetch_file, path)

    def _listed_stamp(self, path: str) -> object:
        return self.table.version(path) if is_url(path) else None

    def file_stamp(self, path: str) -> object:
        return self._listed_stamp(path) or self.ahead.get(_state, path)

    def stamp(self, index: int) -> object:
        """What changes when the sample does, beyond the source's own files."""
        if self.packs and (packs := self.table.packs):
            number, start, _ = packs.span(index)
            return self.packs.state(number), packs.files[number].group, start
        if not self.are_files:
            return None
        own = self.file_stamp(path := self.table.path(index))
        # Release 0.1.0 misread some kinds of TIFF, so what it stored of them is made again.
        return (own, 2) if path.lower().endswith((".tif", ".tiff")) else own

    def jobs(self, path: str, is_stamped: bool, is_held: bool) -> Iterator[Job]:
        """What will wait for storage when a file is used."""
        if is_stamped and not self._listed_stamp(path):
            yield _state, path
        if not is_held:
            yield self.fetch_file, path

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
        return self.packs.read(index) if self.packs else self.fetch_file(self.table.path(index))

    def header(self, index: int) -> Header:
        """Any thread may call it."""
        is_local = self.are_files and not is_url(self.table.path(index))
        with open(self.table.path(index), "rb") if is_local else io.BytesIO(self.fetch(index)) as file:
            return read_header(file, self.upright)

    def was_read_right(self, index: int) -> bool:
        """Whether a cache of format 1 may serve the sample. No, where finding out would mean reading it whole."""
        if self.are_stacked:
            return not self._stacks_have_alpha
        is_local_file = self.are_files and not is_url(self.table.path(index))
        return is_local_file and _was_read_right(self.header(index))

    @cached_property
    def _stacks_have_alpha(self) -> bool:
        assert self._reader
        return bool(np.asarray(self._reader(self.table.used()[:1])).shape[-1] == 4)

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
        return Encoded.of(data, self.upright, self.recorder, self.background)

    def picture(self, index: int, source: str | bytes | None = None) -> Picture:
        if self.cache is None and self._file_cache is None:
            return self.encoded(index, source)
        self.at("read", index)
        if isinstance(source, bytes):
            seal: object = zlib.crc32(source)
        else:
            seal = (public_name(source), self.file_stamp(source)) if source else self.stamp(index)
        if self.cache is None:
            return self.encoded(index, source, (seal,))
        return _CachedPicture(partial(self.encoded, index, source, (seal,)), self.cache, index, seal)

    def _read_stack(self, indices: Array) -> Array:
        assert self._reader
        return delivered(np.asarray(self._reader(indices)), self.background, self.recorder)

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

        def was_right(pixels: Array) -> bool:
            return not self._stacks_have_alpha and bool(pixels.any())  # unwritten chunks of HDF5 were read as black

        hits = {index: cache.get(index, 1, None, was_right=was_right) for index in indices.tolist()}
        found = {index: hit[0] for index, hit in hits.items() if hit}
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
        record: tuple[Any, ...] = hit[0] if hit else ()
        if len(record) == 2 and record[1]:  # format 1 has only the size, and whether it is a JPEG that is not turned
            record = (*record, 1, True)
        if len(record) < 4:
            encoded = self._encoded
            record = encoded.size, encoded.reducible, encoded.orientation, _was_read_right(encoded.header)
            self.cache.put(self.index, 0, self.stamp, record)
        self.size: tuple[int, int] = record[0]
        self.reducible: bool = record[1]
        self.orientation: int = record[2]
        self._was_read_right: bool = record[3]

    @cached_property
    def _encoded(self) -> Encoded:
        return self.open()

    def pixels(self, reduction: int = 1, rows: int | None = None) -> Array:
        kind = reduction.bit_length()
        if hit := self.cache.get(self.index, kind, self.stamp, was_right=lambda pixels: self._was_read_right):
            return np.asarray(hit[0])
        pixels = self._encoded.pixels(reduction)
        self.cache.put(self.index, kind, self.stamp, pixels)
        return pixels
