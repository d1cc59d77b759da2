"""Waiting and idling: for a ready batch, for the first one, and on slow storage."""

import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import prefetch
from benchmarks.classify import classify_stream
from benchmarks.contenders import ENDLESS, Batches, config_of, prefetchd
from benchmarks.data import public
from benchmarks.detect import detect_stream
from benchmarks.race import Referee, cpu_seconds, stop_daemons
from benchmarks.report import at_least, table, under
from tests.kit import free_port

_FIRST_BATCH = "import json, sys, prefetch; next(iter(prefetch.Loader(json.loads(sys.argv[1])))); print(flush=True)"


def _cold_start(config: dict[str, Any]) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", _FIRST_BATCH, json.dumps(config)], stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout and trainer.stdout.readline()
        seconds = time.perf_counter() - start
    stop_daemons()
    return seconds


def latency(referee: Referee, folder: Path) -> None:
    """On `detect`: `next()` on a ready batch, the first batch of a new Python process, and an idle daemon."""
    config, waits = config_of(detect_stream(folder)), []
    (first,) = referee.medians({"": partial(_cold_start, config)}).values()
    with prefetch.Loader(config) as loader:
        batches = loader.steps(ENDLESS)
        for _ in range(150):
            time.sleep(0.06)
            waits.append([1000 * timeit.timeit(batches.__next__, number=1) for _ in range(2)])
        time.sleep(1)
        daemon = psutil.Process(loader.stats()["pid"])
        before = cpu_seconds(daemon, *daemon.children())
        time.sleep(10)
        idle = 100 * (cpu_seconds(daemon, *daemon.children()) - before) / 10
    cold, warm = map(statistics.median, zip(*waits, strict=True))
    rows = [
        ["`next()` on a ready batch, after 60 ms of sleep", f"{cold:.2f} ms", under(cold, 0.3, " ms")],
        ["`next()` again at once", f"{warm:.2f} ms", under(warm, 0.3, " ms")],
        ["First batch from a cold start", f"{first:.2f} s", under(first, 1.5, " s")],
        ["Idle daemon and workers", f"{idle:.1f}% of a core", under(idle, 1, "%")],
    ]
    table(["Measure", "Figure", "Target"], rows)


def _with_sitecustomize(folder: str, stream: dict[str, Any], **variables: str) -> Batches:
    """The daemon and its workers inherit the path and the variables."""
    sys.path.insert(0, str(Path(__file__).with_name(folder)))
    os.environ.update(variables)
    return prefetchd(stream)


def storage(referee: Referee, folder: Path) -> None:
    """With 20 ms of latency on opening each photo."""
    rows = []
    for name, stream in {"detect": detect_stream(folder), "classify": classify_stream(folder)}.items():
        slow = partial(_with_sitecustomize, "slow_storage", stream, SLOW_STORAGE=f"20:{public('coco')}")
        local, remote = referee.race({"local": partial(prefetchd, stream), "slow": slow}).values()
        kept = 100 * remote / local
        rows.append([name, f"{local:,.0f}", f"{remote:,.0f}", f"{kept:.0f}%", at_least(kept, 80, "%")])
    table(["Workload", "Images/s, local", "With latency", "Kept", "Target"], rows)


def _watched(stream: dict[str, Any], port: int) -> Batches:
    with prefetch.Loader(config_of(stream, metrics=port)) as loader:
        looked_at = 0.0
        for batch in loader.steps(ENDLESS):
            yield batch
            if time.monotonic() > looked_at + 1:
                looked_at = time.monotonic()
                loader.stats()


def measuring(referee: Referee, folder: Path) -> None:
    """`detect` with the Prometheus endpoint on and a status every second, against a build that measures nothing."""
    stream = detect_stream(folder)
    contenders = {
        "off": partial(_with_sitecustomize, "unmeasured", stream),
        "on": partial(_watched, stream, free_port()),
    }
    off, on = referee.patient().race(contenders).values()
    cost = 100 * (1 - on / off)
    table(
        ["Images/s, unmeasured", "Measured", "Cost", "Target"],
        [[f"{off:.0f}", f"{on:.0f}", f"{cost:.1f}%", under(cost, 2, "%")]],
    )
