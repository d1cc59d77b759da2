"""Writes a timeline of a running daemon in the Trace Event Format, which Perfetto opens."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from prefetch.commands.options import Name
from prefetch.commands.screen import say
from prefetch.ipc.connection import Connection, DaemonGoneError, find_daemon
from prefetch.ipc.protocol import GetTimelines, Pong, Timeline


def _events(timelines: list[Timeline]) -> Iterator[dict[str, Any]]:
    """Each track is shown as a process. Times are whole microseconds, so that neighbours never overlap."""
    first = min((span[1] for one in timelines for span in one.spans), default=0)
    numbers: dict[str, int] = {}
    ends: dict[str, int] = {}
    for track, at, spans, counters in ((one.track, one.at, one.spans, one.counters) for one in timelines):
        if is_new := track not in numbers:
            numbers[track] = len(numbers) + 1
        place = {"pid": numbers[track], "tid": numbers[track]}
        if is_new:
            yield place | {"ph": "M", "name": "process_name", "args": {"name": track}}
        for name, began, ended, sample in spans:
            start = max(round(1e6 * (began - first)), ends.get(track, 0))
            ends[track] = max(round(1e6 * (ended - first)), start)
            yield place | {"ph": "X", "name": name, "ts": start, "dur": ends[track] - start, "args": {"about": sample}}
        if counters:
            yield place | {"ph": "C", "name": "queue", "ts": max(round(1e6 * (at - first)), 0), "args": counters}


def trace(
    name: Name,
    seconds: Annotated[float, typer.Option(min=0.1, max=600, help="How long to record.")] = 5,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("trace.json"),
) -> None:
    """Record the workers' stages, the queues and each rank's waits, for ui.perfetto.dev."""
    line, timelines = Connection.to(find_daemon(name)), []
    with output.open("w") as file:
        line.ask(GetTimelines(), Pong)
        deadline = time.monotonic() + seconds
        with suppress(KeyboardInterrupt, DaemonGoneError):
            while time.monotonic() < deadline:
                if isinstance(reply := line.receive(), Timeline):
                    timelines.append(reply)
        line.close()
        events = list(_events(timelines))
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
    say(f"Wrote {len(events):,} events to {output}. Open it at ui.perfetto.dev.")
