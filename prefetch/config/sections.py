"""The sections of a config that are no source, order or transform."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, structs

from prefetch.system.object_storage import is_url
from prefetch.system.settings import AnyPath, Chance, Count, Pixels, Positive, Settings

Address = Annotated[str, Meta(pattern=r"^[\w.-]+:\d{1,5}$")]  # host:port

MAX_WORKERS = 1024
MAX_DEPTH = 256
Depth = Annotated[int, Meta(ge=1, le=MAX_DEPTH)]
PictureCacheGb = Annotated[float, Meta(ge=0, le=1e6)] | Literal["auto"]
Bands = Annotated[tuple[Annotated[int, Meta(ge=0, le=65535)], ...], Meta(min_length=1)]
START_PATIENCE = 30.0  # seconds that a process may take to start, however tight runtime.timeout is


class Remote(Settings, frozen=True):
    """Lets workers on other machines join."""

    listen: Address
    keys: AnyPath  # the folder that `prefetchd keys` made
    timeout: Positive = 10.0  # seconds that a remote worker may take for a shard
    max_shard_mb: Count = 1024
    ray_workers: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] = 0
    ray_address: str = "auto"


class Runtime(Settings, frozen=True):
    """Speed and patience only: nothing here changes a byte."""

    workers: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] | Literal["auto"] = "auto"
    depth: Depth | Literal["auto"] = "auto"
    transport: Literal["shm", "zmq"] = "shm"
    share: Annotated[int, Meta(ge=1, le=256)] = 1
    share_wait: Positive = 30.0  # seconds that one job may hold up the others
    timeout: Positive = 120.0  # seconds that one sample may take
    max_leak_mb: Count = 2048  # growth of a worker's private memory at which it is recycled
    metrics: Annotated[int, Meta(ge=1, le=65535)] | Address | None = None  # Prometheus: a loopback port, or host:port
    remote: Remote | None = None
    backend: Literal["auto", "daemon", "threads"] = "auto"  # `auto` is the daemon on Linux, and threads elsewhere
    picture_cache_gb: PictureCacheGb = "auto"


class Normalize(Settings, frozen=True):
    """`mean` and `std` are in units of 0 to 1, in the output's channel order."""

    mean: float | tuple[float, ...] | None = None
    std: Positive | tuple[Positive, ...] | None = None
    divide: Positive | None = None

    def __post_init__(self) -> None:
        given = (self.mean is not None, self.std is not None, self.divide is not None)
        if given not in ((True, True, False), (False, False, True)):
            raise ValueError("give both mean and std, or divide alone")
        if self.mean is not None and not (np.abs(self.mean) <= 1).all():
            raise ValueError(f"mean is {self.mean}, but its unit is 0 to 1. Divide mean and std by 255")


class Output(Settings, frozen=True):
    """The form of `batch.images`."""

    dtype: Literal["float32", "float16", "uint8"] = "float32"
    layout: Literal["CHW", "HWC"] = "CHW"
    channels: Literal["RGB", "BGR", "gray", "all"] | Bands = "RGB"
    normalize: Literal["none", "imagenet", "dataset", "dataset_overall"] | Normalize = "none"
    pad_to_multiple: Pixels = 1
    label_smoothing: Chance = 0.0  # of `batch.soft_labels`

    def __post_init__(self) -> None:
        if self.dtype == "uint8" and self.normalize != "none":
            raise ValueError("uint8 cannot be normalised. Use dtype: float32, or normalize: none")
        if self.channels == "all":  # the images will tell how many they are
            return
        channels = self.channels if isinstance(self.channels, str) else f"{self.channel_count} bands"
        if self.normalize == "imagenet" and self.channel_count not in (1, 3):
            raise ValueError(f"normalize: imagenet is for grey or RGB, and channels has {channels}. Use dataset")
        if isinstance(self.normalize, Normalize):
            for values in (self.normalize.mean, self.normalize.std):
                if isinstance(values, tuple) and len(values) not in (1, self.channel_count):
                    raise ValueError(
                        f"normalize has {len(values)} values, but channels: {channels} needs {self.channel_count}"
                    )

    def with_band_count(self, count: int) -> "Output":
        """With so many band numbers in place of `all`. Raises ValueError if the normalisation does not fit them."""
        if self.channels != "all":
            return self
        output = structs.replace(self, channels=tuple(range(count)))
        output.__post_init__()
        return output

    @property
    def channel_count(self) -> int:
        assert self.channels != "all", "see with_band_count"
        return {"gray": 1}.get(self.channels, 3) if isinstance(self.channels, str) else len(self.channels)

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        """The shape of one padded image in a shard whose largest height and width are these."""
        height, width = (side + -side % self.pad_to_multiple for side in (height, width))
        return (self.channel_count, height, width) if self.layout == "CHW" else (height, width, self.channel_count)


class Cache(Settings, frozen=True):
    """Keeps on disk what is the same in every epoch."""

    path: AnyPath
    max_gb: Positive = 100.0  # for all caches in the folder together
    version: str | int = 0  # change it to discard what an undetected change has made stale
    holds: Literal["decoded", "encoded"] = "decoded"  # pixels, or the files as they are

    def __post_init__(self) -> None:
        if is_url(self.path):
            raise ValueError("path must be a local folder")
