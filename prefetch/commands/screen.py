"""All that commands print goes through here, so that names from users' data stay text."""

import json
import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from prefetch.system.terminal import printable

console = Console(markup=False, emoji=False, highlight=False)


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """The first column holds names, and the others figures."""
    columns = [
        Column(printable(text), justify="right" if n else "left", overflow="fold") for n, text in enumerate(headings)
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        result.add_row(*(printable(cell) for cell in row))
    return result


def progress() -> Progress:
    """On a terminal's standard error, and nowhere else."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
