"""Runs: steps that one worker makes in a row, because each is much cheaper right after the one before it.

That is so for every frame of a video, where a worker that begins anew has to decode from the last keyframe. So that all
workers have a run each, trainers ask that much further ahead.
"""

from dataclasses import dataclass

from prefetch.daemon.events import WorkerId
from prefetch.ipc.protocol import ShardRequest

_LONGEST = 32  # steps
_MEMORY = 384 << 20  # bytes, for the shards of one run


@dataclass(slots=True)
class Runs:
    """Which worker has one lane's current run, and how long a run may be."""

    cheap_starts: frozenset[int] = frozenset()  # the steps with which a run best begins. Without any, it has no runs.
    longest: int = 1  # steps
    _worker: WorkerId | None = None  # of the latest run
    _next: tuple[int, int] | None = None  # its next epoch and step
    _length: int = 0
    _largest_shard: int = 1  # bytes

    def note_shard(self, request: ShardRequest, size: int) -> None:
        """Runs grow by degrees, since the first shard to be made may be an epoch's short last one."""
        if self.cheap_starts and request.indices is None:
            self._largest_shard = max(self._largest_shard, size)
            self.longest = max(min(_MEMORY // self._largest_shard, 2 * self.longest, _LONGEST), 1)

    def worker_for(self, request: ShardRequest) -> WorkerId | None:
        """None if a new run begins with it. One that is half done ends early, where the next begins cheaply."""
        limit = self.longest / 2 if request.step in self.cheap_starts else self.longest
        goes_on = self._length < limit and (request.epoch, request.step) == self._next and request.indices is None
        return self._worker if goes_on else None

    def note_task(self, request: ShardRequest, worker: WorkerId) -> None:
        self._length = self._length + 1 if self.worker_for(request) == worker else 1
        self._worker, self._next = worker, (request.epoch, request.step + 1)
