"""This checkout against another one, such as the last release."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.classify import classify_stream, small_stream
from benchmarks.contenders import config_of
from benchmarks.detect import detect_stream
from benchmarks.mosaic import mosaic_stream
from benchmarks.race import Referee
from benchmarks.report import table

# It uses only the public interface, so that it runs on any release.
_TRAINER = """
import json, sys, time, prefetch
batches = prefetch.Loader(json.loads(sys.argv[1])).steps(1 << 60)
def pace(seconds, least_steps):
    start, images, steps = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - start) < seconds or steps < least_steps:
        images, steps = images + len(next(batches)), steps + 1
    return images / elapsed
for line in sys.stdin:
    pace(0.3, 12)
    print(pace(float(line), 1), flush=True)
"""


def _lap(trainer: subprocess.Popen, seconds: float) -> float:
    print(seconds, file=trainer.stdin, flush=True)
    return float(trainer.stdout.readline())


def regressions(referee: Referee, folder: Path) -> None:
    """`detect`, `classify`, `small` and `mosaic`, against the checkout that PREFETCH_BASELINE names."""
    if not (baseline := os.environ.get("PREFETCH_BASELINE")):
        return print("Skipped, since PREFETCH_BASELINE is not set.\n")
    rows = []
    for make in (detect_stream, classify_stream, small_stream, mosaic_stream):
        config = config_of(make(folder))
        with ExitStack() as stack:
            laps = {}
            for name, checkout in (("now", Path(__file__).parent.parent), ("before", baseline)):
                if checkout == baseline and not Path(baseline, "workers/pixels/picture_cache.py").exists():
                    del config["runtime"]["picture_cache_gb"]
                command = [sys.executable, "-c", _TRAINER, json.dumps(config)]
                variables = os.environ | {"PREFETCH_CACHE_DIR": str(folder / name)}
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                trainer = stack.enter_context(subprocess.Popen(command, cwd=checkout, env=variables, **pipes))
                _lap(trainer, 2)
                laps[name] = partial(_lap, trainer, referee.seconds)
            now, before = referee.medians(laps).values()
        spread = f"{max(referee.spreads[-2:]):.0%}"
        rows.append(
            [make.__name__.removesuffix("_stream"), f"{now:,.0f}", f"{before:,.0f}", f"{now / before:.2f}x", spread]
        )
    return table(["Work", "Images/s", "Baseline", "Ratio", "Spread"], rows)
