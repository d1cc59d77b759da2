"""A stand-in for PyTorch's DataLoader. It inherits the arguments and the samplers, and replaces only the workers."""

import pickle
import secrets
from collections.abc import Iterator
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.utils.data
from torch.utils.data._utils.pin_memory import pin_memory

from prefetch.config.sections import MAX_DEPTH, Runtime
from prefetch.config.streams import Config, Stream
from prefetch.errors import ConfigError
from prefetch.ipc.protocol import Want
from prefetch.trainer.daemon_feed import DaemonFeed
from prefetch.workers.sources.pickled import Payload, PickledSource

T = TypeVar("T")

_NO_LIMIT = 1e9  # seconds


class DataLoader(torch.utils.data.DataLoader[T]):
    """Takes the arguments of `torch.utils.data.DataLoader`, with their meaning, for a map-style dataset."""

    def __init__(self, dataset: torch.utils.data.Dataset[T], *arguments: Any, **options: Any) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise ConfigError(
                f"{type(dataset).__name__} is an IterableDataset, whose batches cannot be made again after a fault. "
                "Give it __len__ and __getitem__, or use PyTorch's DataLoader."
            )
        super().__init__(dataset, *arguments, **options)
        self._feed: DaemonFeed | None = None
        self._payload = b""
        self._seed = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": None, "_payload": b""}

    def __iter__(self) -> Any:
        if not self.num_workers:
            return super().__iter__()
        tasks = iter(self._index_sampler)
        if self.persistent_workers and self._feed:
            self._seed += 1
        else:  # the same draw as PyTorch's, so that a seeded program shuffles as it did before
            self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
            self._refresh_workers()
        assert self._feed
        batches = map(list, tasks) if self._auto_collation else ([key] for key in tasks)
        return self._batches(self._feed, self._seed, batches)

    def _refresh_workers(self) -> None:
        """Workers that are not persistent see each epoch's dataset. They stay if that makes no difference."""
        try:
            payload = cloudpickle.dumps((self.dataset, self.collate_fn, self.worker_init_fn))
        except Exception as error:
            raise ConfigError(
                f"The dataset cannot be sent to the workers: {error}. Open files and locks on first use instead."
            ) from error
        if payload != self._payload or self.worker_init_fn:
            source = PickledSource(
                type(self.dataset).__name__,
                payload=Payload(payload),
                batched=self._auto_collation,
                workers=self.num_workers,
                seed=self._seed,
            )
            depth = min(max(((self.prefetch_factor or 2) - 1) * self.num_workers, 1), MAX_DEPTH)
            runtime = Runtime(self.num_workers, depth, timeout=self.timeout or _NO_LIMIT)
            config = Config({"data": Stream(source, batch_size=1)}, runtime, "DataLoader", None)
            self._feed, self._payload = DaemonFeed.private(config, secrets.token_hex(8), "data"), payload

    def _batches(self, feed: DaemonFeed, seed: int, batches: Iterator[list[Any]]) -> Iterator[Any]:
        pins = self.pin_memory and torch.cuda.is_available()
        for shard in feed.shards(Want(seed, step, [pickle.dumps(keys)]) for step, keys in enumerate(batches)):
            yield pin_memory(shard.value) if pins else shard.value  # type: ignore[no-untyped-call]
