"""The stream behind `prefetch.torch.DataLoader`, whose workers are forks of the trainer. No config can name it."""

import mmap
import random
import weakref
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from prefetch.config.streams import Stream
from prefetch.errors import ConfigError
from prefetch.ipc import serialize
from prefetch.sampling.draws import Draws
from prefetch.shard.batch import Batch
from prefetch.shard.contents import Shard
from prefetch.system.arrays import Array, as_list
from prefetch.system.user_code import UserCode, seed_globals
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.python import PythonSource, UserDataset

_BY_ADDRESS: "weakref.WeakValueDictionary[int, DataLoaderStream]" = weakref.WeakValueDictionary()


class Collation(NamedTuple):
    """The last part of packing: it gives a finished Batch the structure that the user's loop expects."""

    collate: Callable[[Batch, serialize.Memory], Any]
    keeps_images: bool  # whether it passes on the stack of images, which is then rendered in the shard's memory


class WorkerSetup:
    """What a DataLoader's worker does before its first batch, and the seeds that follow from that."""

    def __init__(self, name: str, initialize: Callable[[int], None]) -> None:
        """`initialize` seeds the worker of that number, and calls `worker_init_fn`."""
        self._name, self._initialize = name, initialize
        self.worker = 0  # this process's number
        self._salts = np.frombuffer(mmap.mmap(-1, 24), np.int64)  # shared with forks, of which the indexer writes it

    def run(self) -> None:
        try:
            self._initialize(self.worker)
        except Exception as error:
            raise ConfigError(f"A worker cannot set up {self._name}: {type(error).__name__}: {error}") from error

    def draw_salts(self) -> None:
        """Takes a number from each global generator of the first worker, so that seeds follow whatever seeded them."""
        import torch

        self.run()
        self._salts[:] = random.getrandbits(62), np.random.randint(1 << 62), int(torch.randint(1 << 62, ()))

    def seed_globals(self, seed: int) -> None:
        seed_globals(seed, tuple(self._salts.tolist()))

    def begin_batch(self, seed: int) -> int:
        """Seeds the generators from which a collation draws, and gives the seed of the stream's own transforms."""
        self.seed_globals(seed)
        return random.getrandbits(62)


class DataLoaderStream(Stream, frozen=True, kw_only=True, weakref=True, eq=False):
    """An ordinary stream with what a DataLoader adds to it. It is pickled as its address, at which a fork finds it."""

    index: Any  # its StreamIndex, which the trainer has built
    setup: WorkerSetup
    collation: Collation | None
    run_dataset: Callable[[Any], Shard] | None  # what `convert` has in place of `plain_datasets.run_dataset`
    is_read_again: bool  # whether its sampler shuffles, or its loader has been through an epoch

    @property
    def is_for_training(self) -> bool:
        return self.is_read_again

    @classmethod
    def of(cls, stream: Stream, setup: WorkerSetup, **added: Any) -> "DataLoaderStream":
        settings = msgspec.structs.asdict(stream)
        if isinstance(source := stream.source, DataLoaderSource):
            dataset = replace(source.given, seed=setup.seed_globals)
            settings["source"] = msgspec.structs.replace(source, given=dataset)
        return cls(**settings, setup=setup, **added)

    def __reduce__(self) -> tuple[Any, ...]:
        _BY_ADDRESS[id(self)] = self
        return _found, (id(self),)


def _found(address: int) -> DataLoaderStream:
    return _BY_ADDRESS[address]


def key_number(key: Any) -> int:
    """A number for any key that a sampler may give, so that ranks with one seed draw differently."""
    return key if type(key) is int and 0 <= key < 1 << 62 else zlib.crc32(repr(as_list(key)).encode())


class DataLoaderSource(PythonSource, frozen=True, kw_only=True):
    """A DataLoader's dataset, which runs as it is. `factory` is just its name for messages."""

    given: UserDataset

    def __post_init__(self) -> None:
        """There is no name of code to check."""

    def stated(self) -> dict[str, str]:
        """The user's dataset is not described, since its `repr` may fail or be huge."""
        return {"type": str(self.factory)}

    def user_code(self) -> list[UserCode]:
        return []

    def scan(self, scan_log: ScanLog) -> Table:
        """Nothing is listed, since the sampler runs in the trainer."""
        return Table(1)

    def keys(self, indices: list[Any]) -> Array:
        return np.fromiter(serialize.load(np.frombuffer(bytearray(indices[0]), np.uint8)), object)

    def draws(self, keys: Array, draws: Draws) -> Draws:
        return draws.child(np.array([key_number(key) for key in keys], np.uint64))

    def dataset(self) -> UserDataset:
        return self.given
