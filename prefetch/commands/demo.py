"""A first run, on generated data."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from prefetch.commands.demo_data import write_demo
from prefetch.commands.screen import console, progress, say, table
from prefetch.config.loading import load_config
from prefetch.errors import ConfigError
from prefetch.trainer.loader import Loader

_FOLDER = "prefetchd-demo"
_WARM_UP = 10  # steps


def _pace(name: str, batches: Iterable[Any], steps: int) -> float:
    """Images a second."""
    images, start = 0, 0.0
    with progress() as bar:
        for step, batch in enumerate(bar.track(islice(batches, _WARM_UP + steps), _WARM_UP + steps, description=name)):
            images, start = (0, time.perf_counter()) if step < _WARM_UP else (images + len(batch), start)
        return images / (time.perf_counter() - start)


def _program() -> str:
    """What starts prefetchd where the user is."""
    usual = "prefetchd" if shutil.which("prefetchd") else shlex.join([sys.executable, "-m", "prefetch"])
    return shlex.quote(os.environ["PREFETCH_PROGRAM"]) if "PREFETCH_PROGRAM" in os.environ else usual


def demo(
    keep: Annotated[Path | None, typer.Option(help=f"A new folder for the data. By default {_FOLDER}.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many batches to time.")] = 150,
) -> None:
    """Load a generated dataset, compare the speed with PyTorch's DataLoader, and draw a batch."""
    folder = keep or Path(_FOLDER)
    is_there = not keep and (folder / "demo.yaml").exists()
    if not is_there and folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty. Name a new folder with --keep.")
    file = folder / "demo.yaml" if is_there else write_demo(folder)
    say(f"{folder} holds small pictures of shapes, with boxes. Loading them resized, flipped and normalised:", "")
    with Loader(load_config(file, ["streams.train.source.targets=[boxes]"]), rank=0, world_size=1) as loader:
        rates = {"prefetchd": _pace("prefetchd", loader.steps(_WARM_UP + steps), steps)}
        workers = len(loader.stats()["workers"])
    if has_torch := bool(find_spec("torch")):
        from prefetch.commands.demo_peer import batches_of_pytorch

        rates["PyTorch's DataLoader"] = _pace("PyTorch", batches_of_pytorch(folder, workers), steps)
    console.print(
        table([f"with {workers} workers", "images/s"], ((name, f"{rate:,.0f}") for name, rate in rates.items()))
    )
    if not has_torch:
        say("Where PyTorch is installed, this also times its DataLoader.")
    with Loader(load_config(file, ["runtime.workers=0"]), rank=0, world_size=1) as loader:
        next(iter(loader)).show().save(folder / "batch.png")
    say("", f"{folder / 'batch.png'} shows a batch as a model gets it, and {file} says how it is made.")
    say(f"Next: {_program()} check {shlex.quote(str(file))}")
