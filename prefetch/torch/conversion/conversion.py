"""Makes one batch of a converted loader. If a short cut fails, the batch is made again without it.

So whatever goes wrong, and even if the user's code catches the error, the result is what the libraries give.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from prefetch.config.sections import PictureCacheGb
from prefetch.shard.contents import Shard
from prefetch.torch.conversion import arrays
from prefetch.torch.conversion.attempt import Attempt, Findings, answering_for
from prefetch.torch.conversion.composes import whole_stack
from prefetch.torch.conversion.deferred import Deferred, finished
from prefetch.torch.conversion.interposing import interposed
from prefetch.torch.conversion.pillow_images import fill_those_left
from prefetch.torch.dataloader import DataLoader, plain_stream_of
from prefetch.torch.sampled_stream import SampledStream
from prefetch.workers.assembly.plain_datasets import DatasetTask, run_dataset
from prefetch.workers.pixels.picture_cache import PictureCache


@dataclass
class Conversion:
    """The settings of one call of `convert`, and what its trial has found."""

    picture_cache_gb: PictureCacheGb
    findings: Findings = field(default_factory=Findings)

    def sampled_stream(self, loader: DataLoader[Any]) -> SampledStream:
        dataset = ConvertedDataset(self.findings, loader, trainer=os.getpid())
        return replace(plain_stream_of(loader), run_dataset=dataset.run, picture_cache_gb=self.picture_cache_gb)


@dataclass
class ConvertedDataset:
    """Runs a loader's dataset while our answers stand in place of the libraries' functions."""

    findings: Findings
    loader: Any
    trainer: int  # its process id
    is_trial: bool = False
    latest: Attempt | None = None  # kept only for the trial

    def run(self, task: DatasetTask, translates: bool = True) -> Shard:
        """After a failure it tries again: with what it has learnt, then without deferring, then with no short cut."""
        if not task.keys:
            return run_dataset(task)
        recorder = task.reader.recorder
        picture_cache = task.reader.storage.picture_cache or PictureCache(recorder)
        # Whether draws are repeated is found anew for each batch, so that none depends on its worker's earlier ones.
        findings, unreadable = replace(self.findings), set[bytes]()
        task.reader.dataset.seed(task.seeds[0])
        seed = random.getrandbits(62)
        with interposed(for_good=os.getpid() != self.trainer):
            while True:
                attempt = Attempt(findings, recorder, picture_cache, seed, unreadable, translates, self.is_trial)
                attempt.translates &= findings.speeds_up
                known_before = len(unreadable), findings.repeats_draws
                self.latest = attempt if self.is_trial else None
                if not findings.speeds_up:
                    return self._try(attempt, task)
                with suppress(Exception):  # if the libraries raise it too, the last attempt does
                    shard = self._try(attempt, task)
                    if not attempt.has_failed:
                        return shard
                if known_before == (len(unreadable), findings.repeats_draws):
                    had_deferred = findings.defers and attempt.deferred
                    findings.defers, findings.speeds_up = False, bool(had_deferred)

    def _try(self, attempt: Attempt, task: DatasetTask) -> Shard:
        task.memory.clear()
        try:
            with answering_for(attempt):
                shard = self._from_arrays(attempt, task) or run_dataset(task)
            if attempt.deferred:
                shard.value = finished(shard.value, task.memory, task.offloader)
                self._render_those_left(attempt)
            return shard
        finally:
            fill_those_left(attempt)
            attempt.renderers.clear()
            attempt.recorder.warnings.clear()  # those of our decoders, where the library's say nothing

    def _render_those_left(self, attempt: Attempt) -> None:
        """The dataset has kept them, or they lie in an object that we cannot look into."""
        for reference in attempt.deferred:
            if isinstance(tensor := reference(), Deferred):
                tensor.value()
                attempt.has_failed = True
                self.findings.defers = False  # for later batches too

    def _from_arrays(self, attempt: Attempt, task: DatasetTask) -> Shard | None:
        dataset, collate = self.loader.dataset, getattr(self.loader.collate_fn, "function", self.loader.collate_fn)
        transform = arrays.shared_transform(dataset) if attempt.translates and collate is default_collate else None
        if transform is None:
            return None
        try:
            images, labels = arrays.rows_of(dataset, task.keys)
        except ValueError:
            return None
        stack = whole_stack(attempt, transform, images)
        return None if stack is None else Shard([stack, torch.from_numpy(labels)], len(labels))
