"""The source behind `prefetch.torch.DataLoader`, whose workers are forks of the trainer. No config can name it."""

import random
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.ipc import serialize
from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array, as_list
from prefetch.system.user_code import UserCode, seed_globals
from prefetch.workers.index.census import Census
from prefetch.workers.index.table import Table
from prefetch.workers.sources.python import Dataset, PythonSource

_ALIVE: "weakref.WeakValueDictionary[int, Inherited]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Inherited:
    """It is pickled as its address, at which a fork finds it."""

    dataset: Dataset
    set_up: Callable[[int], None]  # for the worker of this number: seeds it, and calls `worker_init_fn`
    worker: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        _ALIVE[id(self)] = self
        return _found, (id(self),)


def _found(address: int) -> Inherited:
    return _ALIVE[address]


def drawn_seeds() -> Array:
    """One from each global generator. Samples are seeded from these, so they follow whatever seeded the generators."""
    import torch

    return np.array([random.getrandbits(62), np.random.randint(1 << 62), int(torch.randint(1 << 62, ()))])


class InheritedSource(PythonSource, frozen=True, kw_only=True):
    inherited: Inherited

    def __post_init__(self) -> None:
        """`factory` is just a name for messages."""

    def stated(self) -> dict[str, str]:
        """The user's dataset is not described, since its `repr` may fail or be huge."""
        return {"type": str(self.factory)}

    def user_code(self) -> list[UserCode]:
        return []

    def _set_up(self, worker: int) -> None:
        try:
            self.inherited.set_up(worker)
        except Exception as error:
            raise ConfigError(f"A worker cannot set up {self.factory}: {type(error).__name__}: {error}") from error

    def scan(self, census: Census) -> Table:
        """The sampler runs in the trainer, so the table holds just the seeds, as the first worker has them."""
        self._set_up(0)
        return Table(1, extras={"seeds": drawn_seeds()[None]})

    def keys(self, indices: list[Any]) -> Array:
        return np.fromiter(serialize.load(np.frombuffer(bytearray(indices[0]), np.uint8)), object)

    def draws(self, keys: Array, draws: Draws) -> Draws:
        numbers = [
            key if type(key) is int and 0 <= key < 1 << 62 else zlib.crc32(repr(as_list(key)).encode()) for key in keys
        ]
        return draws.child(np.array(numbers, np.uint64))  # so that ranks with one seed draw differently

    def preload(self, worker: int) -> None:
        self.inherited.worker = worker

    def dataset(self, table: Table | None = None) -> Dataset:
        assert table
        self._set_up(self.inherited.worker)
        salts = tuple(table.extras["seeds"][0].tolist())
        return replace(self.inherited.dataset, seed=lambda key: seed_globals(key, salts))
