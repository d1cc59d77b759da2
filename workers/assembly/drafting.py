"""Loads samples, and renders them for the transforms that need pixels. It is the transforms' `Context`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from prefetch.config.streams import Stream
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array
from prefetch.workers.assembly.fixed import Fixed, draft_of
from prefetch.workers.assembly.reading import TableReader
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Decoded, Picture
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.transforms.base import BuiltInTransform
from prefetch.workers.transforms.chain import all_within, apply_all, split_chain


class Drafter:
    def __init__(self, stream: Stream, reader: TableReader, writer: PixelWriter, cache: CacheFile | None) -> None:
        """`cache` keeps the results at `materialize`."""
        self.epoch = 0
        self.substitutes: Callable[[Array], Array] = lambda indices: indices
        self.fixed = split_chain(stream.transforms)[0]
        self.renderer = Renderer(self._decode, writer)
        self.stage = "transform"  # to which the time of rendering goes
        self._reader, self._table, self._recorder, self._cache = reader, reader.table, reader.recorder, cache
        self._transforms = list(all_within(stream.transforms))

    @cached_property
    def members(self) -> Array:
        return self._table.used()

    def working_on(self, index: int) -> None:
        self._reader.pictures.at("transform", index)

    def _decode(self, index: int, picture: Picture, reduction: int, rows: int | None) -> Array:
        self._reader.pictures.at("decode", index)
        pixels = picture.pixels(reduction, rows)
        self._recorder.at(self.stage)
        return pixels

    def fetch(self, indices: Array, draws: Draws) -> Draft:
        indices = self.substitutes(indices)
        if self.fixed is None or not len(indices):
            draft = self._read(indices, draws.keys)
        else:
            draft = draft_of(list(map(self._fixed_sample, indices.tolist())), indices, self._table)
        self._recorder.at("transform", "")
        return draft

    def _read(self, indices: Array, keys: Array) -> Draft:
        draft = self._reader.read(indices, keys)
        self.check_extras(draft, None)
        return draft

    def _fixed_sample(self, index: int) -> Fixed:
        self._reader.pictures.at("read", index)
        stamp = self._reader.stamp(index) if self._cache else None
        if self._cache and (hit := self._cache.get(index, 0, stamp)) and (sample := Fixed(*hit[0])).is_current():
            return sample
        sample = self.fixed_afresh(index, index)
        if self._cache:
            self._cache.put(index, 0, stamp, sample.record())
        return sample

    def fixed_afresh(self, index: int, key: int) -> Fixed:
        draft, files = self._read(np.array([index]), np.array([key])), self._reader.files_read
        draft = apply_all(self.fixed or (), draft, Draws.keyed(Topic.TRANSFORMS, key), self)
        self._recorder.counts["boxes.dropped"] += sum(one.dropped for one in draft.placed_objects() if one is not None)
        return Fixed.of(self.rendered(draft), self._table, files)

    def rendered(self, draft: Draft) -> Draft:
        draft, run = draft.flattened(), self.renderer.run
        programs = [draft.program(row) for row in range(len(draft))]
        return replace(
            draft,
            pictures=[Decoded(np.ascontiguousarray(run(program))) for program in programs],
            maps=[
                {name: plane._replace(picture=Decoded(run(program, name))) for name, plane in program.maps.items()}
                for program in programs
            ],
            steps=[()] * len(draft),
        )

    def check_extras(self, draft: Draft, after: BuiltInTransform | None) -> None:
        if not any(draft.extras):
            return
        first = next((place + 1 for place, one in enumerate(self._transforms) if one is after), 0)
        if mover := next((one for one in self._transforms[first:] if one.moves and not one.user_code()), None):
            for extras, (width, height) in zip(draft.extras, draft.geometry.size.tolist(), strict=True):
                for name, value in extras.items():
                    if (height, width) in (
                        tuple(getattr(value, "shape", ()))[part] for part in (np.s_[:2], np.s_[-2:])
                    ):
                        self._recorder.note(
                            f"The extra {name!r} has the image's size, and does not follow the "
                            f"{mover.__struct_config__.tag} after it. If it should, put it among the maps."
                        )
