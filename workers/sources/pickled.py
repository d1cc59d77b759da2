"""The dataset of `prefetch.torch.DataLoader`, as its workers get it. No config can name this source."""

import pickle
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.user_code import UserCode, seed_globals
from prefetch.workers.index.census import Census
from prefetch.workers.index.table import Table
from prefetch.workers.sources.python import Dataset, PythonSource


class Payload:
    """The pickled dataset, collate function and `worker_init_fn`."""

    def __init__(self, data: bytes) -> None:
        self.data, self.worker = data, 0

    def __str__(self) -> str:
        return "a pickle"

    @cached_property
    def parts(self) -> Any:
        parts, self.data = pickle.loads(self.data), b""
        return parts


class PickledSource(PythonSource, frozen=True, kw_only=True):
    payload: Payload
    batched: bool
    workers: int
    seed: int

    def user_code(self) -> list[UserCode]:
        return []

    def scan(self, census: Census) -> Table:
        return Table(1)  # the sampler runs in the trainer

    def keys(self, indices: list[Any]) -> Array:
        return np.fromiter(pickle.loads(indices[0]), object)

    def preload(self, worker: int) -> None:
        self.payload.worker = worker
        with suppress(Exception):  # `dataset` reports it
            _ = self.payload.parts

    def dataset(self) -> Dataset:
        import torch
        from torch.utils.data._utils import collate, worker

        number = self.payload.worker % self.workers
        try:
            dataset, collate_fn, init = self.payload.parts
            # What get_worker_info() gives. With it, default_collate would stack into /dev/shm.
            worker._worker_info = worker.WorkerInfo(
                id=number, num_workers=self.workers, seed=self.seed + number, dataset=dataset
            )
            collate.default_collate_fn_map[torch.Tensor] = lambda tensors, collate_fn_map: torch.stack(list(tensors))
            seed_globals(self.seed + number)
            if init:
                init(number)
        except Exception as error:
            raise ConfigError(f"A worker cannot set up {self.factory}: {type(error).__name__}: {error}") from error
        if not self.batched:
            return Dataset(0, dataset.__getitem__, lambda samples: collate_fn(samples[0]))
        return Dataset(0, dataset.__getitem__, collate_fn, getattr(dataset, "__getitems__", None))
