"""The `prefetchd` command."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from prefetch.commands import (
    bench,
    cache,
    check,
    daemons,
    demo,
    index,
    init,
    preview,
    remote,
    schema,
    status,
    trace,
    tune,
)
from prefetch.commands.screen import complain
from prefetch.errors import PrefetchError
from prefetch.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_PANELS: dict[str, list[Callable[..., None]]] = {
    "Get started": [demo.demo, init.init, schema.schema],
    "Look at the data": [check.check, preview.preview],
    "Run a daemon": [daemons.start, daemons.stop, daemons.run, status.status, trace.trace],
    "Make it faster": [bench.bench, tune.tune, daemons.scale, cache.cache, index.index],
    "Use other machines": [remote.keys, remote.worker],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """A fast, repeatable data loader for training vision models."""
    if version:
        print(VERSION)
        raise typer.Exit


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
    try:
        app(prog_name="prefetchd")
    except PrefetchError as error:
        complain(f"Error: {error.message}")
        sys.exit(1)
    except OSError as error:
        complain(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}.")
        sys.exit(1)
