"""A stand-in for PyTorch's DataLoader. It inherits the arguments and the samplers, and replaces only the workers."""

import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
import torch.utils.data
from torch.utils.data._utils import collate, worker
from torch.utils.data._utils.pin_memory import pin_memory

from prefetch.config.sections import MAX_DEPTH, Runtime
from prefetch.config.streams import Config, Stream
from prefetch.errors import ConfigError, DataWarning, SampleError
from prefetch.ipc import serialize
from prefetch.ipc.protocol import Want
from prefetch.shard.contents import Shard
from prefetch.system.threads import one_ahead
from prefetch.system.user_code import globals_kept, seed_globals
from prefetch.torch import accelerate_hook, epoch_state
from prefetch.torch.epoch import Epoch, Task, checksum
from prefetch.torch.offload.finisher import OnDevice
from prefetch.trainer.feed import Feed
from prefetch.trainer.ranks import Ranks
from prefetch.workers.sources.inherited import Inherited, InheritedSource
from prefetch.workers.sources.python import Dataset

T = TypeVar("T")

FORMAT = 1  # of its checkpoints

_NO_LIMIT = 1e9  # seconds


class Collate:
    """Holds the collate function. Trainers that rebuild a DataLoader pass it on, so it is what marks one as ours."""

    def __init__(
        self,
        function: Callable[..., Any],
        fast_path: Callable[[], Any] | None = None,
        on_device: OnDevice | None = None,
    ) -> None:
        """`fast_path` gives the `Dataset.make` of a converted loader, or None."""
        self.function, self.fast_path, self.on_device = function, fast_path, on_device

    def __call__(self, samples: Any) -> Any:
        return self.function(samples)

    def __eq__(self, other: object) -> bool:
        return bool(self.function == getattr(other, "function", other))

    def __hash__(self) -> int:
        return hash(self.function)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "function"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts switch such things as `loader.collate_fn.mixup_enabled`."""
        object.__setattr__(self, name, value) if name in ("function", "fast_path", "on_device") else setattr(
            self.function, name, value
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Collate, (self.function, self.fast_path, self.on_device)


class DataLoader(torch.utils.data.DataLoader[T]):
    """Takes the arguments of `torch.utils.data.DataLoader`, with their meaning."""

    def __init__(self, dataset: torch.utils.data.Dataset[T], *arguments: Any, **options: Any) -> None:
        super().__init__(dataset, *arguments, **options)
        self._is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if self._is_iterable:
            warnings.warn(
                f"{type(dataset).__name__} is an IterableDataset, so PyTorch's own workers run it. A worker that dies "
                "is not replaced, the batches depend on num_workers, and state_dict() cannot resume it.",
                DataWarning,
                stacklevel=2,
            )
        elif not isinstance(self.collate_fn, Collate):
            self.collate_fn = Collate(self.collate_fn)
        self._feed: Feed | None = None  # of persistent workers
        self._latest: weakref.ref[Epoch] | None = None
        self._record: dict[str, Any] = {}  # of the latest epoch
        self._resuming = False
        self._look: dict[str, Any] = {}  # the checkpoint and the call site, while a resumed epoch was only looked at

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": None, "_latest": None, "_look": {}}

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if vars(self).get("_feed") and self._feed and not is_finalizing():
            self._feed.close()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it rebuilds a loader."""
        accelerate_hook.install(DataLoader, Collate)
        return False

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches taken so far. Each rank has its own."""
        state = {"format": FORMAT, "_num_yielded": 0, "_iterator_finished": False} | self._record
        # Lightning counts the batches and never asks past the last, and then goes on with the next epoch.
        # On resuming, it begins that epoch before it has told the samplers.
        has_length = hasattr(self.dataset if self._is_iterable else self._index_sampler, "__len__")
        if "lightning" in sys._getframe(1).f_globals.get("__name__", "") and has_length:
            is_over = state["_num_yielded"] >= len(self)
            state |= {"_iterator_finished": True, "advances_samplers": True} if is_over else {}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next `for` goes on from there."""
        if state.get("format") != FORMAT:
            raise ConfigError(f"This is no checkpoint of prefetch's DataLoader in format {FORMAT}.")
        if self._is_iterable and state["_num_yielded"] and not state["_iterator_finished"]:
            raise ConfigError(
                f"The checkpoint is from after {state['_num_yielded']} batches of an epoch, and "
                f"{type(self.dataset).__name__} is an IterableDataset, which would begin again. Give it __getitem__ "
                "and __len__, or use torch.utils.data.DataLoader if it may begin again."
            )
        self._record, self._resuming, self._look = dict(state), "start" in state, {}
        if self._feed:  # persistent workers have the seed of their first epoch
            self._feed.close()
            self._feed = None

    def __iter__(self) -> Any:
        if self._is_iterable:
            self._record = {"_num_yielded": 0, "_iterator_finished": False}
            return _counted(super().__iter__(), self._record)
        caller = sys._getframe(1)
        site, look, self._look = (caller.f_code, caller.f_lasti), self._look, {}
        if look and look["site"] != site:  # a program that draws its batches by looks must not get the same one
            self._record, self._resuming = dict(look["checkpoint"]), True
        if self._resuming:
            self._look = {"checkpoint": dict(self._record), "site": site}
        elif look:
            self._look = look
        epoch = self._next_epoch()
        epoch.on_loop = self._look.clear
        return epoch

    def _next_epoch(self) -> Epoch:
        earlier, resuming, self._resuming = self._record, self._resuming, False
        if resuming:
            tasks = self._replayed(earlier)
            if not earlier["_iterator_finished"]:
                return self._epoch(tasks, earlier)
        keeps_workers = bool(self.persistent_workers and "start" in earlier)
        start = epoch_state.capture(self)
        seed, tasks = self._begin(draws_a_seed=not keeps_workers)
        record = {"start": start, "rank": Ranks(None, None).place.rank, "checksum": 0, "_num_yielded": 0}
        record |= (
            {"seed": earlier["seed"], "epoch": earlier["epoch"] + 1} if keeps_workers else {"seed": seed, "epoch": 0}
        )
        return self._epoch(tasks, record | {"_iterator_finished": False})

    def _begin(self, draws_a_seed: bool) -> tuple[int, Iterator[Task]]:
        """Makes the same draws as PyTorch does, so that a seeded program shuffles as it did before."""
        keys = iter(self._index_sampler)
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator)) if draws_a_seed else 0
        samplers = list(epoch_state.samplers_of(self))
        # Accelerate resumes by skipping batches, and its sampler alone then knows the seed and the epoch.
        skipped = sum(getattr(sampler, "skip_batches", 0) for sampler in samplers)
        for sampler in (one for one in samplers if hasattr(one, "initial_seed")):
            seed = hash((sampler.initial_seed, sampler.epoch)) % (1 << 62)
        tasks = enumerate(map(list, keys) if self._auto_collation else ([key] for key in keys), skipped)
        return seed, chain(list(islice(tasks, 1)), tasks)  # most samplers shuffle when they are first asked

    def _replayed(self, record: dict[str, Any]) -> Iterator[Task]:
        """The rest of a checkpoint's epoch. The program's own generators stay as they are."""
        epochs = [
            (one, one.epoch) for one in epoch_state.samplers_of(self) if isinstance(getattr(one, "epoch", ""), int)
        ]
        with globals_kept():
            epoch_state.restore(self, record["start"])
            tasks, total = self._begin(draws_a_seed=not record["epoch"])[1], 0
            for _, keys in islice(tasks, record["_num_yielded"]):
                total = checksum(keys, total)
            if record["_iterator_finished"]:
                next(tasks, None)
                for sampler, epoch in epochs:
                    sampler.epoch = max(epoch, sampler.epoch + record.get("advances_samplers", 0))
        if total != record["checksum"] and record["rank"] == Ranks(None, None).place.rank:
            raise ConfigError(
                "The sampler does not repeat the checkpoint's epoch. Use the same dataset, batch_size and sampler, "
                "and give a sampler that has a generator of its own a state_dict and a load_state_dict."
            )
        return tasks

    def _epoch(self, tasks: Iterator[Task], record: dict[str, Any]) -> Epoch:
        self._record = record
        if not self.num_workers:
            make = partial(_in_this_process, self._as_dataset(), record)
        else:
            feed = self._feed or self._forked(self._as_dataset(), record["seed"])
            self._feed = feed if self.persistent_workers else None
            make = partial(_in_workers, _Workers(feed, self), record)
        on_device = self.collate_fn.on_device if isinstance(self.collate_fn, Collate) else None
        pins = self.pin_memory and torch.cuda.is_available()
        deliver = on_device or (lambda shards: pinned_ahead(_values(shards)) if pins else _values(shards))
        epoch = Epoch(tasks, lambda own: deliver(make(own)), self.__len__, record)
        if on_device and self._feed:  # two iterators cannot both pin the slots of the same workers
            if self._latest and (earlier := self._latest()) is not None:
                earlier.pause()
            self._latest = weakref.ref(epoch)
        return epoch

    def _as_dataset(self) -> Dataset:
        function, fast_path = self.collate_fn, None
        if isinstance(function, Collate):
            fast_path, function = function.fast_path, function.function
        if not self._auto_collation:
            return Dataset(0, self.dataset.__getitem__, lambda samples: function(samples[0]))
        get_many = getattr(self.dataset, "__getitems__", None)
        return Dataset(0, self.dataset.__getitem__, function, get_many, fast_path and fast_path())

    def _forked(self, dataset: Dataset, seed: int) -> Feed:
        from prefetch.torch.forked_daemon import forked_feed

        set_up = partial(_set_up_worker, self.dataset, self.num_workers, seed, self.worker_init_fn)
        source = InheritedSource(type(self.dataset).__name__, inherited=Inherited(dataset, set_up))
        depth = min(max(((self.prefetch_factor or 2) - 1) * self.num_workers, 1), MAX_DEPTH)
        runtime = Runtime(self.num_workers, depth, timeout=self.timeout or _NO_LIMIT)
        return forked_feed(Config({"data": Stream(source, batch_size=1)}, runtime, "DataLoader", None))


class _Workers:
    """Those that are not persistent end with the epoch's iterator."""

    def __init__(self, feed: Feed, loader: DataLoader[Any]) -> None:
        self.feed, self._is_persistent = feed, loader.persistent_workers

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._is_persistent and not is_finalizing():
            self.feed.close()

    __del__ = close


def _counted(batches: Iterator[Any], record: dict[str, Any]) -> Iterator[Any]:
    """Those of an IterableDataset, so that a checkpoint shows whether it was made in mid-epoch."""
    for batch in batches:
        record["_num_yielded"] += 1
        yield batch
    record["_iterator_finished"] = True


def _set_up_worker(dataset: Any, workers: int, seed: int, init: Callable[[int], None] | None, number: int) -> None:
    number %= workers
    # What get_worker_info() gives. With it, default_collate would stack into /dev/shm.
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed + number, dataset=dataset)
    collate.default_collate_fn_map[torch.Tensor] = lambda tensors, collate_fn_map: torch.stack(list(tensors))
    seed_globals(seed + number)
    if init:
        init(number)


def _in_workers(workers: _Workers, record: dict[str, Any], tasks: Iterable[Task]) -> Generator[Any, None, None]:
    wants = (Want(record["epoch"], step, [serialize.dump(keys).tobytes()]) for step, keys in tasks)
    with closing(workers.feed.shards(wants)) as shards:
        yield from shards
    workers.close()


def _values(shards: Generator[Shard, None, None]) -> Generator[Any, None, None]:
    with closing(shards):
        yield from map(lambda shard: shard.value, shards)  # noqa: C417 (a loop's variable would hold the lease)


def _in_this_process(dataset: Dataset, record: dict[str, Any], tasks: Iterable[Task]) -> Generator[Any, None, None]:
    """As in PyTorch, the dataset draws from the program's own generators. A converted one is seeded for each batch."""
    assert dataset.collate
    for step, keys in tasks:
        try:
            if dataset.make:
                with globals_kept():
                    seed_globals(hash((record["seed"], record["epoch"], step, checksum(keys, 0))) % (1 << 62))
                    batch = dataset.make(keys, serialize.Memory())
            else:
                samples = dataset.get_many(keys) if dataset.get_many else [dataset.get(key) for key in keys]
                batch = dataset.collate(samples)
        except StopIteration as error:  # as it is, it would pass for the end of the epoch
            raise SampleError(f"The batch of the samples {keys!s:.200}: StopIteration: {error}") from error
        yield Shard(batch, len(keys))


def pinned_ahead(batches: Iterator[Any], pin: Callable[[Any], Any] | None = None) -> Generator[Any, None, None]:
    """Copies each batch into pinned memory in a thread, while the trainer works on the one before it."""
    return one_ahead(pin or partial(_pinned, torch.cuda.current_device()), batches)


def _pinned(device: int, batch: Any) -> Any:
    with torch.cuda.device(device):
        return pin_memory(batch)  # type: ignore[no-untyped-call]
