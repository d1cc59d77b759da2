"""The contenders that several workloads have."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import prefetch
from benchmarks.race import WORKERS, ahead
from prefetch.config.loading import load_config
from prefetch.ipc.protocol import ShardRequest
from prefetch.ipc.serialize import Writer
from prefetch.sampling.plan import Position
from prefetch.system.inputs import Surroundings
from prefetch.trainer.loader import requests_from
from prefetch.workers.assembly.pipeline import Pipeline
from prefetch.workers.indexing.build import build_index
from prefetch.workers.recorder import Recorder

Batches = Generator[Any, None, None]

ENDLESS = 1 << 60


def config_of(stream: dict[str, Any], **runtime: Any) -> dict[str, Any]:
    """The depth is fixed, or the pauses between rounds would deepen the queue past what the run-up empties.

    The picture cache is off unless a benchmark asks for it, since most of them repeat a hundred photos.
    """
    return {"runtime": {"workers": WORKERS, "depth": 2, "picture_cache_gb": 0, **runtime}, "streams": {"train": stream}}


def prefetchd(stream: dict[str, Any], **runtime: Any) -> Batches:
    with prefetch.Loader(config_of(stream, **runtime)) as loader:
        yield from loader.steps(ENDLESS)


def from_second_epoch(stream: dict[str, Any], picture_cache_gb: Any = "auto") -> Batches:
    with prefetch.Loader(config_of(stream, picture_cache_gb=picture_cache_gb)) as loader:
        sum(map(len, loader))
        yield from loader.steps(ENDLESS)


def kernels_in_threads(stream: dict[str, Any]) -> Batches:
    """Our own `make_shard` inside the trainer, into reused memory and with no delivery at all."""
    cv2.setNumThreads(0)
    config, own = load_config(config_of(stream)), threading.local()
    index = build_index(config, Surroundings.here(), Recorder())["train"]
    slots = itertools.cycle([Writer(partial(_start_of, np.empty(1 << 28, np.uint8))) for _ in range(2 * WORKERS + 2)])

    def make(task: tuple[ShardRequest, Writer]) -> Any:
        if not hasattr(own, "pipeline"):
            own.pipeline = Pipeline(config.streams["train"], index, Recorder())
        return own.pipeline.make_shard(task[0], 0, 1, task[1]).value

    requests = requests_from(index.info.schedule(1), Position(0, 0))
    yield from ahead(ThreadPoolExecutor(WORKERS), make, zip(requests, slots, strict=False))


def _start_of(memory: np.ndarray, size: int) -> memoryview:
    return memory.data[:size]


class Mapped:
    """A map-style dataset."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function, self.items = function, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


def dataloader(
    dataset: Any, batches: Iterable[list[int]], collate: Any = None, kind: Any = None, **options: Any
) -> Batches:
    """PyTorch's, unless `kind` is another. Each sample is a tuple that starts with its image."""
    import torch.utils.data

    cv2.setNumThreads(0)
    options = {
        "batch_sampler": batches,
        "collate_fn": collate,
        "num_workers": WORKERS,
        "persistent_workers": True,
    } | options
    for batch in (kind or torch.utils.data.DataLoader)(dataset, **options):
        yield batch[0]


def as_usually_run(contender: Callable[[], Batches]) -> Batches:
    """With glibc's default of a fresh mapping for each large allocation."""
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    # The two thresholds are where glibc's own adjustment ends up.
    for setting, value in {mmap_max: 65536, mmap_threshold: 32 << 20, trim_threshold: 64 << 20}.items():
        libc.mallopt(setting, value)
    return contender()


def shared_tensor(shape: Sequence[int]) -> Any:
    """Where PyTorch's own collate function stacks in a worker. It saves a copy on the way to the trainer."""
    import torch

    return torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * int(np.prod(shape)))).view(shape)


@cache
def _ring() -> np.ndarray:
    cv2.setNumThreads(0)
    return np.ones((4, 3 * 1344 * 1344), np.float32)


def _decode_and_write(tasks: list[tuple[str, int]]) -> range:
    for memory, (path, values) in zip(itertools.cycle(_ring()), tasks):
        cv2.imdecode(np.frombuffer(Path(path).read_bytes(), np.uint8), cv2.IMREAD_COLOR)
        memory[:values].view(np.uint8).fill(1)
    return range(len(tasks))


def floor(tasks: list[tuple[str, int]]) -> Batches:
    """Processes that only decode each JPEG, and write as many bytes as its output has, once."""
    chunks = [tasks[first : first + 20] for first in range(0, len(tasks), 20)]
    yield from ahead(ProcessPoolExecutor(WORKERS), _decode_and_write, itertools.cycle(chunks))
