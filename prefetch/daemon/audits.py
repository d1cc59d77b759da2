"""Has a remote worker and a local one make the same shard now and then, and compares their digests."""

import math

from prefetch.daemon.events import Distrust
from prefetch.daemon.state import Audit, Crew, Work, WorkerState

_EVERY = 32  # tasks of a remote worker
_PAUSE = 1.0  # seconds after an audit that was called off, or one that always fails would be asked all the time


class Audits:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._open: set[Audit] = set()

    def is_due(self, worker: WorkerState) -> bool:
        return not worker.is_trusted or (worker.unaudited >= _EVERY and not self._open)

    def begin(self, work: Work, worker: WorkerState) -> Work:
        """Gives the copy for the remote worker. The trainer is to get `work` itself, from a local one."""
        self._crew.take(worker.id).audit = work.audit = Audit(worker)
        self._crew.add(worker)
        self._open.add(work.audit)
        return Work(work.lane, work.request, work.turn, audit=work.audit)

    def note(self, work: Work, digest: str | None, now: float) -> list[Distrust]:
        """`digest` is None if the shard was not made, which calls off its audit."""
        audit, work.audit = work.audit, None
        if audit is None or audit not in self._open:
            return []
        audit.digests += [] if digest is None else [digest]
        if digest is not None and len(audit.digests) < 2:
            return []
        self._open.remove(audit)
        if self._crew.workers.get((worker := audit.worker).id) is not worker:
            return []
        self._crew.take(worker.id).audit = None
        differs = digest is not None and audit.digests[0] != digest
        if digest is None or differs:
            worker.rests_until = max(worker.rests_until, math.inf if differs else now + _PAUSE)
        else:
            worker.is_trusted, worker.unaudited = True, 0
        self._crew.add(worker)
        return [
            Distrust(worker.id, f"step {work.request.step} of epoch {work.request.epoch} of {work.lane.stream}")
        ] * differs
