"""Reads the user's own dataset, through the cache if there is one. `read` is for one that gives `Sample`s."""

import os
import pickle
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from prefetch.shard.sample import Sample
from prefetch.system import hub
from prefetch.system.arrays import Array
from prefetch.system.tracing import traced
from prefetch.system.url_secrets import public_name, shown
from prefetch.workers.faults import SampleFailure, SampleRef, UserCodeError
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Picture
from prefetch.workers.reading.base import MAIN_CACHE, Reader, Storage
from prefetch.workers.reading.images import ImageFiles
from prefetch.workers.reading.maps import Frame, GivenMaps, MapFiles, spread
from prefetch.workers.reading.samples import SampleChecker, given_pixels
from prefetch.workers.sources.python import PythonSource, UserDataset
from prefetch.workers.storage.files import GivenBytes, LooseFile
from prefetch.workers.storage.read_ahead import NeededFile
from prefetch.workers.storage.results import cached_result
from prefetch.workers.targets.map_survey import Survey

_IMAGE_CACHE = "pictures"  # the main cache holds what the dataset returns
_MOST_FAILURES = 16  # after which a survey ends


class DatasetReader(Reader):
    def __init__(self, source: PythonSource, table: Table, storage: Storage) -> None:
        super().__init__(table, storage)
        hub.adopt(table.commits)
        self._source, self._origin = source, source.origin()
        self._images = ImageFiles(source, storage, _IMAGE_CACHE)
        self._maps = MapFiles(source, table.map_surveys, storage)
        self._checker = SampleChecker(source, table)

    @cached_property
    def dataset(self) -> UserDataset:
        if (records := self.table.records) is not None:
            return UserDataset(self.table.count, lambda index: pickle.loads(records[index].data), None)
        # It is traced so that a long listing does not pass for a hang.
        with self.recorder.working_on("read", SampleRef(None, self._origin)), traced(self.recorder.progress):
            return self._source.dataset()

    def sample(self, index: Any) -> SampleRef:
        return SampleRef(index, f"{self._origin}[{index}]")

    def result(self, index: Any, seed: int) -> Any:
        dataset = self.dataset
        with self.recorder.working_on("transform", self.sample(index)):
            if self.table.records is None:
                dataset.seed(seed)
            return dataset.get(index)

    def item(self, index: Any, seed: int) -> Any:
        """What the dataset returns, of any type."""
        cache = self.storage.cache(MAIN_CACHE) if self.table.records is None else None
        if cache is None:
            return self.result(index, seed)
        with self.recorder.working_on("transform", self.sample(index)):
            return cached_result(cache, index, None, partial(self.result, index, seed), writable=True)

    def read(self, indices: Array, seeds: Array) -> Draft:
        places = indices.tolist()
        samples = [self._sample_at(index, seed) for index, seed in zip(places, seeds.tolist(), strict=True)]
        self.storage.ahead.start(file for pair in zip(places, samples, strict=True) for file in self._needed(*pair))
        opened: dict[tuple[int, str], Picture] = {}  # copies of a sample share one image, and so its decoding
        rows = [self._row(index, sample, opened) for index, sample in zip(places, samples, strict=True)]
        return Draft.of_rows(indices, rows)

    def survey_maps(self) -> dict[str, Survey]:
        return self._maps.survey(self._some_maps())

    def _sample_at(self, index: int, seed: int) -> Sample:
        sample = self.item(index, seed)
        if not isinstance(sample, Sample):
            problem = f"it is a {type(sample).__name__}, and the dataset's others are prefetch.Samples"
            raise SampleFailure(self.sample(index), UserCodeError(problem))
        return sample

    def _needed(self, index: int, sample: Sample) -> Iterator[NeededFile]:
        if isinstance(image := _file_if_a_path(sample.image), LooseFile):
            yield self._images.needed(index, image)
        yield from self._maps.needed(index, _maps_of(sample))

    def _row(self, index: int, sample: Sample, opened: dict[tuple[int, str], Picture]) -> dict[str, Any]:
        """A value for each column of a draft."""
        given, maps = _file_if_a_path(sample.image), _maps_of(sample)
        path = given.path if isinstance(given, LooseFile) else ""
        location = shown(path) or self.sample(index).location
        with self.recorder.working_on("decode", SampleRef(index, location)):
            if path:
                image = opened[index, path] = opened.get((index, path)) or self._images.open(index, given)
            elif isinstance(given, bytes | bytearray | memoryview):
                image = self._images.open(index, GivenBytes(bytes(given)))
            else:
                image = given_pixels(given, self._images.form)
            return self._checker.columns(index, sample, image.size) | {
                "pictures": image,
                "maps": self._maps.read(index, maps, Frame.of(image)),
                "names": public_name(str(sample.name or path or index)),
                "locations": location,
                "files": tuple(one.path for one in (given, *maps.values()) if isinstance(one, LooseFile)),
            }

    def _some_maps(self) -> Iterator[GivenMaps]:
        failures = 0
        for index in spread(np.arange(self.table.count)):
            try:
                yield _maps_of(sample) if isinstance(sample := self.result(index, index), Sample) else {}
            except SampleFailure:  # it is reported when its turn comes
                if (failures := failures + 1) > _MOST_FAILURES:
                    return


def _file_if_a_path(given: Any) -> Any:
    return LooseFile(os.fspath(given), is_indexed=False) if isinstance(given, str | os.PathLike) else given


def _maps_of(sample: Sample) -> GivenMaps:
    return {name: _file_if_a_path(given) for name, given in sample.maps.items()}
