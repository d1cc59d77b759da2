"""Loads samples, and renders them for the transforms that need pixels. It is the transforms' `Context`."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from prefetch.config.streams import Stream
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array
from prefetch.workers.assembly.assignment import Assignment
from prefetch.workers.assembly.fixed import Fixed, cached_fixed, draft_of
from prefetch.workers.assembly.reading import TableReader
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Decoded, Keep, Picture
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.recent import RecentPictures
from prefetch.workers.transforms.chain import apply_all, split_chain


class Drafter:
    def __init__(
        self,
        stream: Stream,
        reader: TableReader,
        writer: PixelWriter,
        cache: CacheFile | None,
        recent: RecentPictures,
        workers: int,
    ) -> None:
        """`cache` keeps the results at `materialize`. About that many `workers` share the `recent` pictures."""
        self.fixed = split_chain(stream.transforms)[0]
        self.renderer = Renderer(self._decode, self._recent_picture, writer)
        self.stage = "transform"  # to which the time of rendering goes
        self.epoch = 0
        self.substitutes: Callable[[Array], Array] = lambda indices: indices
        self._stream, self._recent, self._workers = stream, recent, workers
        self._reader, self._table, self._recorder, self._cache = reader, reader.table, reader.recorder, cache
        self._has_copies = getattr(stream.order, "repeats", 1) > 1
        self._decoded: deque[tuple[Picture, int, Array]] = deque(maxlen=2)  # for those copies

    def begin(self, assignment: Assignment, substitutes: Callable[[Array], Array]) -> None:
        self._assignment, self.epoch, self.substitutes, self.stage = (
            assignment,
            assignment.want.epoch,
            substitutes,
            "transform",
        )
        self.renderer.kept.clear()

    @property
    def step_draws(self) -> Draws:
        return Draws.keyed(self._stream.seed, self.epoch, Topic.STEP, self._assignment.want.step)

    @cached_property
    def members(self) -> Array:
        return self._table.used()

    def working_on(self, index: int) -> None:
        self._reader.at("transform", index)

    def _decode(self, index: int, picture: Picture, reduction: int, rows: int | None) -> Array:
        self._reader.at("decode", index)
        pixels = next((array for *key, array in self._decoded if key[0] is picture and key[1] == reduction), None)
        if pixels is None:
            pixels = picture.pixels(reduction, None if self._has_copies else rows)
            self._decoded.extend([(picture, reduction, pixels)] * self._has_copies)
        self._recorder.at(self.stage)
        return pixels

    def _recent_picture(self, keep: Keep, index: int, make: Callable[[], Array]) -> Array:
        assignment = self._assignment
        if assignment.want.indices is not None or keep.position is None:  # its positions are not the plan's
            return make()
        # The ring also has to span the shards that are being made, and the ranks that lag behind.
        length = keep.reach + 2 * self._workers * assignment.shard_size + 2 * self._stream.batch_size
        entry, key = keep.position % length, (self.epoch, keep.position, index, keep.kind, assignment.shard_size)
        self._recorder.at("read")
        pixels = self._recent.get(entry, key)
        if pixels is None:
            self._recent.put(entry, key, pixels := make())
        self._recorder.at(self.stage)
        return pixels

    def earlier(self, positions: Array, count: int, draws: Draws) -> Draft:
        count = min(count, self._assignment.plan().schedule.length)
        rows = self._assignment.at(np.maximum(positions - count, 0) + draws.integers(count)[:, 0])
        return replace(self.fetch(rows.samples, rows.draws), positions=rows.positions)

    def expect(self, indices: Array) -> None:
        self._reader.expect(indices, self._cache.has if self._cache else None)

    def fetch(self, indices: Array, draws: Draws) -> Draft:
        indices = self.substitutes(indices)
        if self.fixed is None or not len(indices):
            draft = self._reader.read(indices, draws.keys)
        else:
            self.expect(indices)
            samples = [self._fixed_sample(*row) for row in zip(indices.tolist(), draws.keys.tolist(), strict=True)]
            draft = draft_of(samples, indices, self._table)
        self._recorder.at("transform", "")
        return draft

    def _fixed_sample(self, index: int, key: int) -> Fixed:
        self._reader.at("read", index)
        if not self._cache:
            return self.fixed_afresh(index, key)
        return cached_fixed(self._cache, self._reader, self.fixed or (), index, partial(self.fixed_afresh, index, key))

    def fixed_afresh(self, index: int, key: int) -> Fixed:
        draft, files = self._reader.read(np.array([index]), np.array([key])), self._reader.files_read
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
