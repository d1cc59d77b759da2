"""The whole pipeline, on generated data."""

import multiprocessing
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from prefetch.commands.demo_data import write_demo
from prefetch.commands.screen import console, progress, say, table
from prefetch.config.loading import load_config
from prefetch.errors import ConfigError
from prefetch.ipc.connection import Connection, DaemonGoneError, find_daemon
from prefetch.trainer.loader import Loader

_RANKS = 2
_TRANSPORTS = ("shm", "zmq")
_progress: Any = None  # the steps that each trainer has taken, in shared memory


def _share(steps_taken: Any) -> None:
    global _progress
    _progress = steps_taken


def _train(file: Path, transport: str, rank: int, steps: int) -> tuple[float, int, int]:
    """A trainer process. Gives its images a second, a checksum of its first epoch, and the daemon's process id."""
    config = load_config(file, [f"runtime.transport={transport}", "streams.train.source.targets=[boxes]"])
    with Loader(config, "train", rank=rank, world_size=_RANKS) as loader:
        checksum = 0
        for batch in loader:
            checksum = zlib.crc32(batch.images.data, checksum)
        start, images = time.perf_counter(), 0
        for batch in loader.steps(steps):
            images += len(batch)
            _progress[rank] += 1
        return images / (time.perf_counter() - start), checksum, loader.stats()["pid"]


def _serve(file: Path, transport: str, steps: int) -> tuple[float, tuple[int, ...]]:
    context = multiprocessing.get_context("spawn")
    taken = context.Array("q", _RANKS, lock=False)
    with ProcessPoolExecutor(_RANKS, context, _share, (taken,)) as trainers, progress() as bar:
        task = bar.add_task(f"{transport}: feeding {_RANKS} trainers", total=_RANKS * steps)
        results = [trainers.submit(_train, file, transport, rank, steps) for rank in range(_RANKS)]
        while wait(results, 0.1).not_done:
            bar.update(task, completed=sum(taken))
    rates, checksums, daemons = zip(*(result.result() for result in results), strict=True)
    with suppress(DaemonGoneError):
        Connection.to(find_daemon(str(daemons[-1]))).stop()
    return _RANKS * min(rates), checksums


def demo(
    keep: Annotated[Path | None, typer.Option(help="Leave the data and its config in this new folder.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to time.")] = 300,
) -> None:
    """Run the whole pipeline on generated data."""
    if keep and keep.exists() and any(keep.iterdir()):
        raise ConfigError(f"{keep} is not empty. Name a new folder.")
    with tempfile.TemporaryDirectory() as temporary:
        file = write_demo(keep or Path(temporary))
        say(f"Made a small detection set. Serving it, resized and normalised, to {_RANKS} trainer processes.\n")
        rates, checksums = zip(*(_serve(file, transport, steps) for transport in _TRANSPORTS), strict=True)
    console.print(table(["transport", "images/s"], zip(_TRANSPORTS, (f"{rate:,.0f}" for rate in rates), strict=True)))
    same = len(set(checksums)) == 1
    say("\nBoth transports gave the same bytes." if same else "\nThe transports gave different bytes. This is a bug.")
    say(f"Next: prefetchd preview {file}" if keep else "Next: prefetchd init detection > coco.yaml")
    raise typer.Exit(int(not same))
