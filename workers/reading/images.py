"""Opens encoded images, through the stream's caches if it has any. Pixels are decoded only when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.pixels.header import Declared, Header
from prefetch.workers.pixels.levels import StoredPicture
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.pixels.program import Picture, Rectangle
from prefetch.workers.reading.base import ENCODED_CACHE, Storage
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.files import GivenBytes, StoredFile
from prefetch.workers.storage.read_ahead import NeededFile

_MOST_REMEMBERED = 20_000  # images, of about a kilobyte each


def was_decoded_right(header: Header) -> bool:
    """Whether releases that wrote caches of format 1 decoded such a file as this one does."""
    return not header.has_alpha and not header.is_deep and header.format not in ("BMP", "PPM")


@dataclass(frozen=True, slots=True)
class _InPictureCache:
    """An image that the picture cache had, when its file had this stamp."""

    cache: PictureCache
    key: bytes
    stamp: object
    open_file: Callable[[], Encoded]
    size: tuple[int, int]
    orientation: int
    is_deep: bool
    declared: Declared
    most_reduction = 1

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        hit = self.cache.get(self.key, needed, counts_a_miss=False)
        return hit.pixels if hit else self.open_file().pixels(1, needed)


class ImageFiles:
    def __init__(self, source: BuiltInSource, storage: Storage, cache_purpose: str) -> None:
        self._source, self._storage, self._cache_purpose = source, storage, cache_purpose
        self.form = source.image_form(storage.form)
        self._in_memory: dict[int, _InPictureCache] = {}

    def _caches(self) -> tuple[CacheFile | None, CacheFile | None]:
        """For pixels and for files. Slow storage needs both, since each new size of a JPEG needs the file again."""
        pixels = self._storage.cache(self._cache_purpose)
        keeps_files = pixels is None or self._storage.ahead.is_slow
        return pixels, self._storage.cache(ENCODED_CACHE) if keeps_files else None

    def needed(self, index: int, file: StoredFile) -> NeededFile:
        caches = [cache for cache in self._caches() if cache]
        is_held = index in self._in_memory or any(cache.has(index) for cache in caches)
        return NeededFile(file, needs_stamp=bool(caches), needs_data=not is_held)

    def open(self, index: int, file: StoredFile) -> Picture:
        return self.form.picture(self.stored(index, file))

    def stored(self, index: int, file: StoredFile) -> StoredPicture:
        pixel_cache, file_cache = self._caches()
        stamp = self._storage.ahead.stamp(file) if pixel_cache or file_cache else None
        if pixel_cache:
            return _CachedImage(partial(self._encoded, index, file, stamp), pixel_cache, index, stamp)
        return self._encoded(index, file, stamp)

    def remembered(self, index: int, file: StoredFile) -> StoredPicture:
        """As `stored`, for a large file of which each tile needs little. It is not read and hashed again for a hit."""
        cache = self._storage.picture_cache
        if not (cache and cache.is_in_use) or self._caches()[0]:
            return self.stored(index, file)
        stamp, known = self._storage.ahead.stamp(file), self._in_memory.pop(index, None)
        if known and known.stamp == stamp and cache.has(known.key):
            self._in_memory[index] = known
            return known
        encoded = self._encoded(index, file, stamp)
        if stamp and len(self._in_memory) < _MOST_REMEMBERED and (key := encoded.key_if_cached()):
            facts = encoded.size, encoded.orientation, encoded.is_deep, encoded.declared
            reopen = partial(self._encoded, index, file, stamp)
            self._in_memory[index] = _InPictureCache(cache, key, stamp, reopen, *facts)
        return encoded

    def _encoded(self, index: int, file: StoredFile, stamp: object) -> Encoded:
        recorder = self._storage.recorder
        with recorder.working_on("read"):
            data = self._data(index, file, stamp)
        return Encoded.of(data, self._source.exif == "apply", recorder, self.form.alpha, self._storage.picture_cache)

    def _data(self, index: int, file: StoredFile, stamp: object) -> bytes:
        pixel_cache, file_cache = self._caches()
        if file_cache is None or isinstance(file, GivenBytes):
            return self._storage.ahead.read(file)
        if hit := file_cache.get(index, 0, stamp, counts=pixel_cache is None):
            return bytes(hit[0])
        data = self._storage.ahead.read(file)
        file_cache.put(index, 0, stamp, np.frombuffer(data, np.uint8))
        return data


class _CachedImage:
    """Opens its file only for what the cache lacks. Record 0 is the header, and 1 to 4 are the reductions."""

    def __init__(self, open_file: Callable[[], Encoded], cache: CacheFile, index: int, stamp: object) -> None:
        self._open_file, self._cache, self._index, self._stamp = open_file, cache, index, stamp
        hit = cache.get(index, 0, stamp)
        record: tuple[Any, ...] = hit[0] if hit else ()
        if len(record) == 2 and record[1]:  # format 1 has only the size, and whether it is a JPEG that is upright
            record = (record[0], 8, 1, True, False)
        if len(record) < 5:
            encoded = self._encoded
            record = encoded.size, encoded.most_reduction, encoded.orientation, was_decoded_right(encoded.header)
            record += (encoded.is_deep, *encoded.declared)
            cache.put(index, 0, stamp, record)
        self.size, self.most_reduction, self.orientation, self._was_decoded_right, self.is_deep = record[:5]
        self.declared = Declared(*record[5:])

    @cached_property
    def _encoded(self) -> Encoded:
        return self._open_file()

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        kind = reduction.bit_length()
        if hit := self._cache.get(self._index, kind, self._stamp, was_right=lambda pixels: self._was_decoded_right):
            return np.asarray(hit[0])
        pixels = np.ascontiguousarray(self._encoded.pixels(reduction))
        self._cache.put(self._index, kind, self._stamp, pixels)
        return pixels
