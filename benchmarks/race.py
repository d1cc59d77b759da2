"""The method: each contender has a process of its own, and they run one at a time, in interleaved rounds."""

import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection as Pipe
from typing import Any

import numpy as np
import psutil

from prefetch.ipc.connection import Connection, running_daemons

WORKERS = 2  # for everyone

# Called in its own process. It yields each batch, or anything with a batch's length, for ever.
Contender = Callable[[], Generator[Any, None, None]]

_WARM_UP = 2.0  # seconds
_RUN_UP = 0.3  # seconds, in which a contender uses up what it prefetched while the others ran
_RUN_UP_STEPS = 12


def _pace(batches: Iterator[Any], seconds: float, least_steps: int = 1) -> float:
    start, images, steps = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - start) < seconds or steps < least_steps:
        images, steps = images + len(next(batches)), steps + 1
    return images / elapsed


def _compete(contender: Contender, referee: Pipe, variables: dict[str, str], run_up_steps: int) -> None:
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # Linux's default, which a spawned process has lost
    with closing(contender()) as batches:
        next(batches)
        referee.send(_pace(batches, _WARM_UP, 3 * _RUN_UP_STEPS))
        while seconds := referee.recv():
            _pace(batches, _RUN_UP, run_up_steps)
            referee.send(_pace(batches, seconds))


def wait_for_quiet() -> None:
    for _ in range(100):
        if psutil.cpu_percent(0.1) < 15:
            return
    raise SystemExit("The machine is busy with something else, so a measurement would mean nothing.")


def cpu_seconds(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def stop_daemons() -> None:
    """The benchmarks have a runtime folder of their own, so these are theirs."""
    for address in running_daemons():
        Connection.to(address).stop()


@dataclass(frozen=True)
class Referee:
    rounds: int
    seconds: float
    run_up_steps: int = _RUN_UP_STEPS  # more than any contender prefetches
    # For each figure so far: the width of the middle half of its rounds, as a share of their median.
    spreads: list[float] = field(default_factory=list)

    def patient(self) -> "Referee":
        """For a difference of a few per cent."""
        return replace(self, rounds=4 * self.rounds)

    def medians(self, trials: Mapping[Any, Callable[[], float]]) -> dict[Any, float]:
        results: dict[Any, list[float]] = {name: [] for name in trials}
        for number in range(self.rounds):
            for name in list(trials)[:: -1 if number % 2 else 1]:
                wait_for_quiet()
                results[name].append(trials[name]())
        quartiles = {name: np.percentile(figures, [25, 50, 75]).tolist() for name, figures in results.items()}
        self.spreads.extend((high - low) / median for low, median, high in quartiles.values())
        return {name: median for name, (_, median, _) in quartiles.items()}

    def race(self, contenders: Mapping[str, Contender]) -> dict[str, float]:
        """Images a second."""
        with ExitStack() as stack:
            stack.callback(stop_daemons)
            return self.medians({name: self._enter(contender, stack) for name, contender in contenders.items()})

    def _enter(self, contender: Contender, stack: ExitStack) -> Callable[[], float]:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torchvision"])  # which saves seconds for each contender
        ours, theirs = context.Pipe()
        process = context.Process(target=_compete, args=(contender, theirs, dict(os.environ), self.run_up_steps))
        process.start()
        theirs.close()
        ours.recv()
        stack.callback(process.join)
        stack.callback(ours.send, 0)

        def lap() -> float:
            ours.send(self.seconds)
            return float(ours.recv())

        return lap


def ahead(pool: Executor, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Generator[Any, None, None]:
    """The results in order, with two tasks under way for each worker."""
    with pool:
        started = deque()
        for task in tasks:
            started.append(pool.submit(function, task))
            if len(started) > 2 * WORKERS:
                yield started.popleft().result()
