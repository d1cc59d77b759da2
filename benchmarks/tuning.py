"""Whether `prefetchd tune` finds what an exhaustive search does."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.contenders import config_of
from benchmarks.detect import detect_stream
from benchmarks.race import Referee
from benchmarks.report import at_least, table
from prefetch.commands.harness import Harness
from prefetch.config.loading import load_config


def _rate(harness: Harness, workers: int, depth: int, step_ms: float) -> float:
    harness.adjust(workers, depth)
    return harness.measure(1, step_ms).images_per_s


def tune(referee: Referee, folder: Path) -> None:
    """On `detect`: the choice of a 30 s `tune`, among all of 1 to 4 workers and depths of 1, 2, 4 and 8."""
    file, rows = folder / "detect.yaml", []
    file.write_text(json.dumps(config_of(detect_stream(folder))))
    for step_ms in (0, 25):
        command = [sys.executable, "-m", "prefetch", "tune", file, "--seconds=30", f"--step-ms={step_ms}", "--json"]
        choice = tuple(json.loads(subprocess.check_output(command))["runtime"].values())
        with Harness(load_config(file), None, 1) as harness:
            settings = {choice, *((workers, depth) for workers in (1, 2, 3, 4) for depth in (1, 2, 4, 8))}
            rates = referee.medians({one: partial(_rate, harness, *one, step_ms) for one in sorted(settings)})
        best = max(rates, key=rates.__getitem__)
        share = 100 * rates[choice] / rates[best]
        rows.append([step_ms, choice, best, f"{share:.0f}%", at_least(share, 95, "%")])
    table(["Step, ms", "Chosen workers and depth", "Fastest", "Share of its speed", "Target"], rows)
