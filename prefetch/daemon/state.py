"""The collector's state: its workers, sessions and tasks.

    Session --ticket--> Work --> Slot        Work --> Lane, which keeps idle slots
    Worker  --task----> Work

A work is one shard to be made. Jobs that share a stream hold tickets for the same work. A *copy* is a work
without tickets, by which a second worker makes the same shard: because the first is late, or to audit a remote one.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from prefetch.daemon.events import SessionId, WorkerId
from prefetch.daemon.runs import Runs
from prefetch.ipc.protocol import ShardRequest


class Phase(Enum):
    GATHERING = auto()  # for the other jobs to ask
    QUEUED = auto()  # for a worker
    PARKED = auto()  # for memory
    RUNNING = auto()  # also after its last ticket is cancelled: the worker still writes
    READY = auto()
    OVER = auto()


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    generation: int
    reserved: int = 0


@dataclass(eq=False, slots=True)
class Lane:
    """One rank of one stream."""

    stream: str
    rank: int
    world_size: int
    sessions: set["SessionState"] = field(default_factory=set)
    idle: list[Slot] = field(default_factory=list)  # the last one is the warmest
    parked: dict["Work", None] = field(default_factory=dict)
    shareable: dict[ShardRequest, "Work"] = field(default_factory=dict)
    runs: Runs = field(default_factory=Runs)


@dataclass(eq=False, slots=True)
class SessionState:
    id: SessionId
    lane: Lane
    party: int  # how many jobs, itself included, it expects to ask for the same shards
    tickets: dict[int, "Work"] = field(default_factory=dict)
    turn: int = 0  # its latest work's
    taken: int = -1  # the latest ticket that it has handed to training

    def awaited(self) -> Iterator["Work"]:
        """In the order in which training needs them."""
        return (work for ticket, work in self.tickets.items() if ticket > self.taken)

    def ready(self) -> int:
        return sum(work.phase is Phase.READY for work in self.awaited())

    def lead(self) -> int:
        """How many batches training could take without waiting. Those behind a slow one do not count."""
        return sum(1 for _ in takewhile(lambda work: work.phase is Phase.READY, self.awaited()))


@dataclass(eq=False, slots=True)
class Audit:
    """A remote worker and a local one make the same shard."""

    worker: "WorkerState"
    digests: list[str] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Work:
    lane: Lane
    request: ShardRequest
    turn: int  # the lowest goes first
    phase: Phase = Phase.GATHERING
    holders: dict[tuple[SessionState, int], None] = field(default_factory=dict)
    slot: Slot | None = None
    size: int = 0
    needed: bool = False  # whether a trainer is blocked on it
    last_resort: bool = False  # whether this try may take the last of the memory
    local_only: bool = False
    made_remotely: bool = False
    strikes: list[str] = field(default_factory=list)  # the sample that each lost worker was on
    worker: "WorkerState | None" = None  # that has it as a task
    original: "Work | None" = None  # of a copy that may overtake it
    has_copy: bool = False
    was_overtaken: bool = False
    audit: Audit | None = None


@dataclass(eq=False, slots=True)
class WorkerState:
    id: WorkerId
    remote: bool
    credits: int = 2  # 0 once it is retiring
    tasks: deque[Work] = field(default_factory=deque)
    began: float = 0.0  # its oldest task
    durations: dict[str, deque[float]] = field(default_factory=dict)  # of its last few shards of each stream
    rests_until: float = 0.0  # after it was late; 0 if it does not rest
    is_trusted: bool = True  # a remote one is once it has passed an audit
    audit: Audit | None = None  # that is under way
    unaudited: int = 0  # tasks since its last one

    @property
    def has_room(self) -> bool:
        return len(self.tasks) < self.credits and not self.rests_until and (self.is_trusted or not self.audit)

    def pace(self, stream: str) -> float | None:
        """Seconds a shard. It is the least of the last few, so that one slow sample does not make a slow worker."""
        return min(self.durations.get(stream, ()), default=None)


class Crew:
    """The workers, grouped by load, so that finding the least loaded takes the same time for any number."""

    def __init__(self) -> None:
        self.workers: dict[WorkerId, WorkerState] = {}
        self.credits = self.remotes = 0
        self._shelves: dict[tuple[int, bool], dict[WorkerState, None]] = {}

    def add(self, worker: WorkerState) -> None:
        self.workers[worker.id] = worker
        self.credits += worker.credits
        self.remotes += worker.remote
        if worker.has_room:
            self._shelves.setdefault((len(worker.tasks), worker.remote), {})[worker] = None

    def take(self, worker_id: WorkerId) -> WorkerState:
        """Change a worker's tasks, credits or room only between `take` and `add`."""
        worker = self.workers.pop(worker_id)
        self.credits -= worker.credits
        self.remotes -= worker.remote
        if worker.has_room:
            key = len(worker.tasks), worker.remote
            del self._shelves[key][worker]
            if not self._shelves[key]:
                del self._shelves[key]
        return worker

    def least_loaded(self, local_only: bool) -> WorkerState | None:
        keys = [key for key in self._shelves if not (local_only and key[1])]
        return next(iter(self._shelves[min(keys)])) if keys else None
