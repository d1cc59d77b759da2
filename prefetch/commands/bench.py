"""How fast the user's own config runs."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import Annotated

import typer

from prefetch.commands.harness import Harness
from prefetch.commands.options import AsJson, ConfigFile, OneStream, Overrides, Ranks, StepMs, load_alone
from prefetch.commands.screen import console, progress, say, say_json, table
from prefetch.config.streams import Config
from prefetch.errors import ConfigError


def bench(
    file: ConfigFile,
    stream: OneStream = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long to measure.")] = 10,
    step_ms: StepMs = 0,
    ranks: Ranks = 1,
    device: Annotated[str | None, typer.Option(help="Try each level of offload on this device, such as cuda.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Measure throughput, CPU and memory on your data."""
    config = load_alone(file, overrides)
    name = config.stream_name(stream)
    if device is not None:
        if ranks > 1:
            raise ConfigError("--device measures one rank. Leave --ranks out, and --set the batch size of one GPU.")
        _bench_device(config, name, device, seconds, step_ms, as_json)
        return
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


def _bench_device(config: Config, stream: str, name: str, seconds: float, step_ms: float, as_json: bool) -> None:
    if not find_spec("torch"):
        raise ConfigError("--device needs the torch extra: pip install 'prefetchd[torch]'.")
    from prefetch.commands import device_bench  # late, since torch takes seconds to import

    device = device_bench.device_named(name)
    with progress() as bar:
        bar.add_task(f"Measuring each level for {seconds:g} s", total=None)
        results = list(device_bench.try_levels(config, stream, device, seconds, step_ms))
    best, card = device_bench.recommended(results), device_bench.name_of(device)
    if as_json:
        say_json({"device": card, "levels": [asdict(result) for result in results], "recommended": best.offload})
        return
    rows = [
        [str(one.offload), "failed", "", ""]
        if one.problem
        else [str(one.offload), f"{one.levels_apart:.2f}", f"{one.images_per_s:,.0f}", f"{one.next_ms:.2f}"]
        for one in results
    ]
    console.print(table(["offload", "grey levels apart", f"images/s to {card}", "ms in next()"], rows))
    say()
    for result in results:
        if result.problem:
            say(f"{result.offload}: {result.problem}")
    if best.offload:
        gain = best.images_per_s / results[0].images_per_s
        say(f'Recommended: offload="{best.offload}", which is {gain:.1f} times as fast as none.')
    else:
        say("Recommended: no offload, since no level is clearly faster.")
    if not step_ms:
        say("Add --step-ms with your model's step time to see what training would wait.")
