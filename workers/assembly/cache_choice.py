"""Chooses the cache file for results of the user's own code, which its settings alone do not identify.

The first run stores a claim in the file: the working folder, and the inputs that the code read. A later run whose
inputs differ passes on to a file named after the difference.
"""

import time
from dataclasses import astuple, replace
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from prefetch.config.streams import Stream
from prefetch.ipc import serialize
from prefetch.system.inputs import Inputs, Surroundings, digest
from prefetch.system.pickling import Pickled
from prefetch.system.tracing import traced
from prefetch.system.user_code import globals_were_drawn_from
from prefetch.workers.assembly.indexing import StreamIndex, cached_code
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile

_FEWEST_TRIALS, _MOST_TRIALS, _TRIAL_SECONDS = 2, 24, 3.0
_OTHER_SEED = 1 << 40  # no sample's own
_COMPARED = 8


class _Claim(NamedTuple):
    """The cache stores it as a plain tuple."""

    folder: str
    inputs: tuple[dict, dict, dict]  # type: ignore[type-arg]
    is_random: bool


def with_chosen_cache(stream: Stream, index: StreamIndex, here: Surroundings, recorder: Recorder) -> StreamIndex:
    assert stream.cache
    key, own = index.cache_key, None
    while True:
        cache = CacheFile(stream.cache, key, index.table.count, Recorder())
        stored = cache.claim()
        if stored is None:
            own = own or _Trial(stream, index, here, recorder)
            if not own.agrees_with(cache):  # release 0.1.0 wrote no claims
                key = digest(key, "unclaimed")
                continue
            stored = cache.claim(tuple(own.claim)) or own.claim
        claim = _Claim(*stored)
        changes = Inputs(*claim.inputs).changes(here.variables)
        # Code that writes into a folder which it has listed outdates its own claim at once.
        if (own and claim == own.claim) or (not changes and claim.folder == here.folder):
            break
        key = digest(key, here.folder, changes)
    if own:
        own.store_in(cache)
    frozen = (
        f"streams.{index.info.name}: your code gives different results for the same sample, and the cache keeps the "
        "first for all epochs. Remove the cache, or move the random part after what is cached."
    )
    notes = [*index.info.notes, *[frozen] * claim.is_random]
    return replace(index, cache_key=key, info=replace(index.info, notes=notes, freezes_draws=claim.is_random))


class _Trial:
    """Makes a few samples, to see what the code reads and whether it is random."""

    def __init__(self, stream: Stream, index: StreamIndex, here: Surroundings, recorder: Recorder) -> None:
        self._pipeline = Pipeline(stream, replace(index, cache_key=""), recorder)
        self._samples = index.table.used()[:_MOST_TRIALS].tolist()
        self._records: dict[int, bytes | None] = {}
        self._stamps: dict[int, object] = {}
        with traced(recorder.progress) as trace:
            # Datasets and libraries' objects may have generators of their own, which only trying shows.
            has_objects = any(isinstance(code.target, Pickled) for code in cached_code(stream))
            is_random = self._is_random(
                _MOST_TRIALS if has_objects else _FEWEST_TRIALS * bool(stream.source.user_code())
            )
        if index.table.root is not None:  # the cache knows the source's own files by their stamps
            trace.read -= set(map(index.table.path, self._samples))
        self.claim = _Claim(here.folder, astuple(index.code_inputs | trace.inputs(here.variables)), is_random)

    def _made(self, sample: int, key: int) -> bytes | None:
        try:
            return serialize.dump(self._pipeline.record(sample, key)).tobytes()
        except Exception:  # it is reported when its turn comes
            return None

    def _record(self, sample: int) -> bytes | None:
        if sample not in self._records:
            self._stamps[sample], self._records[sample] = (
                self._pipeline.reader.stamp(sample),
                self._made(sample, sample),
            )
        return self._records[sample]

    def _is_random(self, trials: int) -> bool:
        deadline = time.monotonic() + _TRIAL_SECONDS
        for trial, sample in enumerate(islice(cycle(self._samples), _MOST_TRIALS)):
            first = self._record(sample)
            if globals_were_drawn_from():  # a flip is often the same twice, so it takes more trials
                trials = _MOST_TRIALS
            if trials and first and self._made(sample, _OTHER_SEED + trial) not in (first, None):
                return True
            if trial + 1 >= trials or time.monotonic() > deadline:
                break
        return False

    def agrees_with(self, cache: CacheFile) -> bool:
        """Whether a few of the samples that the cache holds are what the code makes now."""
        held = cache.held()
        for sample in held[:: len(held) // _COMPARED + 1].tolist():
            hit = cache.get(sample, 0, self._pipeline.reader.stamp(sample))
            # Both have been through a pickle once, which changes how a value shares its parts.
            if hit and (made := self._record(sample)) and serialize.dump(hit[0]) != serialize.dump(_value(made)):
                return False
        return True

    def store_in(self, cache: CacheFile) -> None:
        """So that the trial's samples are not made once more."""
        for sample, record in self._records.items():
            if record:
                cache.put(sample, 0, self._stamps[sample], _value(record))
        cache.publish()


def _value(record: bytes) -> object:
    return serialize.load(np.frombuffer(bytearray(record), np.uint8))
