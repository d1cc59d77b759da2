"""The status report: what `prefetchd status --json` prints, and `Loader.stats()` returns."""

from typing import Literal, NotRequired, TypedDict

from prefetch.system.meter import StreamFigures


class Verdict(TypedDict):
    code: str
    text: str


class RankStatus(TypedDict):
    rank: int
    world_size: int
    pid: int
    steps: int
    steps_per_s: float
    waiting: float  # the share of its time
    finishing: float  # the share in which it waits for its device to finish batches
    queued: int
    queue_size: int


class StreamStatus(StreamFigures):
    mb_per_image: float
    dtype: str
    ranks: list[RankStatus]


WorkerKind = Literal["local", "remote", "ray"]


class WorkerStatus(TypedDict):
    pid: int
    kind: WorkerKind
    busy: float  # the share of its time
    cpu: float  # cores
    shards: int
    host: NotRequired[str]
    private_mb: NotRequired[float]


class Status(TypedDict):
    name: str
    pid: int
    version: str
    state: Literal["starting", "serving", "ending"]
    log: str | None
    uptime_s: float
    transport: str
    depth: int
    adapts: list[str]  # the settings that the daemon still chooses
    changes: list[str]  # the latest that it has made to them
    late_shards: int  # that another worker has made sooner
    cores: int
    shared_mb: float
    picture_cache_mb: float  # for all of this user's jobs together
    remote_mb_per_s: float
    remote_trouble: str
    restarts: int
    workers: list[WorkerStatus]
    streams: dict[str, StreamStatus]
    verdict: Verdict
