"""The two ways from a shard's samples to its value: the built-in one, and the user's own dataset."""

from collections import Counter
from typing import Any, Protocol

import numpy as np

from prefetch.config.loading import Stream
from prefetch.ipc import serialize
from prefetch.ipc.protocol import Want
from prefetch.ipc.serialize import Memory
from prefetch.sampling.draws import Draws, Topic
from prefetch.sampling.plan import Rows
from prefetch.shard.batch import Batch
from prefetch.shard.contents import Shard
from prefetch.shard.geometry import twice
from prefetch.system.arrays import Array
from prefetch.system.tracing import traced
from prefetch.system.user_code import seed_globals
from prefetch.workers.assembly.collate import collated
from prefetch.workers.assembly.drafting import Drafter
from prefetch.workers.assembly.indexing import StreamIndex
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.index.table import texts
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.sources import PythonSource
from prefetch.workers.sources.base import Labelled
from prefetch.workers.storage.cache import Cache
from prefetch.workers.storage.pictures import PictureReader
from prefetch.workers.transforms import split_chain
from prefetch.workers.transforms.base import apply_all


class Builder(Protocol):
    def make(self, want: Want, rows: Rows, substitutes: Substitutes, memory: Memory) -> Shard:
        """`rows.samples` are places in the source."""

    def fill_cache(self, indices: Array, substitutes: Substitutes) -> None: ...

    def inspect(self, index: int) -> tuple[Counter[int], int, memoryview]:
        """Reads one sample whole. Gives the counts of its labels, the number of its useless boxes, and its bytes."""

    def record(self, index: int, key: int | None = None) -> object:
        """What the cache would hold of the user's results. `key` seeds the code, in place of the cache's own seed."""

    def stamp(self, index: int) -> object:
        """What seals that record."""


class BatchBuilder:
    def __init__(self, stream: Stream, index: StreamIndex, samples: PictureReader, cache: Cache | None) -> None:
        self._stream, self._info, self._table = stream, index.info, index.table
        self._samples, self._recorder = samples, samples.recorder
        fixed, self._transforms = split_chain(stream.transforms)
        samples.cache = cache if fixed is None else None
        self._drafter = Drafter(samples, fixed, cache)
        mean, deviation = map(np.array, index.info.normalization)
        self._writer = PixelWriter(stream.output, 1 / (255 * deviation), -mean / deviation, self._drafter.scratch)

    def make(self, want: Want, rows: Rows, substitutes: Substitutes, memory: Memory) -> Shard:
        drafter, table = self._drafter, self._table
        drafter.epoch, drafter.substitutes = want.epoch, substitutes.resolve
        draft = drafter.fetch(rows.samples)
        if len(draft):
            draft = apply_all(self._transforms, draft, rows.draws, drafter)
        objects = drafter.placed_objects(draft)
        sizes, mapping = draft.geometry.size, draft.history.then(draft.geometry.affine())
        batch = Batch(
            images=self._images(draft, memory),
            sizes=sizes[:, ::-1].copy(),
            original_sizes=draft.original_sizes[:, ::-1].copy(),
            scales=abs(mapping.scale),
            indices=draft.indices,
            names=table.names_of(draft.indices),
            ids=table.ids_of(draft.indices),
            valid=rows.valid,
            substituted=draft.indices != rows.samples,
            labels=None if table.labels is None else table.labels[draft.indices],
            targets=[{} for _ in range(len(draft))] if objects is None else [one.columns for one in objects],
            extras=self._extras(draft, rows.draws),
            epoch=want.epoch,
            step=want.step,
            _mapping=mapping,
        )
        masks = [one.masks(size) for one, size in zip(objects or (), sizes, strict=False)]
        return Shard(batch, len(draft), [packed for packed in masks if packed])

    def _images(self, draft: Draft, memory: Memory) -> Array:
        output, sizes = self._stream.output, draft.geometry.size
        self._recorder.at("write", "")
        width, height = sizes.max(axis=0, initial=0).tolist()
        shape = output.shape(height, width) if len(draft) else self._info.image_shape or output.shape(0, 0)
        images = memory.empty((len(draft), *shape), output.dtype)
        view = images.transpose(0, 2, 3, 1) if output.layout == "CHW" else images
        self._drafter.renderer("write").write(draft, self._writer, view)
        self._recorder.at("write", "")
        self._recorder.counts["pixels.written"] += images.size // output.channel_count
        self._recorder.counts["pixels.used"] += int(sizes.prod(axis=1).sum())
        return images

    def _extras(self, draft: Draft, draws: Draws) -> dict[str, Any]:
        table, source = self._table, self._stream.source
        extras: dict[str, Any] = {}
        for name, column in table.extras.items():
            rows = column[draft.indices]
            is_text = rows.dtype.kind == "S"
            extras[name] = np.array(texts(rows.ravel()), object).reshape(rows.shape).tolist() if is_text else rows
        if table.labels is not None:
            labels = table.labels[draft.indices]
            extras |= {name: rows[labels] for name, rows in table.lookups.items()}
            extras |= self._stream.order.tables(labels, Draws(draws.keys[:1]).child(Topic.TABLES))
            if isinstance(source, Labelled) and source.one_hot:
                extras["one_hot"] = (labels[:, None] == np.arange(len(table.classes))).astype(np.float32)
        for name in dict.fromkeys(name for own in draft.extras for name in own):
            extras[name] = [own.get(name) for own in draft.extras]
        return extras

    def fill_cache(self, indices: Array, substitutes: Substitutes) -> None:
        self._drafter.substitutes = substitutes.resolve
        draft = self._drafter.fetch(indices)
        reduces = "antialias" in self._info.settings.values()
        for row, index in enumerate(draft.indices.tolist()):
            self._samples.at("decode", index)
            picture = draft.picture(row)
            for reduction in (1, 2, 4, 8) if reduces and picture.reducible else (1,):
                picture.pixels(reduction)

    def record(self, index: int, key: int | None = None) -> object:
        return tuple(self._drafter.fixed_afresh(index, key))

    def stamp(self, index: int) -> object:
        return self._samples.stamp(index)

    def inspect(self, index: int) -> tuple[Counter[int], int, memoryview]:
        self._samples.at("read", index)
        draft = self._drafter.read(np.array([index]))
        content = np.ascontiguousarray(draft.picture(0).pixels()).data
        if not draft.objects:
            return Counter([] if self._table.labels is None else [int(self._table.labels[index])]), 0, content
        whole = twice(draft.original_sizes[0]) * (0, 0, 1, 1)
        kept = draft.objects[0].moved(draft.history[0], whole, None)
        return Counter(kept.columns["labels"].tolist()), len(draft.objects[0]) - len(kept), content


class CollatingBuilder:
    def __init__(self, source: PythonSource, samples: PictureReader, cache: Cache | None) -> None:
        samples.recorder.at("read", source.origin())
        self._samples, self._cache = samples, cache
        with traced(samples.recorder.progress):  # so that a long listing does not pass for a hang
            self._dataset = source.dataset()

    def _sample(self, index: Any, key: int) -> Any:
        self._samples.at("transform", index)
        if self._cache and (hit := self._cache.get(index, 0, None, writable=True)):
            return hit[0]
        seed_globals(index if self._cache else key)  # what is kept must not depend on the epoch that made it
        sample = self._dataset.get(index)
        if self._cache:
            self._cache.put(index, 0, None, sample)
        return sample

    def make(self, want: Want, rows: Rows, substitutes: Substitutes, memory: Memory) -> Shard:
        indices, keys = substitutes.resolve(rows.samples).tolist(), rows.draws.keys.tolist()
        if not indices:
            return Shard(None, 0)
        if self._dataset.get_many:
            seed_globals(keys[0])
            samples = self._dataset.get_many(indices)
        else:
            samples = list(map(self._sample, indices, keys))
        self._samples.recorder.at("write", "")
        seed_globals(keys[0] ^ 1)
        return Shard(collated(samples, self._dataset.collate, memory), len(indices))

    def fill_cache(self, indices: Array, substitutes: Substitutes) -> None:
        for index in substitutes.resolve(indices).tolist():
            self._sample(index, index)

    def record(self, index: int, key: int | None = None) -> object:
        self._samples.at("transform", index)
        seed_globals(index if key is None else key)
        return self._dataset.get(index)

    def stamp(self, index: int) -> object:
        return None

    def inspect(self, index: int) -> tuple[Counter[int], int, memoryview]:
        labels = self._samples.table.labels
        batch = collated([self._sample(index, index)], self._dataset.collate, Memory())
        return Counter([] if labels is None else [int(labels[index])]), 0, serialize.dump(batch)
