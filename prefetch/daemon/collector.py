"""The collector: a state machine without I/O or a clock. Events go in and commands come out.

Trainers say which shards they want, a few ahead, and the collector decides who makes each, when, and into which slot.
It knows nothing of epochs or data. `check` states its invariants.
"""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from prefetch.config.sections import Runtime
from prefetch.daemon import events
from prefetch.daemon.audits import Audits
from prefetch.daemon.events import Assign, Command, Dismiss, Event, Free, SessionId, Tell, WorkerId
from prefetch.daemon.lateness import LONGEST_REST, is_late, is_overdue, rest_after
from prefetch.daemon.runs import Runs
from prefetch.daemon.state import Crew, Lane, Phase, SessionState, Slot, Work, WorkerState
from prefetch.daemon.tuner import FIRST_DEPTH
from prefetch.ipc.arena import FIRST_SHARD_SLOT
from prefetch.ipc.protocol import Assignment, Failure, Ready, Refused

_STRIKES_A_SAMPLE = 3
_STRIKES_A_SHARD = 10
_TRIM_EVERY = 5.0  # seconds
_SPARE_SLOTS = 2


class Collector:
    def __init__(self, runtime: Runtime) -> None:
        self.sessions: dict[SessionId, SessionState] = {}
        self.reserved = 0  # bytes, in all slots
        self.depth = FIRST_DEPTH if runtime.depth == "auto" else runtime.depth
        self.late_shards = 0
        self.is_traced = False
        self.awaited_streams: set[str] = set()  # those for which training has lately waited
        self._now = self._trimmed_at = 0.0
        self._runtime = runtime
        self._crew = Crew()
        self._audits = Audits(self._crew)
        self._lanes: dict[tuple[str, int, int], Lane] = {}
        self._gathering: dict[Work, float] = {}  # with the time of the first ask, oldest first
        self._queues: dict[bool, list[tuple[int, int, Work]]] = {True: [], False: []}  # heaps, by `local_only`
        self._serial = itertools.count()
        self._turn = 0
        self._slot_count = 0
        self._unused_numbers: list[int] = []
        self._commands: list[Command] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Attached: self._attached,
            events.Asked: self._asked,
            events.Needed: self._needed,
            events.Released: self._released,
            events.Detached: self._detached,
            events.Joined: self._joined,
            events.Finished: self._finished,
            events.Failed: self._failed,
            events.OutOfMemory: self._out_of_memory,
            events.Retiring: self._retiring,
            events.Lost: self._lost,
            events.Tick: self._tick,
        }

    def handle(self, event: Event, now: float | None = None) -> list[Command]:
        self._now = self._now if now is None else now
        self._handlers[type(event)](event)
        if self._crew.remotes:
            self._copy_next(is_overdue)
        self._dispatch()
        if (local := self._crew.least_loaded(local_only=True)) and not local.tasks:
            self._copy_next(is_late)
        commands, self._commands = self._commands, []
        return commands

    def window(self, session: SessionState) -> int:
        """How many shards a trainer should keep asked for: `depth` ready ones, and its share of those in the making."""
        local_workers = len(self._crew.workers) - self._crew.remotes
        in_runs = local_workers * (session.lane.runs.longest - 1)
        in_the_making = self._crew.credits - len(self._crew.workers) + in_runs
        return self.depth + max(-(-in_the_making // min(session.lane.world_size, len(self._lanes))), 1)

    @property
    def slots_in_use(self) -> int:
        return self._slot_count - len(self._unused_numbers)

    def knows(self, worker: WorkerId) -> bool:
        return worker in self._crew.workers

    def current_task(self, worker: WorkerId) -> Assignment | None:
        tasks = self._crew.workers[worker].tasks if self.knows(worker) else None
        return self._task(tasks[0]) if tasks else None

    # Trainers

    def _attached(self, event: events.Attached) -> None:
        key = event.stream, event.rank, event.world_size
        lane = self._lanes.setdefault(key, Lane(*key, runs=Runs(event.cheap_starts)))
        session = self.sessions[event.session] = SessionState(event.session, lane, self._runtime.share)
        lane.sessions.add(session)

    def _asked(self, event: events.Asked) -> None:
        session, ticket, request = self.sessions[event.session], event.ticket, event.request
        if ticket in session.tickets:
            return
        # Sessions take turns, so one that asks far ahead does not starve another.
        session.turn = max(session.turn + 1, self._turn)
        shareable = self._runtime.share > 1 and request.indices is None and not event.local_only
        work = session.lane.shareable.get(request) if shareable else None
        if work is None:
            work = Work(session.lane, request, 0 if event.local_only else session.turn, local_only=event.local_only)
            self._gathering[work] = event.now
            if shareable:
                session.lane.shareable[request] = work
        session.tickets[ticket] = work
        work.holders[session, ticket] = None
        for holder in (jobs := _jobs(work)):
            holder.party = max(holder.party, len(jobs))
        if work.phase is Phase.READY:
            self._announce(work, session, ticket)
        elif work.phase is Phase.GATHERING and (not shareable or _is_gathered(work)):
            self._admit(work)

    def _needed(self, event: events.Needed) -> None:
        if work := self.sessions[event.session].tickets.get(event.ticket):
            work.needed = True
            if work.phase is Phase.PARKED:
                self._queue(work)

    def _released(self, event: events.Released) -> None:
        session = self.sessions[event.session]
        session.taken = session.taken if event.taken is None else event.taken
        for ticket in event.tickets:
            if work := session.tickets.pop(ticket, None):
                del work.holders[session, ticket]
                if not work.holders and work.phase is not Phase.RUNNING:
                    self._end(work)

    def _detached(self, event: events.Detached) -> None:
        session = self.sessions[event.session]
        lane = session.lane
        self._released(events.Released(session.id, list(session.tickets)))
        del self.sessions[session.id]
        lane.sessions.remove(session)
        self._free_idle(lane)
        if not lane.sessions:
            del self._lanes[lane.stream, lane.rank, lane.world_size]
        for other in lane.sessions:
            other.party = min(other.party, len(lane.sessions))
        for work in [work for work in self._gathering if _is_gathered(work)]:
            self._admit(work)

    def _tick(self, event: events.Tick) -> None:
        for work, since in list(self._gathering.items()):
            if event.now - since >= self._runtime.share_wait:
                for session in (jobs := _jobs(work)):
                    session.party = min(session.party, len(jobs))
            if _is_gathered(work):
                self._admit(work)
        has_a_local_worker = any(w.credits and not w.remote and not w.rests_until for w in self._crew.workers.values())
        self._wake(event.now if has_a_local_worker else event.now + LONGEST_REST)
        if event.now - self._trimmed_at >= _TRIM_EVERY:  # give back the slots that a deeper queue has left
            self._trimmed_at = event.now
            for lane in self._lanes.values():
                kept = sum(max(self.window(one) - len(one.tickets), 0) + _SPARE_SLOTS for one in lane.sessions)
                while len(lane.idle) > kept:
                    self._free(lane.idle.pop(0))

    # Workers

    def _wake(self, until: float) -> None:
        """Ends the rests that would end by then."""
        for worker in [worker for worker in self._crew.workers.values() if 0 < worker.rests_until <= until]:
            self._crew.take(worker.id).rests_until = 0
            self._crew.add(worker)

    def _joined(self, event: events.Joined) -> None:
        self._crew.add(WorkerState(event.worker, event.remote, is_trusted=not event.remote))

    def _answered(self, worker_id: WorkerId, done: events.Finished | None = None) -> tuple[Work, WorkerState]:
        worker = self._crew.take(worker_id)
        work, took, worker.began = worker.tasks.popleft(), self._now - worker.began, self._now
        work.worker = None
        if done:
            worker.durations.setdefault(work.lane.stream, deque(maxlen=3)).append(took)
            rest = rest_after(work, worker, took)  # and after it, one task at a time until it is in time again
            worker.credits = worker.credits and (done.credits if rest is None else 1)
            worker.rests_until = max(worker.rests_until, 0 if rest is None else self._now + rest)
        self._keep_or_dismiss(worker)
        self._commands += self._audits.note(work, done.digest or None if done else None, self._now)
        return work, worker

    def _keep_or_dismiss(self, worker: WorkerState) -> None:
        if worker.credits or worker.tasks:
            self._crew.add(worker)
        else:
            self._commands.append(Dismiss(worker.id))

    def _finished(self, event: events.Finished) -> None:
        work, worker = self._answered(event.worker, event)
        if worker.rests_until == math.inf:  # it has failed an audit
            self._retry(work, local_only=True)
            return
        if (original := work.original) and (late := original.worker) and original.holders:
            # They change places, so the late worker goes on writing into a slot that nobody will read.
            late.tasks[late.tasks.index(original)] = work
            work.slot, original.slot = original.slot, work.slot
            work.worker, work.original, work.was_overtaken, original.worker = late, None, True, None
            work = original
            self.late_shards += 1
        assert work.slot
        growth = max(event.size - work.slot.reserved, 0)
        work.slot.reserved += growth
        self.reserved += growth
        work.lane.runs.note_shard(work.request, event.size)
        work.phase, work.size, work.made_remotely = Phase.READY, event.size, worker.remote
        for session, ticket in work.holders:
            self._announce(work, session, ticket)
        if not work.holders:
            self._end(work)

    def _failed(self, event: events.Failed) -> None:
        work, worker = self._answered(event.worker)
        if worker.remote:  # the fault may be that machine's
            self._retry(work, local_only=True)
        else:
            self._refuse(work, event.failure)

    def _out_of_memory(self, event: events.OutOfMemory) -> None:
        work, _ = self._answered(event.worker)
        if work.last_resort and not any(lane.idle for lane in self._lanes.values()):
            remedy = f"Lower streams.{work.lane.stream}.batch_size or runtime.workers, or use output.dtype: uint8."
            self._refuse(work, Failure("daemon", f"A shard does not fit: {event.reason}. {remedy}"))
            return
        assert work.slot
        self._free(work.slot)
        work.slot = None
        if work.last_resort:
            for lane in self._lanes.values():
                self._free_idle(lane)
        if work.needed or not work.holders:
            self._retry(work)
        else:
            self._park(work)

    def _retiring(self, event: events.Retiring) -> None:
        worker = self._crew.take(event.worker)
        worker.credits = 0
        self._keep_or_dismiss(worker)

    def _lost(self, event: events.Lost) -> None:
        worker = self._crew.take(event.worker)
        for work in worker.tasks:
            work.worker = None
            self._commands += self._audits.note(work, None, self._now)
        if worker.tasks and not worker.remote:
            work = worker.tasks[0]
            work.strikes.append(event.sample)
            on_sample = work.strikes.count(event.sample) if event.sample else 0
            if on_sample >= _STRIKES_A_SAMPLE or len(work.strikes) >= _STRIKES_A_SHARD:
                what = event.sample or f"Step {work.request.step} of epoch {work.request.epoch}"
                message = f"{what} has cost {len(work.strikes)} workers in a row. The last one {event.cause}."
                self._refuse(worker.tasks.popleft(), Failure("sample", message))
        for work in worker.tasks:
            self._retry(work, local_only=worker.remote)

    # The life of a work

    def _admit(self, work: Work) -> None:
        del self._gathering[work]
        if work.lane.parked and not work.needed:
            self._park(work)
        else:
            self._queue(work)

    def _park(self, work: Work) -> None:
        work.phase = Phase.PARKED
        work.lane.parked[work] = None

    def _queue(self, work: Work) -> None:
        work.lane.parked.pop(work, None)
        work.phase = Phase.QUEUED
        heapq.heappush(self._queues[work.local_only], (work.turn, next(self._serial), work))

    def _retry(self, work: Work, local_only: bool = False) -> None:
        work.local_only |= local_only
        if work.holders:
            self._queue(work)
        else:
            self._end(work)

    def _dispatch(self) -> None:
        for local_only, queue in self._queues.items():
            while queue and (worker := self._worker_of_run(queue[0][2]) or self._crew.least_loaded(local_only)):
                turn, _, work = heapq.heappop(queue)
                if work.phase is Phase.QUEUED:
                    self._turn = max(self._turn, turn)
                    if worker.remote and self._audits.is_due(worker):
                        self._assign(self._audits.begin(work, worker), worker)
                        self._retry(work, local_only=True)
                        self._dispatch()
                        return
                    work.lane.runs.note_task(work.request, worker.id)
                    self._assign(work, worker)

    def _worker_of_run(self, work: Work) -> WorkerState | None:
        """A local worker takes the rest of its run, whatever its load, unless it is retiring or has been late."""
        worker = self._crew.workers.get(work.lane.runs.worker_for(work.request) or b"")
        return worker if worker and worker.credits > 1 and not (worker.remote or worker.rests_until) else None

    def _assign(self, work: Work, worker: WorkerState) -> None:
        work.phase, work.last_resort, work.worker = Phase.RUNNING, work.needed, worker
        work.slot = work.slot or (work.lane.idle.pop() if work.lane.idle else self._new_slot())
        self._crew.take(worker.id).tasks.append(work)
        worker.began = self._now if len(worker.tasks) == 1 else worker.began
        worker.unaudited += 1
        self._crew.add(worker)
        self._commands.append(Assign(worker.id, self._task(work)))

    def _copy_next(self, is_due: Callable[[Work, WorkerState, float], bool]) -> None:
        """Has a local worker also make a shard that training needs next."""
        for session in self.sessions.values():
            for work in itertools.islice(session.awaited(), 2):
                if not (local := self._crew.least_loaded(local_only=True)):
                    return
                # A dataset that is asked by index may count its calls, as it can with PyTorch.
                if not (work.has_copy or work.audit or work.request.indices) and is_due(work, local, self._now):
                    work.has_copy = True
                    self._assign(Work(work.lane, work.request, work.turn, original=work), local)

    def _task(self, work: Work) -> Assignment:
        assert work.slot
        # Prefetching leaves room for each trainer to hold one batch while the next is made.
        spare = 0 if work.last_resort else 2 * len(self.sessions)
        lane, slot = work.lane, work.slot
        place = lane.stream, work.request, lane.rank, lane.world_size
        flags = work.audit is not None, self.is_traced, lane.stream in self.awaited_streams
        return Assignment(*place, slot.number, slot.reserved, spare, *flags)

    def _announce(self, work: Work, session: SessionState, ticket: int) -> None:
        assert work.slot
        ready = Ready(
            ticket, work.slot.number, work.slot.generation, work.size, self.window(session), work.made_remotely
        )
        self._commands.append(Tell(session.id, ready))

    def _refuse(self, work: Work, failure: Failure) -> None:
        for session, ticket in work.holders:
            del session.tickets[ticket]
            self._commands.append(Tell(session.id, Refused(failure, ticket)))
        work.holders.clear()
        self._end(work)

    def _end(self, work: Work) -> None:
        lane, slot = work.lane, work.slot
        work.phase, work.slot = Phase.OVER, None
        self._gathering.pop(work, None)
        lane.parked.pop(work, None)
        self._commands += self._audits.note(work, None, self._now)
        if work.request.indices is None and lane.shareable.get(work.request) is work:
            del lane.shareable[work.request]
        if slot and not lane.sessions:
            self._free(slot)
        elif slot:
            lane.idle.append(slot)
            if lane.parked:
                self._queue(min(lane.parked, key=lambda parked: parked.turn))

    # Slots

    def _new_slot(self) -> Slot:
        if self._unused_numbers:
            return Slot(heapq.heappop(self._unused_numbers), next(self._serial))
        self._slot_count += 1
        return Slot(FIRST_SHARD_SLOT + self._slot_count - 1, next(self._serial))

    def _free(self, slot: Slot) -> None:
        self.reserved -= slot.reserved
        heapq.heappush(self._unused_numbers, slot.number)
        self._commands.append(Free(slot.number))

    def _free_idle(self, lane: Lane) -> None:
        while lane.idle:
            self._free(lane.idle.pop())

    def _works(self) -> Iterator[Work]:
        for session in self.sessions.values():
            yield from session.tickets.values()
        for worker in self._crew.workers.values():
            yield from worker.tasks

    def check(self) -> None:
        works = set(self._works())
        slots = [work.slot for work in works if work.slot] + [s for lane in self._lanes.values() for s in lane.idle]
        numbers = sorted([slot.number for slot in slots] + self._unused_numbers)
        assert numbers == [FIRST_SHARD_SLOT + n for n in range(self._slot_count)], "each slot has one owner"
        assert self.reserved == sum(slot.reserved for slot in slots), "the memory is accounted for"
        running = Counter(work for worker in self._crew.workers.values() for work in worker.tasks)
        queued = {work for queue in self._queues.values() for _, _, work in queue}
        for work in works:
            assert work.phase is not Phase.OVER, "nobody waits for what will never come"
            assert running[work] == (work.phase is Phase.RUNNING), "a slot has one writer, and none once it is ready"
            assert (work.worker is not None) == (work.phase is Phase.RUNNING)
            assert all(session.tickets.get(ticket) is work for session, ticket in work.holders)
            assert (work in self._gathering) == (work.phase is Phase.GATHERING)
            assert (work in work.lane.parked) == (work.phase is Phase.PARKED)
            assert not (work.needed and work.phase is Phase.PARKED), (
                "what a trainer is blocked on never waits for memory"
            )
            if work.phase is Phase.QUEUED:
                assert work in queued and not self._crew.least_loaded(work.local_only), "no worker idles beside work"


def _jobs(work: Work) -> set[SessionState]:
    return {session for session, _ in work.holders}


def _is_gathered(work: Work) -> bool:
    jobs = _jobs(work)
    return any(session.party <= len(jobs) for session in jobs)
