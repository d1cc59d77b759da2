"""Builds a Batch: it takes a shard's samples through the transforms, and renders them into the shard's memory."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.config.streams import Stream
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.sampling.draws import Draws, Topic
from prefetch.sampling.plan import Rows
from prefetch.shard.batch import Batch
from prefetch.shard.contents import Inspection, Shard
from prefetch.shard.geometry import Homography
from prefetch.system.arrays import Array
from prefetch.workers.assembly.assignment import Assignment
from prefetch.workers.assembly.drafting import Drafter
from prefetch.workers.assembly.indexing import StreamIndex
from prefetch.workers.assembly.offloading import Offloader
from prefetch.workers.assembly.painting import Painter
from prefetch.workers.assembly.reading import TableReader
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.faults import UserCodeError
from prefetch.workers.index.table import texts
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.render import require_within_limit
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.sources.base import Labelled
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.recent import RecentPictures
from prefetch.workers.transforms.chain import Chain, all_within, apply_all, chain_of, split_chain

_UNLABELLED = -1
_OBJECTS_AT_ONCE = 1000
_VIEWS = 1 << 33  # the children of a sample's draws from here on belong to its views


class BatchBuilder:
    def __init__(
        self,
        stream: Stream,
        index: StreamIndex,
        reader: TableReader,
        cache: CacheFile | None,
        recent: RecentPictures,
        workers: int,
    ) -> None:
        self._stream, self._info, self._table = stream, index.info, index.table
        self._reader, self._recorder = reader, reader.recorder
        self._transforms = split_chain(stream.transforms)[1]
        self._has_soft_labels = stream.output.label_smoothing or any(
            t.mixes_labels for t in all_within(stream.transforms)
        )
        self.drafter = Drafter(
            stream, reader, PixelWriter(stream.output, *index.info.normalization), cache, recent, workers
        )

        def offloader() -> Offloader:
            key = zlib.crc32(f"{index.info.name} {index.info.data_hash}".encode())
            return Offloader(stream.output, index.info.normalization, self.drafter, reader, recent.sound_files(), key)

        self._painter = Painter(stream, index.info, self.drafter, reader.recorder, offloader)

    def drafts(self, assignment: Assignment, substitutes: Substitutes) -> list[tuple[str, Draft]]:
        """One for each copy of each view, with the view's name. A stream without views has just one."""
        drafter, rows = self.drafter, assignment.rows
        drafter.begin(assignment, substitutes.resolve)
        draft = replace(drafter.fetch(rows.samples, rows.draws), positions=rows.positions)
        draft = self._transformed(self._transforms, draft, rows.draws)
        draft, draws = (
            (draft, rows.draws)
            if len(assignment.own) == len(draft)
            else (draft[assignment.own], rows.draws[assignment.own])
        )
        if not self._stream.views:
            return [("", draft)]
        drafts, draft = [], draft.kept()
        for name, view in self._stream.views.items():
            copies, own = np.divmod(np.arange(view.count * len(draft)), max(len(draft), 1))
            keys = draws[own].child(_VIEWS + zlib.crc32(name.encode())).child(copies)
            together = self._transformed(chain_of(view.transforms), draft[own], keys)
            drafts += [(name, together[np.flatnonzero(copies == copy)]) for copy in range(view.count)]
        return drafts

    def _transformed(self, chain: Chain, draft: Draft, draws: Draws) -> Draft:
        """Samples with many objects go a few at a time, so that the time limit for one sample is not spent on all."""
        objects = np.array([0 if one is None else len(one) for one in draft.objects], np.int64)
        first_of_pair = np.arange(len(draft)) // 2 * 2
        groups = (objects.cumsum() - objects)[first_of_pair] // _OBJECTS_AT_ONCE

        def transform(_: int, rows: Array, part: Draft) -> Draft:
            self._recorder.at("transform", "")
            return apply_all(chain, part, draws[rows], self.drafter)

        return draft.by_choice(groups, transform)

    def make(self, assignment: Assignment, substitutes: Substitutes, memory: Memory) -> Shard:
        names, drafts = zip(*self.drafts(assignment, substitutes), strict=True)
        rows = assignment.rows.part(assignment.own)
        for draft in drafts if len(rows.samples) else ():
            largest = draft.geometry.size.prod(axis=1).argmax()
            self.drafter.working_on(int(draft.indices[largest]))
            require_within_limit(*draft.geometry.size[largest].tolist())
        pixels = self._painter.paint(drafts, memory, assignment.want.offload)
        first, *others = (
            self._shard(assignment.want, rows, draft, *own) for draft, own in zip(drafts, pixels, strict=True)
        )
        first.views = {name: [] for name in self._stream.views}
        for name, shard in zip(names[1:], others, strict=True):
            first.views[name].append(shard)
        return first

    def _shard(self, want: Want, rows: Rows, draft: Draft, images: Array, maps: dict[str, Array]) -> Shard:
        self._recorder.at("transform", "")
        objects, labels = draft.placed_objects(), self._labels(draft)
        sizes, mapping = draft.geometry.size, Homography(draft.mapping())
        batch = Batch(
            images=images,
            sizes=sizes[:, ::-1].copy(),
            original_sizes=draft.original_sizes[:, ::-1].copy(),
            scales=mapping.scale,
            indices=draft.indices,
            names=list(draft.names),
            ids=list(draft.ids),
            valid=rows.valid,
            substituted=draft.indices != rows.samples,
            labels=labels,
            targets=[{} if one is None else one.columns for one in objects],
            extras=self._extras(draft, labels, rows.draws),
            epoch=want.epoch,
            step=want.step,
            maps=maps,
            soft_labels=self._soft_labels(draft) if self._has_soft_labels and labels is not None else None,
            _mapping=mapping,
        )
        present = [(row, one) for row, one in enumerate(objects) if one is not None]
        self._recorder.counts["boxes.dropped"] += sum(one.dropped for _, one in present)
        shard = Shard(batch, len(draft))
        for row, one in present:
            if masks := one.masks(sizes[row]):
                shard.masks[row] = masks
                self._recorder.at("transform", "")  # a sign of life, since drawing many takes long
        return shard

    def _soft_labels(self, draft: Draft) -> Array:
        classes, smoothing = len(self._table.classes), self._stream.output.label_smoothing
        soft = np.full((len(draft), classes), smoothing / max(classes, 1), np.float32)
        for row in range(len(draft)):
            for own, share in draft.mixture(row).items():
                if isinstance(own, tuple):
                    soft[row] += np.multiply(own, share * (1 - smoothing))
                    continue
                if not 0 <= own < classes:
                    raise UserCodeError(
                        f"soft labels need labels below the number of classes, {classes}, and one is {own}. "
                        "Set the source's relabel or, for your own dataset, its `classes`"
                    )
                soft[row, own] += share * (1 - smoothing)
        return soft

    def _labels(self, draft: Draft) -> Array | None:
        if (rows := self._table.label_rows) is not None:
            return np.array(draft.labels, np.float32).reshape(-1, rows.shape[1])
        missing = draft.labels.count(None)
        if missing == len(draft) and (missing or self._table.labels is None):
            return None
        return np.array(
            [_UNLABELLED if one is None else one for one in draft.labels] if missing else draft.labels, np.int64
        )

    def _extras(self, draft: Draft, labels: Array | None, draws: Draws) -> dict[str, Any]:
        table, source = self._table, self._stream.source
        extras: dict[str, Any] = {}
        for name, column in table.extras.items():
            rows = column[draft.indices]
            is_text = rows.dtype.kind == "S"
            extras[name] = np.array(texts(rows.ravel()), object).reshape(rows.shape).tolist() if is_text else rows
        if labels is not None:
            extras |= {name: rows[labels] for name, rows in table.lookups.items()}
            extras |= self._stream.order.tables(labels, Draws(draws.keys[:1]).child(Topic.TABLES))
            if isinstance(source, Labelled) and source.one_hot:
                extras["one_hot"] = (labels[:, None] == np.arange(len(table.classes))).astype(np.float32)
        for name in dict.fromkeys(name for own in draft.extras for name in own) if any(draft.extras) else ():
            extras[name] = [own.get(name) for own in draft.extras]
        return extras

    def fill_cache(self, indices: Array, substitutes: Substitutes) -> None:
        self.drafter.substitutes = substitutes.resolve
        draft = self.drafter.fetch(indices, Draws(indices))
        reduces = any(value in ("antialias", "cubic") for value in self._info.settings.values())
        for row, index in enumerate(draft.indices.tolist()):
            self._reader.at("decode", index)
            picture = draft.picture(row)
            for reduction in (1, 2, 4, 8) if reduces and picture.reducible else (1,):
                picture.pixels(reduction)

    def inspect(self, index: int, found: Inspection) -> memoryview:
        """Reads one sample whole, and counts what it has. Gives its pixels."""
        self._reader.at("read", index)
        draft = self._reader.read(np.array([index]), np.array([index]))
        content = np.ascontiguousarray(draft.picture(0).pixels()).data
        if (objects := draft.placed_objects()[0]) is not None:
            found.labels.update(objects.columns["labels"].tolist())
            found.dropped_boxes.update({self._reader.describe(index): objects.dropped} if objects.dropped else {})
        elif (label := draft.labels[0]) is not None:
            found.labels.update(np.flatnonzero(label).tolist() if isinstance(label, tuple) else [label])
        for name, plane in draft.maps[0].items():
            if plane.kind == "labels":
                labels, counts = np.unique(plane.picture.pixels(), return_counts=True)
                found.map_pixels.update(
                    {(name, label): n for label, n in zip(labels.tolist(), counts.tolist(), strict=True)}
                )
        return content
