"""Chooses the number of workers and the depth while training runs. Like the collector, it has no I/O and no clock.

It grows at once when a rank waits, and shrinks only after a calm time. That time grows whenever shrinking has made a
rank wait, so it cannot oscillate.
"""

import math
from collections import deque
from dataclasses import dataclass

from prefetch.config.sections import MAX_DEPTH, MAX_WORKERS, Runtime

FIRST_DEPTH = 2

_WAITING, _CALM = 0.03, 0.01  # shares of a rank's time
_SATURATED, _COMFORTABLE = 0.75, 0.7  # shares of a worker's time
_MOSTLY_RUNNING = 0.8  # of its busy time. Above it, more workers than cores cannot help.
_MOST_WORKERS_A_CORE = 16
_HEADROOM = 1.5  # times the workers that would just fill the cores, since they do not take turns evenly
_WORTH_IT = 1.05  # the least gain for which more workers than cores are kept
_FIRST_PATIENCE, _LONGEST_PATIENCE = 4.0, 600.0  # seconds


@dataclass(frozen=True)
class Measurement:
    """Of a second or a few. Workers' figures are sums over all local ones."""

    now: float
    steps_per_s: float
    waiting: float  # of the rank that waits most
    busy: float  # workers
    computing: float  # of those
    blocked: float  # of those, the ones that waited for something else than a core
    was_jammed: bool  # whether workers have idled beside a full queue
    least_lead: int  # batches that any rank could have taken without waiting
    worker_bytes: float  # that one more worker would take
    depth_bytes: float  # that one more step of depth would take
    was_stuck: bool = False  # whether a full queue has stood behind one slow shard


class Tuner:
    def __init__(self, runtime: Runtime, cores: int, memory: float) -> None:
        """Workers and queues grow only within `memory` bytes."""
        self.workers = cores if runtime.workers == "auto" else runtime.workers
        self.depth = FIRST_DEPTH if runtime.depth == "auto" else runtime.depth
        self.adapts = [name for name in ("workers", "depth") if getattr(runtime, name) == "auto"]
        self.changes: deque[str] = deque(maxlen=8)
        self._cores, self._memory = cores, memory
        self._calm: list[Measurement] = []
        self._jams = 0  # in a row, among the measurements with waiting
        self._patience, self._has_shrunk = _FIRST_PATIENCE, False
        self._trial: tuple[int, float] | None = None  # the workers and the pace before they grew past the cores
        self._ceiling, self._ceiling_ends, self._hold = MAX_WORKERS, 0.0, 30.0

    def fix(self, name: str, value: int) -> None:
        setattr(self, name, value)
        self.adapts = [other for other in self.adapts if other != name]

    def _change(self, name: str, value: int, measured: Measurement, why: str) -> bool:
        if name not in self.adapts or value == getattr(self, name):
            return False
        self.changes.append(f"At {measured.now:.0f} s, {name} went from {getattr(self, name)} to {value}: {why}.")
        setattr(self, name, value)
        self._calm = []
        return True

    def read(self, measured: Measurement) -> None:
        trial, self._trial = self._trial, None
        if measured.waiting < _CALM:
            self._calm.append(measured)
            if measured.now - self._calm[0].now >= self._patience:
                self._has_shrunk |= self._shrink(measured)
                del self._calm[:1]
            return
        self._calm = []
        if measured.waiting < _WAITING:
            return
        if self._has_shrunk:
            self._patience, self._has_shrunk = min(4 * self._patience, _LONGEST_PATIENCE), False
        if trial and not measured.was_jammed and measured.steps_per_s < _WORTH_IT * trial[1]:
            self._ceiling, self._ceiling_ends, self._hold = trial[0], measured.now + self._hold, 4 * self._hold
            self._change("workers", trial[0], measured, "more of them were no faster")
        else:
            self._grow(measured)

    def _room(self, measured: Measurement, each: float) -> int:
        """For how many more of that size."""
        free = self._memory - self.workers * measured.worker_bytes - self.depth * measured.depth_bytes
        return max(int(free / max(each, 1)), 0)

    def _grow(self, measured: Measurement) -> None:
        waits, busy = f"training waited {measured.waiting:.0%} of the time", measured.busy / self.workers
        # One jam may be a pause for a checkpoint, unless a slow shard was seen to cause it.
        self._jams = (self._jams + 1 + measured.was_stuck) * measured.was_jammed
        if self._jams > 1:
            # Slow samples make measurements rare, so a jam that outlasts a deepening gets a longer stride.
            stride = 2 if busy > _SATURATED else 4 if self._jams == 2 else 8
            wanted = min(stride * self.depth, self.depth + self._room(measured, measured.depth_bytes))
            self._change("depth", min(wanted, MAX_DEPTH), measured, f"{waits}, while workers idled behind a full queue")
        running = max(measured.computing / max(measured.computing + measured.blocked, 1e-9), 1e-3)
        enough = min(_HEADROOM / running, _MOST_WORKERS_A_CORE) * self._cores
        useful = self._cores if running > _MOSTLY_RUNNING else min(round(enough), MAX_WORKERS)
        if running > _MOSTLY_RUNNING and self.workers > useful:
            self._change("workers", useful, measured, "they compute, and only compete for the cores")
        elif busy > _SATURATED:
            needed = math.ceil(measured.busy / max(1 - measured.waiting, 0.25) / 0.85)
            ceiling = self._ceiling if measured.now < self._ceiling_ends else MAX_WORKERS
            wanted = min(needed, useful, ceiling, self.workers + self._room(measured, measured.worker_bytes))
            before = self.workers
            why = f"{waits}, while workers {'computed' if running > _MOSTLY_RUNNING else 'mostly waited for I/O'}"
            if wanted > 1.1 * before or before < wanted <= self._cores:
                is_past_the_cores = self._change("workers", wanted, measured, why) and wanted > self._cores
                self._trial = (max(before, self._cores), measured.steps_per_s) if is_past_the_cores else None

    def _shrink(self, measured: Measurement) -> bool:
        busy, unused = max(one.busy for one in self._calm), min(one.least_lead for one in self._calm)
        needed = max(math.ceil(busy / _COMFORTABLE), 1)
        why = "the trainer is the bottleneck"
        if needed <= 0.75 * self.workers and self._change("workers", needed, measured, f"{why}, and they mostly idled"):
            return True
        depth = max(2 * (self.depth - unused), FIRST_DEPTH)
        return 2 * depth <= self.depth and self._change("depth", depth, measured, f"{why}, and the queue stayed full")
