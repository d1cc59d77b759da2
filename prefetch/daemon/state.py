"""The collector's state: its workers, sessions and tasks.

    Session --ticket--> Work --> Slot        Work --> Lane, which keeps idle slots
    Worker  --task----> Work

A work is one shard to be made. Jobs that share a stream hold tickets for the same work.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from prefetch.daemon.events import SessionId, WorkerId
from prefetch.ipc.protocol import Want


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
    shareable: dict[Want, "Work"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class SessionState:
    id: SessionId
    lane: Lane
    party: int  # how many jobs, itself included, it expects to ask for the same shards
    tickets: dict[int, "Work"] = field(default_factory=dict)
    turn: int = 0  # its latest work's


@dataclass(eq=False, slots=True)
class Work:
    lane: Lane
    want: Want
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


@dataclass(eq=False, slots=True)
class WorkerState:
    id: WorkerId
    remote: bool
    credits: int = 2  # 0 once it is retiring
    tasks: deque[Work] = field(default_factory=deque)


class Crew:
    """The workers, grouped by load, so that finding the least loaded takes the same time for any number."""

    def __init__(self) -> None:
        self.workers: dict[WorkerId, WorkerState] = {}
        self.credits = 0
        self._shelves: dict[tuple[int, bool], dict[WorkerState, None]] = {}

    def add(self, worker: WorkerState) -> None:
        self.workers[worker.id] = worker
        self.credits += worker.credits
        if len(worker.tasks) < worker.credits:
            self._shelves.setdefault((len(worker.tasks), worker.remote), {})[worker] = None

    def take(self, worker_id: WorkerId) -> WorkerState:
        """Change a worker's tasks or credits only between `take` and `add`."""
        worker = self.workers.pop(worker_id)
        self.credits -= worker.credits
        if len(worker.tasks) < worker.credits:
            key = len(worker.tasks), worker.remote
            del self._shelves[key][worker]
            if not self._shelves[key]:
                del self._shelves[key]
        return worker

    def least_loaded(self, local_only: bool) -> WorkerState | None:
        keys = [key for key in self._shelves if not (local_only and key[1])]
        return next(iter(self._shelves[min(keys)])) if keys else None
