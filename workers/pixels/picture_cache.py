"""A stream's use of the picture cache, which keeps what decoders gave so that later epochs need not decode.

A key is a hash of the file's content and of how it was decoded, so a changed file is another picture. The cache holds
nothing but decoders' output, and a hit gives the bytes of a miss. What it has stays: under a shuffle, a cache that
holds a third of the set then hits a third of the time, where one that made room for newcomers would hardly ever hit.
"""

import sys
import time
from collections import defaultdict
from contextlib import suppress

import cv2
import imagecodecs
import PIL
import simplejpeg  # type: ignore[import-untyped]
import xxhash

from prefetch.config.sections import PictureCacheGb
from prefetch.ipc.keeper_connection import KeeperConnection, allowance, connect_to_keeper
from prefetch.ipc.picture_store import SLACK, PictureStore, StoredPicture
from prefetch.system.arrays import Array
from prefetch.system.meter import STAGES
from prefetch.system.resources import available_memory
from prefetch.version import VERSION
from prefetch.workers.pixels.program import Rectangle
from prefetch.workers.recorder import Recorder

_USEFUL_SHARE = 0.05  # of the set that has to fit, and of a sample's time that decoding has to take
_HEADROOM = 0.95  # of what memory allows, so that the keeper need not shrink it at each small change
_LOOK_EVERY = 0.25  # seconds between two looks at the keeper and the free memory

# Jobs in other environments share the cache, and their libraries may give other pixels.
_DECODERS = str([VERSION, *(library.__version__ for library in (cv2, imagecodecs, PIL, simplejpeg))])


class PictureCache:
    def __init__(self, recorder: Recorder, setting: PictureCacheGb = 0, samples: int = 0, data_name: str = "") -> None:
        """`samples` is the size of the set, and `data_name` tells it from other sets. By default it is switched off."""
        self._recorder, self._samples = recorder, samples
        self._setting: PictureCacheGb = setting if sys.platform == "linux" else 0
        self._group = xxhash.xxh32_intdigest(data_name.encode(errors="replace"))
        self._keeper: KeeperConnection | None = None
        self._store: PictureStore | None = None  # while a shard may use it
        self._may_fill = False
        self._looked_at = self._measured_at = -_LOOK_EVERY
        self._size = self._limit = 0  # bytes, as last seen
        self._totals: defaultdict[str, float] = defaultdict(float)  # of the shards so far

    def begin_shard(self, may_read: bool, may_fill: bool, is_needed: bool) -> None:
        """`is_needed` tells whether training waits for this stream, and will read it again."""
        if self._keeper:
            self._keeper.listen()
        if may_read and self._setting and not self._is_connected and time.monotonic() > self._looked_at + _LOOK_EVERY:
            self._connect(may_start=False)
        self._store = self._keeper.store if self._keeper and may_read else None
        self._may_fill = bool(may_read and may_fill and self._setting) and (self._setting != "auto" or is_needed)

    def end_shard(self) -> None:
        for name, figure in self._recorder.figures().items():
            self._totals[name] += figure
        self._recorder.counts["pictures.set_bytes"] = self._recorder.counts["samples"] * self._set_bytes(0)

    @property
    def is_in_use(self) -> bool:
        """If not, a file need not be hashed."""
        return self._may_fill or self._store is not None

    def key(self, content: bytes, *how: object) -> bytes:
        digest = xxhash.xxh3_128(content)
        digest.update(f"{len(content)} {how} {_DECODERS}".encode(errors="backslashreplace"))
        return digest.digest()

    def has(self, key: bytes) -> bool:
        return self._store is not None and self._store.has(key)

    def get(self, key: bytes, needed: Rectangle | None = None, counts_a_miss: bool = True) -> StoredPicture | None:
        """Only the `needed` part of the picture is sure to be set."""
        part = (slice(*needed[1::2]), slice(*needed[::2])) if needed else ()
        hit = self._store.get(key, *part) if self._store else None
        self._recorder.counts["pictures.hits" if hit else "pictures.misses"] += bool(hit) or counts_a_miss
        self._recorder.counts["pictures.bytes"] += hit.pixels.nbytes if hit else 0
        return hit

    def has_room(self, size: int) -> bool:
        """Whether a picture of so many bytes, which `get` has just missed, would be kept."""
        self._recorder.counts["pictures.bytes"] += size
        if not self._may_fill or (self._setting == "auto" and not self._is_decoding_costly()):
            return False
        if time.monotonic() > self._measured_at + _LOOK_EVERY:
            self._measure()
        is_useful = self._setting != "auto" or self._limit >= _USEFUL_SHARE * self._set_bytes(size)
        if not is_useful or self._size + size + SLACK > self._limit:
            self._recorder.counts["pictures.refused"] += 1
            return False
        if not self._is_connected:
            self._connect(may_start=True)
            self._may_fill = self._store is not None
        return self._store is not None

    def put(self, key: bytes, pixels: Array, note: bytes = b"") -> None:
        """For (H, W, C) pixels for which it `has_room`."""
        assert self._store
        with suppress(OSError):  # memory has run out after all
            self._size = self._store.put(key, StoredPicture(pixels, note), self._group, self._limit)

    @property
    def _is_connected(self) -> bool:
        return self._keeper is not None and not self._keeper.has_ended

    def _connect(self, may_start: bool) -> None:
        self._keeper = connect_to_keeper(self._setting, may_start, self._recorder.progress.still_working)
        self._store, self._looked_at = self._keeper.store if self._keeper else None, time.monotonic()

    def _measure(self) -> None:
        self._size, self._measured_at = self._store.size() if self._store else 0, time.monotonic()
        self._limit = allowance(self._setting, int(_HEADROOM * (available_memory() + self._size)))

    def _set_bytes(self, picture_bytes: int) -> float:
        """An estimate for the whole set, from the pictures so far or else from this one."""
        lookups = self._totals["pictures.hits"] + self._totals["pictures.misses"]
        return self._samples * (self._totals["pictures.bytes"] / lookups if lookups else picture_bytes)

    def _is_decoding_costly(self) -> bool:
        totals = self._totals
        if not totals["pictures.misses"] or not totals["samples"]:
            return True
        seconds_a_sample = sum(totals[f"seconds.{stage}"] for stage in STAGES) / totals["samples"]
        return totals["seconds.decode"] / totals["pictures.misses"] >= _USEFUL_SHARE * seconds_a_sample
