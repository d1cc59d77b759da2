"""Sums up each second or few of the daemon's work for the tuner."""

from collections import Counter

from prefetch.daemon.collector import Collector
from prefetch.daemon.local_workers import LocalWorkers
from prefetch.daemon.monitor import Monitor
from prefetch.daemon.tuner import Measurement

_SECONDS, _STEPS = 1.0, 3  # the least that a measurement spans
_PAUSE = 5.0  # seconds without a step or a task, such as for a checkpoint, which tell nothing


class Measurements:
    def __init__(self, collector: Collector, monitor: Monitor, workers: LocalWorkers) -> None:
        self._collector, self._monitor, self._workers = collector, monitor, workers
        self._begin(0.0)

    def _totals(self) -> Counter[object]:
        totals: Counter[object] = Counter()
        for session, meter in self._monitor.sessions.items():
            totals.update({"steps": meter.totals["steps"], session: meter.totals["waited"]})
        for worker in self._workers.children.keys() & self._monitor.workers.keys():
            worker_totals = self._monitor.workers[worker].totals
            totals.update({key: worker_totals[key] for key in ("busy", "cpu", "running", "shards")})
        return totals

    def _begin(self, now: float) -> None:
        self._since = self._active_at = now
        self._before, self._steps = self._totals(), 0
        self._members = {*self._workers.children, *self._monitor.sessions}
        self._was_jammed = self._was_stuck = False
        self._least_lead = 1 << 30

    def at(self, now: float) -> Measurement | None:
        """Call it at each tick. It gives a measurement once enough has happened with the same workers and trainers."""
        collector, children = self._collector, self._workers.children
        totals = self._totals()
        totals.subtract(self._before)
        idle = sum(collector.knows(worker) and not collector.current_task(worker) for worker in children)
        if idle < len(children) or totals["steps"] > self._steps:
            self._active_at, self._steps = now, totals["steps"]
        is_starting = any(
            (child.settled_memory is None and collector.current_task(one)) or not child.joined
            for one, child in children.items()
        )
        if is_starting or self._members != {*children, *self._monitor.sessions} or now - self._active_at > _PAUSE:
            self._begin(now)
            return None
        sessions = [session for session in collector.sessions.values() if session.tickets]
        for session in sessions:
            is_jammed, lead = (
                bool(idle) and session.ready() >= collector.depth * session.lane.runs.longest,
                session.lead(),
            )
            self._was_jammed |= is_jammed
            self._was_stuck |= is_jammed and not lead
            self._least_lead = min(self._least_lead, lead)
        seconds = now - self._since
        if seconds < _SECONDS or totals["steps"] < _STEPS or totals["shards"] < len(children):
            return None
        shard_bytes = collector.reserved / max(collector.slots_in_use, 1)
        longest_run = max((session.lane.runs.longest for session in sessions), default=1)
        measurement = Measurement(
            now,
            totals["steps"] / seconds,
            min(max(totals[session] for session in self._monitor.sessions) / seconds, 1),
            totals["busy"] / seconds,
            totals["cpu"] / seconds,
            max(totals["busy"] - totals["running"], 0) / seconds,
            self._was_jammed,
            self._least_lead,
            max(child.private_memory() for child in children.values()) + longest_run * shard_bytes,
            shard_bytes * len(sessions),
            self._was_stuck,
        )
        self._begin(now)
        return measurement
