"""What the collector is told, and what it tells the daemon to do."""

from msgspec import Struct

from prefetch.ipc.protocol import Assignment, Failure, Ready, Refused, ShardRequest

SessionId = int
WorkerId = bytes


class Attached(Struct, frozen=True):
    session: SessionId
    stream: str
    rank: int
    world_size: int
    cheap_starts: frozenset[int] = frozenset()  # see `runs`


class Asked(Struct, frozen=True):
    session: SessionId
    ticket: int
    request: ShardRequest
    now: float
    local_only: bool = False


class Needed(Struct, frozen=True):
    """The trainer is blocked on this ticket."""

    session: SessionId
    ticket: int


class Released(Struct, frozen=True):
    session: SessionId
    tickets: list[int]
    taken: int | None = None  # the ticket that it has just handed to training


class Detached(Struct, frozen=True):
    """The trainer is gone, and holds nothing."""

    session: SessionId


class Joined(Struct, frozen=True):
    worker: WorkerId
    remote: bool = False


class Finished(Struct, frozen=True):
    """This and the next two are about the oldest task that the worker holds."""

    worker: WorkerId
    size: int
    credits: int = 2
    digest: str = ""  # of an audited shard


class Failed(Struct, frozen=True):
    worker: WorkerId
    failure: Failure


class OutOfMemory(Struct, frozen=True):
    """There was no memory for the shard."""

    worker: WorkerId
    reason: str


class Retiring(Struct, frozen=True):
    """The worker is to get no more tasks."""

    worker: WorkerId


class Lost(Struct, frozen=True):
    """The worker can never write again."""

    worker: WorkerId
    sample: str = ""
    cause: str = ""


class Tick(Struct, frozen=True):
    now: float


class Assign(Struct, frozen=True):
    worker: WorkerId
    task: Assignment


class Tell(Struct, frozen=True):
    session: SessionId
    reply: Ready | Refused


class Free(Struct, frozen=True):
    slot: int


class Dismiss(Struct, frozen=True):
    """A retiring worker has finished its tasks."""

    worker: WorkerId


class Distrust(Struct, frozen=True):
    """A remote worker has made a shard differently from a local one. It gets no more tasks."""

    worker: WorkerId
    what: str


Event = (
    Attached | Asked | Needed | Released | Detached | Joined | Finished | Failed | OutOfMemory | Retiring | Lost | Tick
)
Command = Assign | Tell | Free | Dismiss | Distrust
