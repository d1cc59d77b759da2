"""The way of a sample: read, transform, render, pack. Start with `Stages.make`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from prefetch.config.streams import Stream
from prefetch.ipc.serialize import Memory
from prefetch.shard.contents import Shard
from prefetch.workers.assembly.collating import collate_batch
from prefetch.workers.assembly.offloading import Offloader
from prefetch.workers.assembly.packing import pack
from prefetch.workers.assembly.partners import RecentPartners, TaskPartners
from prefetch.workers.assembly.plain_datasets import DatasetTask, run_dataset
from prefetch.workers.assembly.rendering import render
from prefetch.workers.assembly.substitution import Substitutes
from prefetch.workers.assembly.tasks import Task
from prefetch.workers.assembly.transforming import transform
from prefetch.workers.indexing.build import StreamIndex
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.writer import PixelWriter
from prefetch.workers.reading.base import Reader, Storage, no_cache
from prefetch.workers.reading.dataset_reader import DatasetReader
from prefetch.workers.reading.opening import open_source, open_stream
from prefetch.workers.sources.base import source_of
from prefetch.workers.sources.dataloader_stream import DataLoaderStream
from prefetch.workers.storage.checked_jpegs import CheckedJpegs
from prefetch.workers.storage.recent import WorkerMemory
from prefetch.workers.transforms.base import Context


class Stages:
    def __init__(self, stream: Stream, index: StreamIndex, storage: Storage, shared: WorkerMemory) -> None:
        self.stream, self.index, self.recorder, self._shared = stream, index, storage.recorder, shared
        self._writer = PixelWriter(stream.output, *index.info.normalization)
        self._collation, self._arena = None, shared.arena
        self._run_dataset: Callable[[DatasetTask], Shard] = run_dataset
        if isinstance(stream, DataLoaderStream):
            stream.setup.run()
            self._collation, self._arena = stream.collation, None  # a DataLoader's arena ends with each epoch
            self._run_dataset = stream.run_dataset or run_dataset  # `convert` gives `ConvertedDataset.run`
        self.reader = open_stream(stream, index.table, self._writer, storage)

    def make(self, task: Task, substitutes: Substitutes, memory: Memory) -> Shard:
        """Makes a task's shard in `memory`."""
        indices, seeds = substitutes.resolve(task.rows.samples), task.rows.draws.keys
        offloader = self._offloader_for(task)
        if isinstance(self.reader, DatasetReader) and not self.index.table.gives_samples:
            # A plain dataset does the work of all four stages itself. See `plain_datasets.py`.
            return self._run_dataset(DatasetTask(self.reader, indices.tolist(), seeds.tolist(), memory, offloader))
        context = self._context_for(task, substitutes)
        # A collation that copies the images needs none of them in the slot.
        pixel_memory = Memory() if self._collation and not self._collation.keeps_images else memory

        # Images are opened, but not yet decoded. With `materialize`, they come as the transforms before it leave them.
        draft = self.reader.read(indices, seeds)
        # Transforms draw their parameters, move the targets, and add steps to each sample's program.
        # Those that need other samples or pixels, such as mosaic or the user's own, get them from `context`.
        views = transform(draft, task, self.stream, context)
        # The programs run: they decode what shows, and write it into memory.
        pixels = render(views, self.stream, self.index, context.renderer, offloader, pixel_memory)
        # The pixels, labels, targets and names become a Batch.
        shard = pack(views, pixels, task, self.stream, self.index.table, self.recorder)
        # For a DataLoader, the Batch takes the structure that the user's loop expects.
        return collate_batch(shard, self._collation, self.index.info.legend(), memory) if self._collation else shard

    def _context_for(self, task: Task, substitutes: Substitutes) -> Context:
        recent = RecentPartners(self._shared, task, self.stream.batch_size) if task.is_planned else None
        has_copies = getattr(self.stream.order, "repeats", 1) > 1
        renderer = Renderer(self._writer, self.recorder, recent, has_copies)
        partners = TaskPartners(task, self.reader, substitutes)
        return Context(task.epoch, task.step_draws, renderer, partners, self.index.form.has_range)

    def _offloader_for(self, task: Task) -> Offloader | None:
        if task.offload is None:
            return None
        return Offloader(task.offload, self._writer, self._checked_jpegs, self.recorder, task.is_checked)

    @cached_property
    def stored_reader(self) -> Reader:
        """For `check`: it gives the numbers that the images store."""
        form = replace(self.index.form, keeps_stored=True)
        return open_source(
            source_of(self.stream), self.index.table, replace(self.reader.storage, cache=no_cache, form=form)
        )

    @cached_property
    def _checked_jpegs(self) -> CheckedJpegs:
        return CheckedJpegs(self._arena)
