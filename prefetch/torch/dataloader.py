"""The drop-in DataLoader. It inherits PyTorch's arguments and samplers, and replaces only the workers."""

import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch.utils.data
from torch.utils.data._utils import collate, worker

from prefetch.config.sections import MAX_DEPTH, Runtime
from prefetch.config.streams import Config
from prefetch.errors import ConfigError, DataWarning, SampleError
from prefetch.ipc.keeper_connection import keep_for_this_process
from prefetch.ipc.protocol import ShardRequest
from prefetch.shard.contents import Shard
from prefetch.system.user_code import globals_kept, seed_globals
from prefetch.torch import accelerate_hook, epoch_state
from prefetch.torch.device_stage import Deliver, Shards, values_on_host
from prefetch.torch.epoch import Epoch, Make, SampledKeys, checksum
from prefetch.torch.sampled_stream import SampledStream
from prefetch.trainer.feed import Feed, open_feed
from prefetch.trainer.looks import site_of
from prefetch.trainer.ranks import Ranks
from prefetch.workers.sources.dataloader_stream import DataLoaderStream, WorkerSetup
from prefetch.workers.sources.python import UserDataset

T = TypeVar("T")

FORMAT = 1  # of its checkpoints

_NO_LIMIT = 1e9  # seconds


class Collate:
    """Holds the collate function. Trainers that rebuild a DataLoader pass it on, so it is what marks one as ours."""

    def __init__(
        self,
        function: Callable[..., Any],
        sampled_stream: Callable[["DataLoader[Any]"], SampledStream] | None = None,
        on_device: Deliver | None = None,
    ) -> None:
        """`sampled_stream` is asked before each epoch for the stream that is to serve the loader."""
        self.function, self.sampled_stream, self.on_device = function, sampled_stream, on_device

    def __call__(self, samples: Any) -> Any:
        return self.function(samples)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """timm asks whether the collate function is its own, before it switches MixUp off."""
        return Collate if isinstance(self.function, FunctionType) else type(self.function)

    def __eq__(self, other: object) -> bool:
        return bool(self.function == getattr(other, "function", other))

    def __hash__(self) -> int:
        return hash(self.function)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "function"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts switch such things as `loader.collate_fn.mixup_enabled`."""
        if name in ("function", "sampled_stream", "on_device"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.function, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Collate, (self.function, self.sampled_stream, self.on_device)


class DataLoader(torch.utils.data.DataLoader[T]):
    """Takes the arguments of `torch.utils.data.DataLoader`, with their meaning.

    Its private names begin with two underscores, since `convert` mixes it into subclasses that have their own.
    """

    def __init__(self, dataset: torch.utils.data.Dataset[T], *arguments: Any, **options: Any) -> None:
        super().__init__(dataset, *arguments, **options)
        self._set_up_prefetching()

    def _set_up_prefetching(self) -> None:
        self.__is_iterable = isinstance(self.dataset, torch.utils.data.IterableDataset)
        if self.__is_iterable:
            warnings.warn(
                f"{type(self.dataset).__name__} is an IterableDataset, so PyTorch's own workers run it. "
                "A worker that dies is not replaced, the batches depend on num_workers, and state_dict() cannot "
                "resume it.",
                DataWarning,
                stacklevel=3,
            )
        elif not isinstance(self.collate_fn, Collate):
            self.collate_fn = Collate(self.collate_fn)
        self.__workers: _Workers | None = None  # if they are persistent
        self.__latest: weakref.ref[Epoch] | None = None
        self.__record: dict[str, Any] = {}  # of the latest epoch
        self.__resuming = self.__has_begun = False
        self.__look: dict[str, Any] = {}  # the checkpoint and the call sites, while a resumed epoch was only looked at

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_DataLoader__workers": None, "_DataLoader__latest": None, "_DataLoader__look": {}}

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if "_DataLoader__workers" in vars(self) and self.__workers and not is_finalizing():
            self.__workers.close()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it rebuilds a loader."""
        accelerate_hook.install(DataLoader, Collate)
        return False

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches taken so far. Each rank has its own."""
        state = {"format": FORMAT, "_num_yielded": 0, "_iterator_finished": False} | self.__record
        # Lightning counts the batches and never asks past the last, and then goes on with the next epoch.
        # On resuming, it begins that epoch before it has told the samplers.
        has_length = hasattr(self.dataset if self.__is_iterable else self._index_sampler, "__len__")
        if "lightning" in sys._getframe(1).f_globals.get("__name__", "") and has_length:
            is_over = state["_num_yielded"] >= len(self)
            state |= {"_iterator_finished": True, "advances_samplers": True} if is_over else {}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next `for` goes on from there."""
        if state.get("format") != FORMAT:
            raise ConfigError(f"This is no checkpoint of prefetch's DataLoader in format {FORMAT}.")
        if self.__is_iterable and state["_num_yielded"] and not state["_iterator_finished"]:
            raise ConfigError(
                f"The checkpoint is from after {state['_num_yielded']} batches of an epoch, and "
                f"{type(self.dataset).__name__} is an IterableDataset, which would begin again. Give it __getitem__ "
                "and __len__, or use torch.utils.data.DataLoader if it may begin again."
            )
        self.__record, self.__resuming, self.__look = dict(state), "start" in state, {}
        if self.__workers:  # persistent workers have the seed of their first epoch
            self.__workers.close()
            self.__workers = None

    def __iter__(self) -> Any:
        if self.__is_iterable:
            self.__record = {"_num_yielded": 0, "_iterator_finished": False}
            return _counted(super().__iter__(), self.__record)
        site, look, self.__look = site_of(sys._getframe(1)), self.__look, {}
        if look and site not in look["sites"]:  # a program that draws its batches by looks must not get the same one
            self.__record, self.__resuming = dict(look["checkpoint"]), True
        if self.__resuming:
            self.__look = {"checkpoint": dict(self.__record), "sites": {site, *look.get("sites", ())}}
        elif look:
            self.__look = look
        epoch = self.__next_epoch()
        epoch.on_loop = self.__look.clear
        return epoch

    def _get_iterator(self) -> Any:
        """Subclasses that never end, such as Ultralytics', call this."""
        return super()._get_iterator() if self.__is_iterable else self.__next_epoch()

    def __next_epoch(self) -> Epoch:
        earlier, resuming, self.__resuming = self.__record, self.__resuming, False
        if resuming:
            tasks = self.__replayed(earlier)
            if not earlier["_iterator_finished"]:
                return self.__epoch(tasks, earlier)
        keeps_workers = bool(self.persistent_workers and "start" in earlier)
        start = epoch_state.capture(self)
        seed, tasks = self.__begin(draws_a_seed=not keeps_workers)
        record = {"start": start, "rank": Ranks(None, None).place.rank, "checksum": 0, "_num_yielded": 0}
        record |= (
            {"seed": earlier["seed"], "epoch": earlier["epoch"] + 1} if keeps_workers else {"seed": seed, "epoch": 0}
        )
        return self.__epoch(tasks, record | {"_iterator_finished": False})

    def __begin(self, draws_a_seed: bool) -> tuple[int, Iterator[SampledKeys]]:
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

    def __replayed(self, record: dict[str, Any]) -> Iterator[SampledKeys]:
        """The rest of a checkpoint's epoch. The program's own generators stay as they are."""
        epochs = [
            (one, one.epoch) for one in epoch_state.samplers_of(self) if isinstance(getattr(one, "epoch", ""), int)
        ]
        with globals_kept():
            epoch_state.restore(self, record["start"])
            tasks, total = self.__begin(draws_a_seed=not record["epoch"])[1], 0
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

    def __epoch(self, tasks: Iterator[SampledKeys], record: dict[str, Any]) -> Epoch:
        self.__record = record
        holder = self.collate_fn if isinstance(self.collate_fn, Collate) else Collate(self.collate_fn)
        workers = self.__workers or self.__start_workers(holder, record["seed"])
        self.__workers = workers if self.persistent_workers else None
        deliver = holder.on_device or partial(values_on_host, pins=self.pin_memory)
        make: Make
        if workers:
            make = partial(workers.values, deliver, record["epoch"])
        else:
            make = partial(values_on_host, partial(_in_this_process, user_dataset_of(self)), pins=self.pin_memory)
        epoch = Epoch(tasks, make, self.__len__, record)
        if holder.on_device and self.__workers:  # two iterators cannot both pin the slots of the same workers
            if self.__latest and (earlier := self.__latest()) is not None:
                earlier.pause()
            self.__latest = weakref.ref(epoch)
        return epoch

    def __start_workers(self, holder: Collate, seed: int) -> "_Workers | None":
        """None if the dataset runs as it is and there are no workers, so that the loop itself calls it."""
        if not holder.sampled_stream and not self.num_workers:
            return None
        sampled_stream = holder.sampled_stream(self) if holder.sampled_stream else plain_stream_of(self)
        initialize = partial(set_up_worker, self.dataset, self.num_workers, seed, self.worker_init_fn)
        is_read_again, self.__has_begun = self.__has_begun or not _is_in_order(self), True
        stream = DataLoaderStream.of(
            sampled_stream.stream,
            WorkerSetup(type(self.dataset).__name__, initialize),
            index=sampled_stream.index,
            collation=sampled_stream.collation,
            run_dataset=sampled_stream.run_dataset,
            is_read_again=is_read_again,
        )
        depth = min(max(((self.prefetch_factor or 2) - 1) * self.num_workers, 1), MAX_DEPTH)
        runtime = Runtime(
            self.num_workers, depth, timeout=self.timeout or _NO_LIMIT, picture_cache_gb=sampled_stream.picture_cache_gb
        )
        config = Config({sampled_stream.index.info.name: stream}, runtime, "DataLoader", None)
        return _Workers(_open_feed(config), sampled_stream, self.persistent_workers)


def user_dataset_of(loader: DataLoader[Any]) -> UserDataset:
    dataset: Any = loader.dataset
    function = loader.collate_fn.function if isinstance(loader.collate_fn, Collate) else loader.collate_fn
    if not loader._auto_collation:
        return UserDataset(0, dataset.__getitem__, lambda samples: function(samples[0]))
    return UserDataset(0, dataset.__getitem__, function, getattr(dataset, "__getitems__", None))


def plain_stream_of(loader: DataLoader[Any]) -> SampledStream:
    """The stream in which the dataset runs as it is."""
    count = 0
    with suppress(TypeError, NotImplementedError):  # a sampler of the user's own needs no length
        count = len(loader.dataset)  # type: ignore[arg-type]
    return SampledStream.for_dataset(replace(user_dataset_of(loader), count=count), type(loader.dataset).__name__)


class _Workers:
    """A feed, and the requests that it serves. Unless the workers are persistent, they end with their epoch."""

    def __init__(self, feed: Feed, sampled_stream: SampledStream, is_persistent: bool) -> None:
        self._feed, self._sampled_stream, self._is_persistent = feed, sampled_stream, is_persistent

    def values(self, deliver: Deliver, epoch: int, tasks: Iterable[SampledKeys]) -> Generator[Any, None, None]:
        yield from deliver(self._shards, self._sampled_stream.requests(tasks, epoch))
        if not self._is_persistent:
            self.close()

    def _shards(self, requests: Iterable[ShardRequest]) -> Shards:
        with closing(self._feed.shards(requests)) as shards:
            yield from map(self._sampled_stream.reported, shards)

    def close(self) -> None:
        self._feed.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._is_persistent and not is_finalizing():
            self.close()


def _is_in_order(loader: DataLoader[Any]) -> bool:
    """As for evaluation or inference."""
    sampler = getattr(loader.batch_sampler, "sampler", loader._index_sampler)
    return isinstance(sampler, torch.utils.data.SequentialSampler) or getattr(sampler, "shuffle", True) is False


def _open_feed(config: Config) -> Feed:
    if config.runtime.picture_cache_gb and sys.platform == "linux":
        keep_for_this_process()
    if not config.runtime.workers:
        return open_feed(config, None)
    from prefetch.torch.forked_daemon import forked_feed  # late, since it needs Linux

    return forked_feed(config)


def _counted(batches: Iterator[Any], record: dict[str, Any]) -> Iterator[Any]:
    """Those of an IterableDataset, so that a checkpoint shows whether it was made in mid-epoch."""
    for batch in batches:
        record["_num_yielded"] += 1
        yield batch
    record["_iterator_finished"] = True


def set_up_worker(dataset: Any, workers: int, seed: int, init: Callable[[int], None] | None, number: int) -> None:
    if not workers:  # the trainer makes the batches, and PyTorch would not call `init`
        seed_globals(seed)
        return
    number %= workers
    # What get_worker_info() gives. With it, default_collate would stack into /dev/shm.
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=workers, seed=seed + number, dataset=dataset)
    collate.default_collate_fn_map[torch.Tensor] = lambda tensors, collate_fn_map: torch.stack(list(tensors))
    seed_globals(seed + number)
    if init:
        init(number)


def _in_this_process(dataset: UserDataset, tasks: Iterable[SampledKeys]) -> Shards:
    """As in PyTorch, the dataset draws from the program's own generators."""
    assert dataset.collate
    for _, keys in tasks:
        try:
            samples = dataset.get_many(keys) if dataset.get_many else [dataset.get(key) for key in keys]
            batch = dataset.collate(samples)
        except StopIteration as error:  # as it is, it would pass for the end of the epoch
            raise SampleError(f"The batch of the samples {keys!s:.200}: StopIteration: {error}") from error
        yield Shard(batch, len(keys))
