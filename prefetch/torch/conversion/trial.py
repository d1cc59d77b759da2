"""Tries a converted loader on a few of its samples, to see which short cuts are safe for it and to report on them.

The trial runs in a fork, so that nothing which the dataset opens, counts or keeps is left in the trainer.
"""

import multiprocessing.util
import os
import pickle
import select
import signal
import stat
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from prefetch.ipc.serialize import Memory
from prefetch.system.forking import Fork, open_descriptors
from prefetch.torch.conversion.arrays import leaves_of
from prefetch.torch.conversion.attempt import Attempt, Findings
from prefetch.torch.conversion.conversion import ConvertedDataset
from prefetch.torch.conversion.deferred import Deferred
from prefetch.torch.dataloader import DataLoader, set_up_worker, user_dataset_of
from prefetch.workers.assembly.plain_datasets import DatasetTask
from prefetch.workers.faults import SampleFailure
from prefetch.workers.index.table import Table
from prefetch.workers.reading.base import Storage
from prefetch.workers.reading.dataset_reader import DatasetReader
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.dataloader_stream import DataLoaderSource

_SAMPLES = 4
_PATIENCE = 20.0  # seconds
_FEW_SECONDS = 1.0  # if a few samples take longer, they are not compared with the libraries as a whole
_OWN_CODE = "your own code"
_STAGE_LABELS = {"decode": "decoding", "write": "prefetchd's transforms", "transform": _OWN_CODE}


class Outcome(NamedTuple):
    findings: Findings
    report: list[str]
    defers_a_stack: bool = True


def trial_of(loader: DataLoader[Any]) -> Outcome:
    name = _name_of(loader.dataset)
    failure = "the trial needs Linux"
    if sys.platform == "linux":
        reading, writing = os.pipe()
        fork = Fork(partial(_in_the_fork, loader, writing), without=[1, 2])
        os.close(writing)
        with open(reading, "rb") as answers:
            poller = select.poll()
            poller.register(answers, select.POLLIN)
            answer: Outcome | str = f"a few samples took over {_PATIENCE:g} s"
            with suppress(EOFError):
                answer = pickle.load(answers) if poller.poll(1000 * _PATIENCE) else answer
        with suppress(ProcessLookupError):
            os.killpg(fork.pid, signal.SIGKILL)
        fork.wait()
        if isinstance(answer, Outcome):
            return answer
        failure = answer
    return Outcome(
        Findings(), [f"prefetchd will speed up the calls that it knows in {name}, but could not try it: {failure}."]
    )


def _name_of(dataset: Any) -> str:
    return " and ".join(dict.fromkeys(type(leaf).__name__ for leaf in leaves_of(dataset)))


def _in_the_fork(loader: DataLoader[Any], answers: int) -> None:
    _stop_sharing_descriptors(open_descriptors() - {answers})
    torch.set_num_threads(1)
    answer: Outcome | str
    try:
        set_up_worker(loader.dataset, loader.num_workers, 0, loader.worker_init_fn, 0)
        answer = _Trial(loader).run()
    except Exception as error:
        cause = error.error if isinstance(error, SampleFailure) else error
        answer = f"{type(cause).__name__}: {cause}"[:200]
    multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]  # which sends what it has put into queues
    with open(answers, "wb") as file:
        pickle.dump(answer, file)


def _stop_sharing_descriptors(descriptors: set[int]) -> None:
    """Or the trial would move the trainer's place in its open files, and speak on its connections."""
    import fcntl

    for fd in descriptors:
        with suppress(OSError):
            if stat.S_ISREG(mode := os.fstat(fd).st_mode):
                own = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL))
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISSOCK(mode):
                own = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(own, fd)
            os.close(own)


class _Trial:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._source = DataLoaderSource(type(loader.dataset).__name__, given=user_dataset_of(loader))
        count = len(loader.dataset)  # type: ignore[arg-type]
        wanted = min(_SAMPLES, loader.batch_size or _SAMPLES) if loader._auto_collation else 1
        self._keys = np.linspace(0, count - 1, min(wanted, count)).astype(int).tolist()

    def _batch(self, findings: Findings, translates: bool = True) -> tuple[list[Any], Attempt, float]:
        """The batch's leaves, the attempt that made it, and the seconds that it took."""
        recorder, start = Recorder(), time.perf_counter()
        reader = DatasetReader(self._source, Table(1), Storage(recorder))
        task = DatasetTask(reader, self._keys, list(range(len(self._keys))), Memory())
        dataset = ConvertedDataset(findings, self._loader, trainer=0, is_trial=True)
        with recorder.working_on(_OWN_CODE):
            shard = dataset.run(task, translates)
        assert dataset.latest
        return list(_leaves(shard.value)), dataset.latest, time.perf_counter() - start

    def run(self) -> Outcome:
        findings = Findings()
        deferred, attempt, _ = self._batch(findings)
        findings.repeats_draws = attempt.findings.repeats_draws
        findings.defers &= attempt.findings.defers or not attempt.findings.speeds_up
        theirs, _, seconds = self._batch(Findings(speeds_up=False))
        reason = ""
        if seconds < _FEW_SECONDS:
            # A dataset may have generators or counters of its own, so only what repeats can be compared.
            again = self._batch(Findings(speeds_up=False))[0]
            repeats = [_is_close(*pair, 0) for pair in zip(theirs, again, strict=False)]
            if not _agree(self._batch(findings, translates=False)[0], theirs, repeats, 0.02):
                findings.speeds_up, reason = False, " Its results would have changed."
            findings.defers &= _agree(deferred, self._batch(replace(findings, defers=False))[0], repeats, 0)
            if findings.speeds_up and (attempt.answered or attempt.outcomes):
                timed = self._batch(findings)[1]
                attempt.recorder, attempt.defers_a_stack = timed.recorder, timed.defers_a_stack
        is_faster = findings.speeds_up and attempt.findings.speeds_up
        report = _report(_name_of(self._loader.dataset), attempt, is_faster, reason)
        return Outcome(findings, report, is_faster and findings.defers and attempt.defers_a_stack)


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """Everything in a batch, and the type of each thing."""
    yield type(value)
    is_object = hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | Image.Image | type)
    if depth < 8 and (isinstance(value, Mapping | list | tuple) or is_object):
        parts = (
            value.values()
            if isinstance(value, Mapping)
            else value
            if isinstance(value, list | tuple)
            else vars(value).values()
        )
        for part in parts:
            yield from _leaves(part, depth + 1)
    else:
        yield value.value() if isinstance(value, Deferred) else value


def _is_close(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Arrays may differ on average by that share of their deviation, which for a photo is about one grey level."""
    if not isinstance(theirs, torch.Tensor | np.ndarray | Image.Image | float):
        return not isinstance(theirs, int | str | bytes | type) or (type(ours) is type(theirs) and ours == theirs)
    with suppress(TypeError, ValueError, RuntimeError):
        first, second = (np.asarray(one, np.float64) for one in (ours, theirs))
        allowed = tolerance * (second.std() if second.size > 1 else abs(second).sum())
        return first.shape == second.shape and not (second.size and abs(first - second).mean() > allowed)
    return True


def _agree(ours: list[Any], theirs: list[Any], repeats: list[bool], tolerance: float) -> bool:
    pairs = zip(ours, theirs, repeats, strict=False)
    return len(ours) != len(theirs) or all(_is_close(one, other, tolerance) for one, other, counts in pairs if counts)


def _report(name: str, attempt: Attempt, is_faster: bool, reason: str) -> list[str]:
    if not is_faster or not (attempt.answered or attempt.outcomes):
        lines = [f"prefetchd runs {name} as it is written, and speeds up none of its calls.{reason}"]
    else:
        lines = [
            f"prefetchd runs {name} as it is written, and speeds up: {', '.join(attempt.answered) or 'these steps'}."
        ]
        for outcomes in attempt.outcomes:
            lines += ["The steps of a Compose become:", *(f"  {step:<34} {outcome}" for step, outcome in outcomes)]
        if attempt.findings.repeats_draws and attempt.outcomes:
            lines.append(
                "Random steps are left to the library, since the dataset seeds or rewinds the generators itself."
            )
    seconds: Counter[str] = Counter()
    for stage, spent in attempt.recorder.stopwatch.figures().items():
        label = stage.removeprefix("seconds.")
        seconds[_STAGE_LABELS.get(label, label)] += spent  # type: ignore[assignment]
    del seconds["comparing"]
    shares = [
        f"{label} ({spent / seconds.total():.0%})"
        for label, spent in seconds.most_common(3)
        if spent > seconds.total() / 10
    ]
    return [*lines, f"Before the picture cache, most of the time goes to: {', '.join(shares)}."] if is_faster else lines
