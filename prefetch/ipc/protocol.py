"""Every message between the processes, as MessagePack.

Workers talk to the collector over ZeroMQ. Trainers and commands use a Unix packet socket, which can also carry the
shared memory's descriptor, tells who is calling, and reports at once that the other side has died.
"""

import traceback
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from prefetch.config.sections import MAX_WORKERS, Depth, Runtime
from prefetch.errors import ConfigError, DaemonError, PrefetchError, SampleError
from prefetch.ipc.status import Status
from prefetch.shard.unfinished import Offload
from prefetch.system.inputs import Surroundings
from prefetch.system.settings import Count, Natural

MAX_MESSAGE = 192 << 10  # bytes; shards never travel in these messages
_MAX_TEXT = 16_000

Job = Literal["batch", "cache", "check"]

encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Failure(Message, frozen=True):
    """An error on its way to another process."""

    kind: Literal["config", "sample", "daemon"]
    message: str
    trace: str = ""
    cause: str = ""  # the class of the exception behind it, as module:name

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind: Any = next((kind for kind, known in _ERRORS.items() if isinstance(error, known)), "daemon")
        message = error.message if isinstance(error, PrefetchError) else f"{type(error).__name__}: {error}"
        plain = isinstance(error, ConfigError) and error.__cause__ is None
        trace = "" if plain else "".join(traceback.format_exception(error))
        cause = type(error.__cause__)
        texts = (message[:_MAX_TEXT], trace[-_MAX_TEXT:], f"{cause.__module__}:{cause.__qualname__}"[:200])
        return cls(kind, *(text.encode(errors="backslashreplace").decode() for text in texts))

    def error(self) -> PrefetchError:
        error = _ERRORS[self.kind](self.message, self.trace)
        error._cause = self.cause
        return error


_ERRORS: dict[str, type[PrefetchError]] = {"config": ConfigError, "sample": SampleError, "daemon": DaemonError}


class Launch(Message, frozen=True):
    """What a new daemon is to do."""

    name: str
    runtime: Runtime
    config: bytes  # pickled, for this machine's workers; the daemon does not look inside
    brief: bytes  # the streams as JSON, for workers elsewhere
    user_modules: list[str]  # for Ray to ship
    stays: bool  # whether it outlives its trainers
    address: str
    log: str | None
    surroundings: Surroundings


# From a trainer or a command to the daemon


class Hello(Message, frozen=True):
    """Opens a session. Every release keeps `version`, so that a mismatch can be named."""

    version: str
    stream: str = ""
    rank: Natural = 0
    world_size: Count = 1


class ShardRequest(Message, frozen=True):
    """A shard, by its place in the plan or by its `indices`."""

    epoch: Natural
    step: Natural
    indices: list[Any] | None = None
    job: Job = "batch"
    offload: Offload | None = None
    spread: bool = False  # whether a short tail is shared out so that no rank's shard is empty
    seed: Natural | None = None  # for the random numbers of `indices`, in place of the epoch and the step
    is_checked: bool = False  # whether offloaded images are to come with the workers' own result


class Ask(Message, frozen=True):
    """All that a trainer has to say at a step."""

    request: ShardRequest | None = None
    ticket: int = 0  # the number by which both sides know the request from now on
    released: list[int] = []  # leases that have ended, and tickets that are no longer awaited
    taken: int | None = None  # the ticket that it has just handed to training
    waited: float = 0.0  # seconds that it waited for that one
    finishing: float = 0.0  # seconds that it has waited for its device since the last message
    local_only: bool = False  # whether a remote worker has sent nonsense for this request


class Ping(Message, frozen=True):
    needed: int | None = None  # the ticket that the trainer is blocked on


class Leave(Message, frozen=True):
    """The Loader is closed. Its connection stays open while it holds leases."""


class Hold(Message, frozen=True):
    """Keeps the daemon alive while this connection is open, as a trainer would."""


class GetStatus(Message, frozen=True):
    pass


class Scale(Message, frozen=True):
    workers: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] | None
    ray: bool = False
    depth: Depth | None = None


class GetTimelines(Message, frozen=True):
    """Asks for Timelines, until the connection is closed."""


class Stop(Message, frozen=True):
    pass


# From the daemon to a trainer or a command


class Welcome(Message, frozen=True):
    """Comes with the shared memory's descriptor."""

    stream: str
    window: int  # how many tickets to keep awaited
    timeout: float
    shared: bool  # whether other jobs read the same slots
    warning: str = ""


class Ready(Message, frozen=True):
    ticket: int
    slot: int
    generation: int  # changes when the slot has been freed, and so has other pages
    size: int
    window: int
    remote: bool = False  # whether it came over the network, and so is no pickle


class Refused(Message, frozen=True):
    """One ticket failed or, without a ticket, the whole conversation."""

    failure: Failure
    ticket: int | None = None


class Pong(Message, frozen=True):
    listing: str = ""  # how far the index has come


class Notice(Message, frozen=True):
    """For the trainer to warn of."""

    text: str


Span = tuple[str, float, float, str]  # what happened, its start and its end in seconds, and what it was about


class Timeline(Message, frozen=True):
    track: str
    at: float  # on the daemon's clock, as the spans are
    spans: list[Span] = []
    counters: dict[str, int] = {}


class StatusReply(Message, frozen=True):
    report: Status


# Between the collector and a worker


class Assignment(Message, frozen=True):
    stream: str
    request: ShardRequest
    rank: int
    world_size: int
    slot: int
    reserved: int  # bytes that the slot already has
    spare: int  # see `Arena.reserve`
    is_audited: bool = False  # whether the answer needs a digest
    is_traced: bool = False  # whether it needs spans
    is_awaited: bool = False  # whether training has lately waited for this stream


class Idle(Message, frozen=True):
    """A worker's first word, which a remote one repeats. Each task is answered, in order, by one of the next two or
    by a Failure."""


class Done(Message, frozen=True):
    """With the `zmq` transport the shard follows as a second frame."""

    size: Natural
    credits: Annotated[int, Meta(ge=1, le=8)] = 2  # how many tasks the worker would like to hold
    counts: dict[str, float] = {}
    slowest: tuple[float, str] = (0.0, "")  # seconds, and the sample
    digest: str = ""
    spans: list[Span] = []  # in seconds since this message, so below 0


class NoRoom(Message, frozen=True):
    reason: str


class Apply(Message, frozen=True):
    """A remote worker asks for the Brief or, with `facts` about its data and libraries, to join."""

    version: str
    host: Annotated[str, Meta(max_length=255)]
    pid: int
    on_ray: bool = False
    facts: dict[str, str] | None = None


class Brief(Message, frozen=True):
    config: bytes


class Accepted(Message, frozen=True):
    pass


class Stranger(Message, frozen=True):
    """The daemon does not know this connection, or has given up on it. The worker has to apply again."""


ClientMessage = Hello | Ask | Leave | Hold | Ping | GetStatus | Scale | GetTimelines | Stop
Reply = Welcome | Ready | Refused | Pong | Notice | Timeline | StatusReply
Report = Idle | Done | NoRoom | Failure | Apply
Instruction = Assignment | Brief | Accepted | Stranger | Failure

client_message_decoder: msgspec.msgpack.Decoder[ClientMessage] = msgspec.msgpack.Decoder(ClientMessage)
reply_decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
report_decoder: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
instruction_decoder: msgspec.msgpack.Decoder[Instruction] = msgspec.msgpack.Decoder(Instruction)
