"""When a shard is late enough for a local worker to make it too, and what follows for the worker that was overtaken."""

from prefetch.daemon.state import Work, WorkerState

LONGEST_REST = 30.0  # seconds

_LATE = 2  # a shard is late if it still needs this many times as long as an idle worker would
_OVERDUE = 4  # times as long as its worker usually takes
_REST = 4  # times as long as the overtaken shard took
_JITTER = 0.01  # seconds


def is_late(work: Work, local: WorkerState, now: float) -> bool:
    """Whether the local worker is idle, and would be much sooner."""
    worker, pace = work.worker, local.pace(work.lane.stream)
    if local.tasks or worker is None or pace is None:
        return False
    if work.lane.runs.longest > 1 and not worker.remote:  # another worker would have to begin at the keyframe too
        return False
    place, spent = worker.tasks.index(work), now - worker.began
    left = (worker.pace(work.lane.stream) or 0) * (place + 1) - spent
    # What is overdue may take as long again. But a local worker on this very shard has just met a slow sample.
    return max(left, spent if worker.remote or place else 0) > _LATE * pace + _JITTER


def is_overdue(work: Work, local: WorkerState, now: float) -> bool:
    """Whether its remote worker has fallen far behind its own pace, as one that has left does."""
    worker = work.worker
    usual = worker and worker.remote and max(worker.durations.get(work.lane.stream, ()), default=0)
    return bool(worker and usual and now - worker.began > _OVERDUE * usual + _JITTER)


def rest_after(work: Work, worker: WorkerState, took: float) -> float | None:
    """Seconds, if the worker was overtaken for being slow, and not for a slow sample."""
    is_slow = work.was_overtaken and (worker.remote or took <= _LATE * (worker.pace(work.lane.stream) or 0))
    return min(_REST * took, LONGEST_REST) if is_slow else None
