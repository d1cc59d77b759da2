"""Caches what the user's code makes of a sample, but only while making it again would give the same.

A result is not stored if the code drew a random number for it. Otherwise the paths that the code read or looked for
are stored beside it, and their states become part of its stamp.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from prefetch.shard.sample import Sample
from prefetch.system.tracing import Trace, traced
from prefetch.system.url_secrets import has_secret
from prefetch.system.user_code import with_torch_seeded
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile, FileState, file_state
from prefetch.workers.storage.randomness import global_draws

IS_RANDOM = (
    "Your code draws random numbers, so its results are not cached. To cache the rest, move the random part into the "
    "transforms, after any materialize. Draws that are the same in every epoch can use np.random.default_rng(index)."
)

_PATHS = 2  # the kind of that record


class Result(NamedTuple):
    value: Any
    is_random: bool
    inputs: dict[str, FileState | None]
    began: int  # nanoseconds since 1970

    @classmethod
    def of(cls, make: Callable[[], Any], recorder: Recorder) -> "Result":
        def watched() -> Result:
            began = time.time_ns()
            with global_draws() as drawn, traced(recorder.progress) as trace:
                value = make()
            return cls(value, any(drawn), {path: file_state(path) for path in _paths_in(trace)}, began)

        result = with_torch_seeded(watched)
        if result.is_random and IS_RANDOM not in recorder.warnings:
            return watched()  # the draws may have been those of the dataset's factory, or of an import
        return result

    @property
    def _read_a_changing_file(self) -> bool:
        return any(state and self.began < state.ctime_ns <= time.time_ns() for state in self.inputs.values())

    def store_in(self, cache: CacheFile, index: int, stamp: object) -> None:
        if self.is_random:
            cache.recorder.warn(IS_RANDOM)
        elif _has_no_secret(self.value) and not self._read_a_changing_file:
            if list(self.inputs) != _stored_paths(cache, index):
                cache.put(index, _PATHS, None, list(self.inputs))
            cache.put(index, 0, _with_inputs(stamp, list(self.inputs.values())), self.value)


def _has_no_secret(value: object) -> bool:
    """Whether a cache may hold it. A signed URL's token must not be stored, and soon expires."""
    given = (value.image, value.name, value.id, *value.maps.values()) if isinstance(value, Sample) else ()
    return not any(isinstance(text, str) and has_secret(text) for text in given)


def _paths_in(trace: Trace) -> list[str]:
    return sorted({*trace.read, *trace.absent, *trace.stamps} - trace.written)


def _stored_paths(cache: CacheFile, index: int) -> list[str]:
    hit = cache.get(index, _PATHS, None, counts=False)
    return hit[0] if hit else []


def _with_inputs(stamp: object, states: list[FileState | None]) -> object:
    return (stamp, states) if states else stamp


def cached_result(
    cache: CacheFile,
    index: int,
    stamp: object,
    make: Callable[[], Any],
    writable: bool = False,
    was_right: Callable[[Any], bool] = lambda value: True,
    is_current: Callable[[Any], bool] = lambda value: True,
) -> Any:
    states = [file_state(path) for path in _stored_paths(cache, index)]
    hit = cache.get(index, 0, _with_inputs(stamp, states), writable, was_right=was_right)
    if hit and is_current(hit[0]):
        return hit[0]
    result = Result.of(make, cache.recorder)
    if is_current(result.value):
        result.store_in(cache, index, stamp)
    return result.value
