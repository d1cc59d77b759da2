"""Searches for the cheapest runtime settings that keep the trainer fed."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from msgspec.structs import replace

from prefetch.commands.harness import Harness, Throughput
from prefetch.commands.options import AsJson, ConfigFile, OneStream, Overrides, Ranks, StepMs, load_alone
from prefetch.commands.screen import console, progress, say, say_json, table
from prefetch.commands.yamledit import set_runtime
from prefetch.config.sections import Cache
from prefetch.config.streams import Config, Stream
from prefetch.errors import ConfigError
from prefetch.shard.unfinished import Offload
from prefetch.system.resources import usable_cores
from prefetch.trainer.feed import open_feed
from prefetch.workers.transforms.chain import chain_of

_GOOD_ENOUGH = 0.97  # of the best throughput
_DEPTHS, _GENEROUS_DEPTH = (1, 2, 4, 8), 4
_ROUNDS = 3
_SEARCH_SHARE = 0.55  # of the time; starting workers and trying the suggestions take the rest
_REPEATED_SAMPLES = 256

Gains = dict[str, float | None]  # None where the time ran out


class Setting(NamedTuple):
    """In order of cost."""

    workers: int
    depth: int


class Search:
    """Workers first, with a queue too deep to matter, and then the queue."""

    def __init__(self, cores: int) -> None:
        self.results: defaultdict[Setting, list[Throughput]] = defaultdict(list)
        # More workers than cores help where they wait for storage.
        self._ladder = sorted({*(1 << power for power in range(cores.bit_length())), cores, 2 * cores})
        self.most_trials = _ROUNDS * (len(self._ladder) + 2 * (cores > 2) + len(_DEPTHS))

    def median(self, setting: Setting, figure: str = "images_per_s") -> float:
        return float(statistics.median(getattr(result, figure) for result in self.results[setting]))

    def choice(self) -> Setting:
        best = max(map(self.median, self.results))
        return min(setting for setting in self.results if self.median(setting) >= _GOOD_ENOUGH * best)

    def trials(self) -> Iterator[Setting]:
        """Each result has to be in `results` before the next is drawn."""
        yield from [Setting(workers, _GENEROUS_DEPTH) for workers in self._ladder] * _ROUNDS
        for _ in range(2):
            enough = self.choice().workers
            too_few = max((setting.workers for setting in self.results if setting.workers < enough), default=0)
            if enough - too_few > 1:
                yield from [Setting((enough + too_few) // 2, _GENEROUS_DEPTH)] * _ROUNDS
        yield from [Setting(self.choice().workers, depth) for depth in _DEPTHS] * _ROUNDS


def _would_freeze_draws(config: Config, name: str, cached: Stream) -> bool:
    if not cached.user_code():
        return False
    alone = replace(config, runtime=replace(config.runtime, workers=0), streams=config.streams | {name: cached})
    with closing(open_feed(alone, name)) as feed:
        return feed.info.freezes_draws


def _variants(config: Config, name: str, folder: Path) -> Iterator[tuple[str, Stream, Offload | None]]:
    stream = config.streams[name]
    if (stream.transforms or not stream.source.user_code()) and stream.output.dtype != "uint8":
        output = replace(stream.output, dtype="uint8", normalize="none")
        yield "output.dtype: uint8, normalised on the GPU", replace(stream, output=output), None
    transforms = tuple(
        replace(transform, interpolation="antialias")
        if getattr(transform, "interpolation", "") == "linear"
        else transform
        for transform in chain_of(stream.transforms)
    )
    if transforms != stream.transforms:
        yield "interpolation: antialias, which decodes less", replace(stream, transforms=transforms), None
    cached = replace(stream, cache=Cache(folder))
    if not stream.cache and not _would_freeze_draws(config, name, cached):
        yield "a warm cache, which needs disk", cached, None
    for level in ("resize", "decode") if stream.transforms else ():
        yield f'offload="{level}", if the GPU has time to spare', stream, level


def _gains(config: Config, name: str, measure: Callable[[Config, Offload | None], float], deadline: float) -> Gains:
    """Of the changes that are the user's to decide."""
    gains: Gains = {}
    baseline = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for text, stream, offload in _variants(config, name, Path(folder)):
            gains[text] = None
            if time.monotonic() < deadline:
                baseline = baseline or measure(config, None)
                with suppress(ConfigError):  # deep images may not fit uint8
                    gains[text] = measure(replace(config, streams=config.streams | {name: stream}), offload) / baseline
    return gains


def tune(
    file: ConfigFile,
    stream: OneStream = None,
    seconds: Annotated[float, typer.Option(min=1, help="The time budget.")] = 60,
    step_ms: StepMs = 0,
    ranks: Ranks = 1,
    write: Annotated[bool, typer.Option("--write", help="Put the settings into CONFIG.")] = False,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Find the fewest workers and the shortest queue that keep the trainer fed."""
    config, search = load_alone(file, overrides, workers=1), Search(usable_cores())
    name, start = config.stream_name(stream), time.monotonic()
    trial_seconds = _SEARCH_SHARE * seconds / search.most_trials
    with progress() as bar:
        task = bar.add_task("Tuning", total=seconds)
        with Harness(config, name, ranks) as harness:
            for setting in search.trials():
                harness.adjust(*setting)
                search.results[setting].append(harness.measure(trial_seconds, step_ms))
                bar.update(task, completed=time.monotonic() - start)
                if cut_short := time.monotonic() > start + seconds:
                    break
        choice = search.choice()

        def flat_out(variant: Config, offload: Offload | None) -> float:
            with Harness(variant, name, ranks, _REPEATED_SAMPLES, offload) as harness:
                bar.update(task, completed=time.monotonic() - start)
                return harness.measure(seconds / 30).images_per_s

        chosen = replace(config, runtime=replace(config.runtime, **choice._asdict()))
        gains = _gains(chosen, name, flat_out, start + 0.95 * seconds)
    cut_short = cut_short or None in gains.values()
    figures = ("images_per_s", "waiting", "cpu_ms")
    trials = [one._asdict() | {key: search.median(one, key) for key in figures} for one in sorted(search.results)]
    if as_json:
        say_json({"runtime": choice._asdict(), "trials": trials, "suggestions": gains, "cut_short": cut_short})
    else:
        _show(trials, choice, gains, step_ms > 0)
        if cut_short:
            say("The time ran out before everything was tried. Raise --seconds.")
    if write:
        set_runtime(file, choice._asdict())


def _show(trials: Iterable[dict[str, float]], choice: Setting, gains: Gains, simulated: bool) -> None:
    best = max(trial["images_per_s"] for trial in trials)
    rows = (
        [
            f"{trial['workers']}{' <' * ((trial['workers'], trial['depth']) == choice)}",
            trial["depth"],
            f"{trial['cpu_ms']:.3g}",
            f"{trial['waiting']:.0%}" if simulated else "-",
            f"{trial['images_per_s']:,.0f}",
            ("#" * round(24 * trial["images_per_s"] / best)).ljust(24, "."),
        ]
        for trial in trials
    )
    console.print(table(["workers", "depth", "CPU ms", "waiting", "images/s", ""], rows))
    say("", f"The cheapest settings within {1 - _GOOD_ENOUGH:.0%} of the best:", "")
    say(f"runtime: {{workers: {choice.workers}, depth: {choice.depth}}}", "")
    if gains:
        rows = ([text, f"{gain:.2f}x" if gain else "not tried"] for text, gain in gains.items())
        console.print(table(["yours to decide", "loader's speed"], rows))
