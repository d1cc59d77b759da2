"""The cache files of one stream. There is one for each purpose, such as decoded images or a map."""

import math
import os

from prefetch.config.streams import Stream
from prefetch.errors import SampleError
from prefetch.system.inputs import LINK, digest
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.reading.base import ENCODED_CACHE, MAIN_CACHE
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import source_of
from prefetch.workers.storage.cache import CacheFile, file_state
from prefetch.workers.storage.results import IS_RANDOM


class StreamCaches:
    def __init__(self, stream: Stream, index: StreamIndex, recorder: Recorder) -> None:
        self._stream, self._index, self._recorder = stream, index, recorder
        self._files: dict[str, CacheFile | None] = {}

    def get(self, purpose: str) -> CacheFile | None:
        """Within a mix, a purpose begins with its source's name and a slash."""
        if purpose not in self._files:
            self._files[purpose] = self._open(purpose)
        return self._files[purpose]

    def _open(self, purpose: str) -> CacheFile | None:
        settings, info, key = self._stream.cache, self._index.info, self._index.cache_key
        is_file_or_map = purpose.endswith(ENCODED_CACHE) or "map " in purpose
        may_hold_results = purpose.rpartition("/")[2] == MAIN_CACHE
        if not settings or (settings.holds == "encoded" and not is_file_or_map):
            return None
        if may_hold_results and info.freezes_draws:
            return None
        reads_old = info.adopts_old_results or not may_hold_results
        return open_cache(
            self._stream, self._index, digest(key, purpose) if purpose else key, self._recorder, reads_old
        )

    def end_shard(self) -> None:
        for file in filter(None, self._files.values()):
            file.end_shard()

    def require_stored(self) -> None:
        """Raises if the latest shard's samples could not be stored."""
        files = list(filter(None, self._files.values()))
        if trouble := next((file.trouble for file in files if file.trouble), ""):
            raise SampleError(trouble)
        if IS_RANDOM in self._recorder.warnings or (self._index.info.freezes_draws and not files):
            raise SampleError(IS_RANDOM)


def open_cache(stream: Stream, index: StreamIndex, key: str, recorder: Recorder, reads_old: bool = True) -> CacheFile:
    """All samples depend on where the source's links lead. Those in arrays also depend on the source's own files."""
    assert stream.cache
    pinned = index.read_in_place.stamps
    links = {path.removeprefix(LINK): target for path, target in pinned.items() if path.startswith(LINK)}
    has_arrays = any(table.root is None and not table.packs for table in index.table.parts or [index.table])
    states = [file_state(str(path)) for path in (*source_of(stream).files(), *pinned)] if has_arrays else []
    times = [state.ctime_ns for state in states if state]
    times += [os.lstat(link).st_mtime_ns for link in links if not link.startswith("/proc/")]  # its times mean nothing
    changed = max(times, default=0) if reads_old else math.inf
    return CacheFile(stream.cache, key, index.table.count, recorder, (states, list(links.values())), changed)
