"""Builds a Batch: it takes a shard's samples through the transforms, and renders them into the shard's memory."""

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
from prefetch.workers.assembly.drafting import Drafter
from prefetch.workers.assembly.indexing import StreamIndex
from prefetch.workers.assembly.reading import TableReader
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.faults import UserCodeError
from prefetch.workers.index.table import texts
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.sources.base import Labelled, source_of
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.transforms.chain import apply_all, split_chain

_UNLABELLED = -1


class BatchBuilder:
    def __init__(self, stream: Stream, index: StreamIndex, reader: TableReader, cache: CacheFile | None) -> None:
        """`cache` keeps the results at `materialize`."""
        self._stream, self._info, self._table = stream, index.info, index.table
        self._reader, self._recorder = reader, reader.recorder
        self._transforms = split_chain(stream.transforms)[1]
        self.drafter = Drafter(stream, reader, PixelWriter(stream.output, *index.info.normalization), cache)

    def draft(self, want: Want, rows: Rows, substitutes: Substitutes) -> Draft:
        drafter = self.drafter
        drafter.epoch, drafter.substitutes, drafter.stage = want.epoch, substitutes.resolve, "transform"
        draft = drafter.fetch(rows.samples, rows.draws)
        return apply_all(self._transforms, draft, rows.draws, drafter) if len(draft) else draft

    def make(self, want: Want, rows: Rows, substitutes: Substitutes, memory: Memory) -> Shard:
        draft = self.draft(want, rows, substitutes)
        objects, labels = draft.placed_objects(), self._labels(draft)
        sizes, mapping = draft.geometry.size, Homography(draft.mapping())
        images, maps = self._pixels(draft, memory)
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
            _mapping=mapping,
        )
        present = [(row, one) for row, one in enumerate(objects) if one is not None]
        self._recorder.counts["boxes.dropped"] += sum(one.dropped for _, one in present)
        return Shard(batch, len(draft), {row: masks for row, one in present if (masks := one.masks(sizes[row]))})

    def _labels(self, draft: Draft) -> Array | None:
        missing = draft.labels.count(None)
        if missing == len(draft) and (missing or self._table.labels is None):
            return None
        return np.array(
            [_UNLABELLED if one is None else one for one in draft.labels] if missing else draft.labels, np.int64
        )

    def _pixels(self, draft: Draft, memory: Memory) -> tuple[Array, dict[str, Array]]:
        output, sizes, renderer = self._stream.output, draft.geometry.size, self.drafter.renderer
        self.drafter.stage = "write"
        self._recorder.at("write", "")
        width, height = sizes.max(axis=0, initial=0).tolist()
        shape = output.shape(height, width) if len(draft) else self._info.image_shape or output.shape(0, 0)

        def images(name: str | None) -> Array:
            array = memory.empty((len(draft), *shape), output.dtype)
            renderer.write_images(draft, name, array.transpose(0, 2, 3, 1) if output.layout == "CHW" else array)
            return array

        main, maps = images(None), {}
        for name, dtype in self._map_types(draft).items():
            if dtype is None:
                maps[name] = images(name)
            else:
                maps[name] = memory.empty((len(draft), *(shape[1:] if output.layout == "CHW" else shape[:2])), dtype)
                renderer.write_map(draft, name, maps[name])
        self._recorder.at("write", "")
        self._recorder.counts["pixels.written"] += main.size // output.channel_count
        self._recorder.counts["pixels.used"] += int(sizes.prod(axis=1).sum())
        return main, maps

    def _map_types(self, draft: Draft) -> dict[str, str | None]:
        """Each map's dtype, or None for an image."""
        usual = {"labels": "uint8", "values": "float32", "image": None}
        if not len(draft):
            return {name: usual[settings.kind] for name, settings in source_of(self._stream).maps.items()}
        types = {name: usual[plane.kind] for name, plane in draft.maps[0].items()}
        for row, maps in enumerate(draft.maps) if any(draft.maps) else ():
            if {name: plane.kind for name, plane in maps.items()} != {n: p.kind for n, p in draft.maps[0].items()}:
                self.drafter.working_on(int(draft.indices[row]))
                raise UserCodeError(
                    f"it has the maps {list(maps)}, and {draft.names[0]} has {list(types)} or other kinds"
                )
            types |= {
                n: "int64" for n, p in maps.items() if p.kind == "labels" and p.picture.pixels().dtype != np.uint8
            }
        return types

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
        reduces = "antialias" in self._info.settings.values()
        for row, index in enumerate(draft.indices.tolist()):
            self._reader.pictures.at("decode", index)
            picture = draft.picture(row)
            for reduction in (1, 2, 4, 8) if reduces and picture.reducible else (1,):
                picture.pixels(reduction)

    def inspect(self, index: int, found: Inspection) -> memoryview:
        """Reads one sample whole, and counts what it has. Gives its pixels."""
        self._reader.pictures.at("read", index)
        draft = self._reader.read(np.array([index]), np.array([index]))
        content = np.ascontiguousarray(draft.picture(0).pixels()).data
        if (objects := draft.placed_objects()[0]) is not None:
            found.labels.update(objects.columns["labels"].tolist())
            found.dropped_boxes.update(
                {self._reader.pictures.describe(index): objects.dropped} if objects.dropped else {}
            )
        elif draft.labels[0] is not None:
            found.labels[draft.labels[0]] += 1
        for name, plane in draft.maps[0].items():
            if plane.kind == "labels":
                labels, counts = np.unique(plane.picture.pixels(), return_counts=True)
                found.map_pixels.update(
                    {(name, label): n for label, n in zip(labels.tolist(), counts.tolist(), strict=True)}
                )
        return content
