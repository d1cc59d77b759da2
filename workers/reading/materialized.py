"""Reads samples as they are at `materialize`: from the cache, or else through the transforms before that point."""

from functools import partial

import numpy as np

from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleRef
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.reading.base import MAIN_CACHE, Reader, Storage
from prefetch.workers.reading.sample_record import Record, from_record, is_current, to_record, was_made_right
from prefetch.workers.storage.read_ahead import NeededFile
from prefetch.workers.storage.results import cached_result
from prefetch.workers.transforms.base import Context
from prefetch.workers.transforms.chain import Chain, apply_all


class MaterializedReader(Reader):
    def __init__(self, source_reader: Reader, chain: Chain, writer: PixelWriter, storage: Storage) -> None:
        super().__init__(source_reader.table, storage)
        self._source_reader, self._chain = source_reader, chain
        self._renderer = Renderer(writer, self.recorder)
        self._context = Context(
            0, Draws.keyed(Topic.STEP), self._renderer, other_samples=None, has_range=storage.form.has_range
        )

    def read(self, indices: Array, seeds: Array) -> Draft:
        if not len(indices):
            return self._source_reader.read(indices, seeds)
        self.read_ahead(indices)
        samples = [
            from_record(self._record(index, seed), self.sample(index), self.table)
            for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True)
        ]
        return Draft.of_rendered(samples)

    def _record(self, index: int, seed: int) -> Record:
        """Samples pass through their stored form without a cache too, so that a cache changes no byte."""
        cache = self.storage.cache(MAIN_CACHE)
        if cache is None:
            return self.result(index, seed)
        with self.recorder.working_on("read", self.sample(index)):
            make, was_right = partial(self.result, index, seed), partial(self.was_made_right, index)
            return cached_result(cache, index, self.stamp(index), make, was_right=was_right, is_current=is_current)  # type: ignore[no-any-return]

    def result(self, index: int, seed: int) -> Record:
        draft = self._source_reader.read(np.array([index]), np.array([seed], np.uint64))
        with self.recorder.working_on("transform", draft.sample(0)):
            transformed = apply_all(self._chain, draft, Draws.keyed(Topic.TRANSFORMS, seed), self._context)
            (sample,) = self._renderer.render_samples(transformed)
            self.recorder.counts["boxes.dropped"] += 0 if sample.objects is None else sample.objects.dropped
            return to_record(sample, draft.files[0], self.table)

    def was_made_right(self, index: int, record: Record) -> bool:
        """Whether a record in a cache of format 1 may be served."""
        return was_made_right(record, self._chain) and self._source_reader.was_read_right(index)

    def files(self, index: int) -> list[NeededFile]:
        files, cache = self._source_reader.files(index), self.storage.cache(MAIN_CACHE)
        return [NeededFile(one.file, True, not cache.has(index)) for one in files] if cache else files

    def sample(self, index: int) -> SampleRef:
        return self._source_reader.sample(index)

    @property
    def source_reader(self) -> Reader:
        return self._source_reader
