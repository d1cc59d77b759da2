"""How costs grow with the workers and the ranks."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.contenders import config_of
from benchmarks.race import Referee, cpu_seconds
from benchmarks.report import at_least, table
from prefetch.commands.harness import Harness
from prefetch.config.loading import load_config


class Nothing:
    num_samples = 1 << 20

    def get_sample(self, index: int) -> None:
        pass

    def collect_batch(self, samples: list[None]) -> None:
        pass


def _shard_cost(harness: Harness, seconds: float, rates: list[float]) -> float:
    def reading() -> tuple[float, int]:
        report = harness.status()
        return cpu_seconds(psutil.Process(report["pid"])), report["streams"]["train"]["images"]

    cpu, shards = reading()
    rates.append(harness.measure(seconds).images_per_s)
    later_cpu, later_shards = reading()
    return 1e6 * (later_cpu - cpu) / (later_shards - shards)


def collector(referee: Referee, folder: Path) -> None:
    """Empty shards through real workers, sockets and ranks, which share the cores with the collector."""
    source = {"type": "python", "factory": f"{__name__}:Nothing"}
    rates: dict[tuple[int, int], list[float]] = {key: [] for key in [(2, 1), (8, 1), (64, 1), (2, 16), (64, 16)]}
    with ExitStack() as stack:
        trials = {}
        for workers, ranks in rates:
            config = load_config(config_of({"source": source, "batch_size": ranks}, workers=workers))
            harness = stack.enter_context(Harness(config, None, ranks))
            harness.measure(1)
            trials[workers, ranks] = partial(_shard_cost, harness, referee.seconds, rates[workers, ranks])
        costs = referee.medians(trials)
    rows = []
    for key, cost in costs.items():
        rate = sorted(rates[key])[referee.rounds // 2]
        rows.append([*key, f"{cost:.0f}", f"{rate:,.0f}", at_least(rate, 3000)])
    table(["Workers", "Ranks", "Collector's CPU, µs a shard", "Shards/s", "Target"], rows)
