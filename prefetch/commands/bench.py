"""How fast the user's own config runs."""

from dataclasses import asdict
from typing import Annotated

import typer

from prefetch.commands.harness import Harness
from prefetch.commands.options import AsJson, ConfigFile, OneStream, Overrides, Ranks, StepMs, load_alone
from prefetch.commands.screen import console, progress, say, say_json, table


def bench(
    file: ConfigFile,
    stream: OneStream = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to measure.")] = 10,
    step_ms: StepMs = 0,
    ranks: Ranks = 1,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Measure throughput, CPU and memory on your data."""
    config = load_alone(file, overrides)
    name = config.stream_name(stream)
    with progress() as bar:
        bar.add_task(f"Measuring for {seconds:g} s", total=None)
        with Harness(config, name, ranks) as harness:
            result, report = harness.measure(seconds, step_ms), harness.status()
    stages, memory = report["streams"][name]["stage_ms"], max(worker["private_mb"] for worker in report["workers"])
    if as_json:
        sizes = {"workers": len(report["workers"]), "worker_mb": memory, "shared_mb": report["shared_mb"]}
        say_json(
            asdict(result)
            | sizes
            | {"total_ms": sum(stages.values()), "stage_ms": stages, "verdict": report["verdict"]}
        )
        return
    rows = [
        ("images/s", f"{result.images_per_s:,.0f}"),
        *([("trainer's time spent waiting", f"{result.waiting:.0%}")] if step_ms else []),
        ("a worker's ms an image", f"{sum(stages.values()):.3g}"),
        *((f"  {stage}", f"{ms:.3g}") for stage, ms in stages.items()),
        ("CPU ms an image, with the daemon's", f"{result.cpu_ms:.3g}"),
        ("workers", len(report["workers"])),
        ("private MB a worker", f"{memory:.0f}"),
        ("shared MB", f"{report['shared_mb']:.0f}"),
    ]
    console.print(table(["measure", "value"], rows))
    say()
    say(report["verdict"]["text"] if step_ms else "Add --step-ms with your model's step time to get a verdict.")
