"""What a daemon is doing, for people and for programs."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from prefetch.commands.options import AsJson
from prefetch.commands.screen import console, say_json, table
from prefetch.errors import ConfigError
from prefetch.ipc.connection import Connection, find_daemon, running_daemons
from prefetch.ipc.status import RankStatus, Status, StreamStatus, WorkerStatus
from prefetch.system.meter import STAGES
from prefetch.system.terminal import printable


def status(
    name: Annotated[str | None, typer.Argument(help="A daemon's name or process id. By default all.")] = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the view up to date.")] = False,
) -> None:
    """Show throughput, waiting and a verdict."""
    line = Connection.to(find_daemon(name)) if name else None

    def reports() -> list[Status]:
        return [line.status()] if line else list(running_daemons().values())

    if as_json and watch:
        raise ConfigError("--json and --watch do not go together. To follow the figures, set runtime.metrics.")
    if as_json:
        say_json(reports()[0] if line else reports())
    elif watch:
        with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(view(reports()), refresh=True)
                time.sleep(1)
    else:
        console.print(view(reports()))


def view(reports: list[Status]) -> RenderableType:
    parts = [spaced for report in reports for part in _parts(report) for spaced in (part, "")]
    return Group(*parts[:-1]) if parts else "No daemon is running."


def _parts(report: Status) -> Iterator[RenderableType]:
    streams = report["streams"]
    yield Text.assemble(
        (printable(report["name"]), "bold"),
        f"  process {report['pid']}, {report['state']}, up {report['uptime_s']:.0f} s, "
        f"{report['shared_mb']:.0f} MB shared, {report['picture_cache_mb']:,.0f} MB in the picture cache, "
        f"depth {report['depth']}, {report['restarts']} restarts",
    )
    yield Text(printable(report["verdict"]["text"]), "green" if report["verdict"]["code"] == "trainer" else "yellow")
    for change in report["changes"][-3:]:
        yield Text(printable(change), "dim")
    if report["remote_trouble"]:
        yield Text(printable(report["remote_trouble"]), "red")
    yield table(
        ["stream", "images/s", "padding", "picture cache hits", "disk cache hits", "bad samples"],
        map(_stream_row, streams.items()),
    )
    yield table(
        ["ms an image", *STAGES],
        ([name, *(f"{ms:.2f}" for ms in stream["stage_ms"].values())] for name, stream in streams.items()),
    )
    for name, stream in streams.items():
        if stream["offload"]:
            shares = ", ".join(f"{stage} {share:.0%}" for stage, share in stream["device_share"].items())
            kept = f" In the workers, with all before them: {', '.join(stream['kept_in_workers'])}."
            yield Text(printable(f"{name} on the device: {shares}.{kept * bool(stream['kept_in_workers'])}"))
    if ranks := [_rank_row(name, rank) for name, stream in streams.items() for rank in stream["ranks"]]:
        yield table(["rank", "process", "steps/s", "waiting", "for device", "queue"], ranks)
    yield table(["worker", "process", "busy", "CPU", "private MB"], map(_worker_row, report["workers"]))
    if slowest := sorted((one for stream in streams.values() for one in stream["slowest"]), key=lambda f: -f["ms"]):
        yield table(["slowest files", "ms"], ([one["file"], f"{one['ms']:.0f}"] for one in slowest[:3]))


def _stream_row(item: tuple[str, StreamStatus]) -> list[object]:
    name, stream = item
    hits = [
        _share(stream["picture_cache_hits"], stream["picture_cache_misses"]),
        _share(stream["cache_hits"], stream["cache_misses"]),
    ]
    return [name, f"{stream['images_per_s']:,.0f}", f"{stream['padding_waste']:.0%}", *hits, stream["bad_samples"]]


def _share(hits: int, misses: int) -> str:
    return f"{hits / (hits + misses):.0%}" if hits + misses else "-"


def _rank_row(stream: str, rank: RankStatus) -> list[object]:
    return [
        f"{stream} {rank['rank']} of {rank['world_size']}",
        rank["pid"],
        f"{rank['steps_per_s']:.1f}",
        f"{rank['waiting']:.0%}",
        f"{rank['finishing']:.0%}",
        f"{rank['queued']}/{rank['queue_size']}",
    ]


def _worker_row(worker: WorkerStatus) -> list[object]:
    where = f"{worker['kind']} {worker.get('host', '')}".strip()
    memory = f"{worker['private_mb']:.0f}" if "private_mb" in worker else "-"
    return [where, worker["pid"], f"{worker['busy']:.0%}", f"{worker['cpu']:.0%}", memory]
