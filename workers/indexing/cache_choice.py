"""Chooses the cache file for results of the user's own code, which its settings alone do not identify.

The first run stores a claim in the file: the working folder, the inputs that the code read, and its libraries. A later
run in which they differ passes on to a file named after the difference.
"""

import sys
import time
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import psutil

from prefetch.config.streams import Stream
from prefetch.ipc import serialize
from prefetch.system.inputs import Inputs, Surroundings, digest
from prefetch.system.tracing import is_installed, traced
from prefetch.workers.index.bounded_folder import home
from prefetch.workers.indexing.build import StreamIndex, cached_code
from prefetch.workers.indexing.libraries import library_versions, version_of
from prefetch.workers.indexing.stream_caches import open_cache
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.reading.base import Storage
from prefetch.workers.reading.materialized import MaterializedReader
from prefetch.workers.reading.opening import open_stream
from prefetch.workers.reading.sample_record import is_current
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.randomness import generator_states, signs_of_chance
from prefetch.workers.storage.results import IS_RANDOM, Result
from prefetch.workers.transforms.chain import before_materialize

_SAMPLES, _SECONDS = 24, 3.0  # the most that a trial takes
_REPEATS_OF_A_DATASET, _REPEATS_OF_AN_OBJECT, _REPEATS_OF_A_SUSPECT = 2, 24, 400
_OTHER_SEED = 1 << 40  # no sample's own
_COMPARED = 8


class _Claim(NamedTuple):
    """The cache stores it as a plain tuple. Format 1 had the first three fields."""

    folder: str  # empty if none of the user's code runs
    inputs: tuple[dict, dict, dict]  # type: ignore[type-arg]
    is_random: bool
    libraries: dict[str, str | None] = {}  # noqa: RUF012 (never changed)
    adopts_old_results: bool = False

    def changes(self, here: Surroundings) -> dict[str, object] | None:
        """None if it holds here."""
        changes = Inputs(*self.inputs).changes(here.variables)
        changes |= {name: now for name, then in self.libraries.items() if (now := version_of(name)) != then}
        return changes if changes or self.folder not in ("", here.folder) else None


def open_files() -> set[str]:
    """Those that are open for reading, apart from our own. They show what a C library such as HDF5's reads."""
    paths = {file.path for file in psutil.Process().open_files() if getattr(file, "mode", "") == "r"}
    ours = f"{home().resolve()}/"
    return {path for path in paths if not (path.endswith(".cache") or path.startswith(ours) or is_installed(path))}


def with_chosen_cache(
    stream: Stream, index: StreamIndex, here: Surroundings, recorder: Recorder, were_open: set[str]
) -> StreamIndex:
    """`were_open` is what `open_files` gave before the user's code first ran."""
    key, trial = index.cache_key, None
    while True:
        cache = open_cache(stream, index, key, Recorder())
        if not cached_code(stream) and not cache.old:
            return index
        has_results = cache.new and len(cache.new.held(index.table.count))  # first, since a claim precedes them
        stored = cache.new.claim() if cache.new else None
        old: Any = cache.old.claim() if cache.old else None
        if not stored and has_results:  # its claim is damaged
            key = digest(key, "unclaimed")
            continue
        if not stored and not (old and _Claim(*old).changes(here) is not None):
            trial = trial or _Trial(stream, index, here, recorder, were_open)
            offer = tuple(trial.claim._replace(adopts_old_results=trial.agrees_with(cache)))
            stored = cache.offer_claim(offer) or offer
        claim = _Claim(*stored or old)
        changes = claim.changes(here)
        # Code that writes into a folder which it has listed outdates its own claim at once.
        if changes is None or (trial and claim[:-1] == trial.claim[:-1]):
            break
        key = digest(key, here.folder, changes)
    if trial and not claim.is_random:
        trial.store_in(cache)
    notes = index.info.notes + ([f"streams.{index.info.name}.cache: {IS_RANDOM}"] if claim.is_random else [])
    info = replace(index.info, notes=notes, freezes_draws=claim.is_random, adopts_old_results=claim.adopts_old_results)
    return replace(index, cache_key=key, info=info)


class _Trial:
    """Makes a few samples, to see what the code reads and whether it is random."""

    def __init__(
        self, stream: Stream, index: StreamIndex, here: Surroundings, recorder: Recorder, were_open: set[str]
    ) -> None:
        self._stream, self._table, self._recorder = stream, index.table, recorder
        writer = PixelWriter(stream.output, *index.info.normalization)
        self._reader = open_stream(stream, index.table, writer, Storage(recorder, form=index.form))
        self._chain, self._codes = before_materialize(stream.transforms), cached_code(stream)
        self._results: dict[int, tuple[object, Result | None]] = {}  # each with its sample's stamp
        used = index.table.used()
        spacing = max(len(used) // _SAMPLES, 1) if index.table.parts else 1  # to meet each source of a mix
        samples = used[::spacing][:_SAMPLES].tolist() if self._codes else []
        with traced(recorder.progress) as trace:
            is_random = bool(samples) and self._is_random(samples)
        inputs = index.code_inputs | trace.inputs(here.variables)
        for path in (
            [*self._kept_files(samples[0], index.read_for_a_sample), *open_files() - were_open] if samples else ()
        ):
            inputs.add_content(path)
        folder = here.folder if self._codes else ""
        self.claim = _Claim(folder, astuple(inputs), is_random, library_versions(self._codes))

    def _made(self, sample: int, key: int) -> Result | None:
        with suppress(Exception):  # it is reported when its turn comes
            result = Result.of(partial(self._reader.result, sample, key), self._recorder)
            return result._replace(value=_copied(result.value))  # the code may reuse its buffers
        return None

    def _result(self, sample: int) -> Result | None:
        if sample not in self._results:
            self._results[sample] = self._reader.stamp(sample), self._made(sample, sample)
        return self._results[sample][1]

    def _kept_files(self, sample: int, read_by_the_indexer: set[str]) -> set[str]:
        """Those that the code reads only for its first sample, and so remembers for the others."""
        first = self._result(sample)
        read = {*read_by_the_indexer, *(first.inputs if first else ())}
        again = self._made(sample, sample) if read else None
        return read - again.inputs.keys() if again else set()

    def _is_random(self, samples: list[int]) -> bool:
        """The global generators are watched for every sample that is stored. Any others are watched only here."""
        modules = [sys.modules[name] for code in self._codes for name in code.modules() if name in sys.modules]
        states = partial(generator_states, [self._stream.source, self._chain, *map(vars, modules)])
        has_objects = any(code.is_object for code in self._codes)
        repeats = (
            _REPEATS_OF_AN_OBJECT if has_objects else _REPEATS_OF_A_DATASET * bool(self._stream.source.user_code())
        )
        deadline, before = time.monotonic() + _SECONDS, states()
        with signs_of_chance() as signs:
            first = self._result(samples[0])
        after = states()
        if first and after != before and self._made(samples[0], _OTHER_SEED) and states() != after:
            return True
        for number, sample in enumerate(islice(cycle(samples), _REPEATS_OF_A_SUSPECT if signs else repeats)):
            one, other = self._result(sample), self._made(sample, _OTHER_SEED + number)
            if one and other and (other.is_random or not _are_equal(one.value, other.value)):
                return True
            if time.monotonic() > deadline:
                break
        return any(result and result.is_random for _, result in self._results.values())

    def agrees_with(self, cache: CacheFile) -> bool:
        """Whether a few of the results of format 1 are what the code makes now, and depend on no further file."""
        if cache.old is None:
            return False
        reader, held = self._reader, cache.old.held(self._table.count)
        for sample in held[held < self._table.count][:: len(held) // _COMPARED + 1].tolist():
            hit = cache.old.get(sample, 0, reader.stamp(sample))
            if not hit or (isinstance(reader, MaterializedReader) and not reader.was_made_right(sample, hit[0])):
                continue
            result = self._result(sample)
            if result and (result.inputs or not _are_equal(_copied(hit[0]), result.value)):
                return False
        return not any(result and result.inputs for _, result in self._results.values())

    def store_in(self, cache: CacheFile) -> None:
        """So that the trial's samples are not made once more."""
        for sample, (stamp, result) in self._results.items():
            if result and (self._chain is None or is_current(result.value)):
                result.store_in(cache, sample, stamp)


def _copied(value: object) -> Any:
    return serialize.load(np.frombuffer(bytearray(serialize.dump(value)), np.uint8))


def _are_equal(one: object, other: object) -> bool:
    """Both must be copies, since a pickle changes how a value shares its parts."""
    return serialize.dump(one) == serialize.dump(other)
