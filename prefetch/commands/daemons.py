"""Starting, stopping and resizing a daemon."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from prefetch.commands.options import ConfigFile, Name, Overrides
from prefetch.commands.screen import say
from prefetch.config.loading import OVERRIDES_VARIABLE, load_config
from prefetch.config.sections import MAX_DEPTH, MAX_WORKERS, START_PATIENCE
from prefetch.config.streams import Config
from prefetch.errors import ConfigError, DaemonError
from prefetch.ipc.connection import Connection, find_daemon
from prefetch.ipc.discovery import already_running, become_daemon, dial_or_start
from prefetch.ipc.protocol import Hold, Ping, Pong, Scale
from prefetch.ipc.status import Status
from prefetch.system.inputs import Surroundings
from prefetch.system.listing_bar import ListingBar
from prefetch.trainer.daemon_feed import key_for_start, launch_of, reach_daemon


def _for_daemon(file: Path, overrides: list[str] | None) -> Config:
    config = load_config(file, overrides or ())
    if config.runtime.workers == 0:
        raise ConfigError("runtime.workers is 0, which runs inside the trainer and needs no daemon. Set it to auto.")
    return config


def _once_serving(line: Connection) -> Status:
    with ListingBar() as bar:
        while (report := line.status())["state"] != "serving":
            bar.show(line.ask(Ping(), Pong).listing)
            time.sleep(0.02)
    return report


def start(
    file: ConfigFile,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background.")] = False,
    log: Annotated[Path | None, typer.Option(help="The log file of a detached daemon.")] = None,
    overrides: Overrides = None,
) -> None:
    """Start a daemon that stays until it is stopped."""
    if log and not detach:
        raise ConfigError("--log needs --detach. In the foreground the log goes to standard error.")
    config = _for_daemon(file, overrides)
    here = Surroundings.here()
    launch = launch_of(config, key_for_start(config, here), here, stays=True, log=log and log.absolute())
    if not detach:
        become_daemon(msgspec.structs.replace(launch, log=None))
    connection, is_new = dial_or_start(launch)
    if not is_new:
        raise already_running(launch)
    report = _once_serving(Connection(connection, START_PATIENCE))
    say(f"Started {config.name}, as process {report['pid']}. Its log is {launch.log}")


def stop(name: Name) -> None:
    """Stop a daemon."""
    Connection.to(find_daemon(name)).stop()
    say(f"Stopped {name}.")


def scale(
    name: Name,
    workers: Annotated[int | None, typer.Argument(min=0, max=MAX_WORKERS, help="How many it is to have.")] = None,
    depth: Annotated[int | None, typer.Option(min=1, max=MAX_DEPTH, help="Its new runtime.depth.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Count the workers on Ray, not the local ones.")] = False,
) -> None:
    """Change the number of workers of a running daemon. No byte changes."""
    if workers is None and depth is None:
        raise typer.BadParameter("Give a number of workers, or --depth.")
    Connection.to(find_daemon(name)).ask(Scale(workers, ray, depth), Pong)
    size = f"a depth of {depth}" if workers is None else f"{workers} worker{'s' * (workers != 1)}{' on Ray' * ray}"
    say(f"Scaled {name} to {size}.")


def run(
    file: ConfigFile,
    command: Annotated[list[str], typer.Argument(help="The training command, after --.", show_default=False)],
    overrides: Overrides = None,
) -> None:
    """Run a command with a daemon beside it, and exit with the command's status."""
    config = _for_daemon(file, overrides)
    connection, is_new = reach_daemon(config, config.key(), Surroundings.here())
    line = Connection(connection, START_PATIENCE)
    line.send(Hold())
    try:
        _once_serving(line)
        handed_on = json.dumps({os.path.realpath(file): overrides or []})
        child = subprocess.Popen(command, env=os.environ | {OVERRIDES_VARIABLE: handed_on})
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        code = child.wait()
    finally:
        with suppress(DaemonError):
            if is_new and not any(stream["ranks"] for stream in line.status()["streams"].values()):
                line.stop()
    raise typer.Exit(code if code >= 0 else 128 - code)
