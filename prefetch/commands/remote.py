"""Lending this machine's cores to a daemon elsewhere."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated

import typer

from prefetch.commands.options import Overrides
from prefetch.commands.screen import complain, say
from prefetch.config.loading import load_config
from prefetch.config.sections import MAX_WORKERS
from prefetch.errors import ConfigError, PrefetchError
from prefetch.system.children import WORKER_ENVIRONMENT, child_environment
from prefetch.system.inputs import Surroundings
from prefetch.system.resources import usable_cores


def keys(folder: Annotated[Path, typer.Argument(help="Where to put them.", show_default=False)]) -> None:
    """Make the keys that a daemon and its remote workers need."""
    from prefetch.ipc.keys import make_keys

    make_keys(folder)
    say(f"Made keys in {folder}. Copy daemon.key and worker.key_secret to each machine that lends its cores.")


def worker(
    address: Annotated[str, typer.Argument(help="The daemon's runtime.remote.listen, as host:port.")],
    key_folder: Annotated[Path, typer.Option("--keys", help="The folder from `prefetchd keys`.")] = Path("keys"),
    workers: Annotated[int | None, typer.Option(min=1, max=MAX_WORKERS, help="By default one a core.")] = None,
    config: Annotated[Path | None, typer.Option(help="A config, if the data lies under other paths here.")] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds for which the daemon may be out of reach.")] = 300,
    overrides: Overrides = None,
) -> None:
    """Lend this machine's cores to a daemon elsewhere."""
    if overrides and not config:
        raise ConfigError("--set needs --config. Without one, the worker takes the daemon's settings.")
    if not WORKER_ENVIRONMENT.keys() <= os.environ.keys():  # libraries read these only when a process starts
        os.execve(sys.executable, sys.orig_argv, child_environment(Surroundings.here()))
    from prefetch.ipc.keys import worker_keys
    from prefetch.workers.process.remote import RemoteWorker

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    remote = RemoteWorker(address, worker_keys(key_folder), wait)
    remote.prepare(load_config(config, overrides or ()) if config else None)
    raise _keep_running(remote.serve, workers or usable_cores())


def _keep_running(serve: Callable[[], None], count: int) -> PrefetchError:
    """Replaces the workers that die, until one has an error to tell."""
    from prefetch.workers.process.startup import die_with_parent

    context, parent = multiprocessing.get_context("fork"), os.getpid()
    errors, told = context.Pipe(duplex=False)

    def child() -> None:
        die_with_parent(parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            serve()
        except PrefetchError as error:
            told.send(error)

    children: list[BaseProcess] = []
    while not errors.poll():
        for dead in [process for process in children if not process.is_alive()]:
            complain(f"Worker {dead.pid} has ended with status {dead.exitcode}. Replacing it.")
            children.remove(dead)
        while len(children) < count:
            children.append(context.Process(target=child, daemon=True))
            children[-1].start()
        multiprocessing.connection.wait([errors, *(process.sentinel for process in children)])
    error: PrefetchError = errors.recv()
    return error
