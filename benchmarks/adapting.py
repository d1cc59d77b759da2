"""`workers: auto` and `depth: auto` against fixed settings, and workers that are slow."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import prefetch
from benchmarks.contenders import ENDLESS, config_of
from benchmarks.data import coco_photos, list_source
from benchmarks.race import Referee, stop_daemons
from benchmarks.report import at_least, table
from prefetch.ipc.keys import make_keys
from tests.kit import free_port, wait_for
from tests.network import Network

_ALLOWED = 20.0  # seconds, after which the automatic settings are measured


class Load:
    """Each sample computes and sleeps for so many ms, and one in a hundred sleeps `tail` seconds."""

    def __init__(self, cpu: float = 0, sleep: float = 0, tail: float = 0, until: str = "") -> None:
        """Once the file `until` exists, samples only compute, for 3 ms."""
        self.costs, self.until = (cpu, sleep, tail), until

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> int:
        cpu, sleep, tail = (3, 0, 0) if self.until and os.path.exists(self.until) else self.costs
        end = time.thread_time() + cpu / 1000
        while time.thread_time() < end:
            pass
        time.sleep(tail if tail and random.Random(index // 100).randrange(100) == index % 100 else sleep / 1000)
        return index


def _pace(batches: Iterator[Any], seconds: float, step: float = 0) -> float:
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        count += len(next(batches))
        time.sleep(step)
    return count / (time.perf_counter() - start)


def _after_a_run_up(batches: Iterator[Any]) -> float:
    _pace(batches, 0.5)
    return _pace(batches, 2)


def _run(load: dict[str, Any], step: float, run_up: float, seconds: float, **runtime: Any) -> tuple[float, str]:
    stream = {"source": {"type": "python", "factory": f"{__name__}:Load", "args": load}, "batch_size": 8}
    with ExitStack() as stack:
        stack.callback(stop_daemons)
        loader = stack.enter_context(prefetch.Loader({"runtime": runtime, "streams": {"train": stream}}))
        batches = loader.steps(ENDLESS)
        if until := load.get("until"):
            _pace(batches, _ALLOWED * (not runtime) + 1, step)
            Path(until).touch()
            stack.callback(os.remove, until)
        _pace(batches, run_up, step)
        while runtime and not all(worker["shards"] for worker in loader.stats()["workers"]):
            _pace(batches, 1, step)
        rate, report = _pace(batches, seconds, step), loader.stats()
    return rate, f"{len(report['workers'])}, {report['depth']}"


def adapting(referee: Referee, folder: Path) -> None:
    """Samples a second from the 20th second on, against the best of a few fixed settings. Each is run once."""
    cases = {  # the load, the trainer's step, and the fixed workers and depths that could be best
        "A light trainer": ({"cpu": 3}, 0.0, [(2, 2), (3, 8)]),
        "A heavy trainer": ({"cpu": 3}, 0.06, [(2, 8)]),
        "Slow storage": ({"cpu": 3, "sleep": 20}, 0.0, [(16, 8), (32, 8)]),
        "A heavy tail": ({"cpu": 1, "sleep": 4, "tail": 2}, 0.02, [(16, 256), (32, 256)]),
        "Slow storage that turns into computing": (
            {"cpu": 3, "sleep": 20, "until": str(folder / "flag")},
            0.0,
            [(2, 2)],
        ),
    }
    rows = []
    for name, (load, step, settings) in cases.items():
        seconds = 10 if "tail" in load else 4
        best = max(_run(load, step, seconds / 2, seconds, workers=workers, depth=depth) for workers, depth in settings)
        ours = _run(load, step, _ALLOWED, seconds)
        share = 100 * ours[0] / best[0]
        rows.append(
            [
                name,
                f"{best[0]:.0f} ({best[1]})",
                f"{ours[0]:.0f} ({ours[1]})",
                f"{share:.0f}%",
                at_least(share, 90, "%"),
            ]
        )
    rate, chosen = _run({"sleep": 5, "tail": 2}, 0, _ALLOWED, 15, workers=8)
    rows.append(["5 ms, and 2 s for 1%, with 8 workers", "", f"{rate:.0f} ({chosen})", "", at_least(rate, 250)])
    table(["Load", "Best fixed (workers, depth)", "Automatic", "Share", "Target"], rows)


def stragglers(referee: Referee, folder: Path) -> None:
    """One local worker, alone and beside a remote one behind a slow link, and the longest wait when that one ends."""
    if os.geteuid():
        print("Skipped: network namespaces need root.\n")
        return
    make_keys(folder / "keys")
    source = list_source(folder / "list.txt", [photo.path for photo in coco_photos()] * 8)
    stream = {
        "source": source,
        "batch_size": 8,
        "transforms": [{"type": "resize", "size": 160}],
        "output": {"dtype": "uint8"},
    }
    with closing(Network()) as network, ExitStack() as stack:
        network.connect()
        remote = {"listen": f"{network.addresses[0]}:{free_port()}", "keys": str(folder / "keys")}
        loaders = {"alone": stack.enter_context(prefetch.Loader(config_of(stream, workers=1)))}
        (file := folder / "helped.yaml").write_text(json.dumps(config_of(stream, workers=1, remote=remote)))

        def start(machine: int, *words: object) -> subprocess.Popen[bytes]:
            command = [*network.inside(machine), sys.executable, "-m", "prefetch", *map(str, words)]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)
            return process

        start(0, "start", file)
        machine = start(1, "worker", remote["listen"], "--keys", remote["keys"], "--workers=1")
        helped = loaders["helped"] = stack.enter_context(prefetch.connect("helped", wait=60))
        wait_for(lambda: len(helped.stats()["workers"]) == 2, 60)
        steps, rows = {name: loader.steps(ENDLESS) for name, loader in loaders.items()}, []
        for link in ("8mbit", "800kbit", "10gbit"):
            network.throttle(link)
            if link == "10gbit":
                wait_for(lambda: _pace(steps["helped"], 1) and helped.stats()["workers"][-1]["busy"] > 0.3, 90)
            alone, ours = referee.medians({name: partial(_after_a_run_up, one) for name, one in steps.items()}).values()
            rows.append([link, f"{alone / 8:.1f}", f"{ours / 8:.1f}", f"{ours / alone:.2f}x"])
        table(["Link", "Batches/s alone", "With the remote worker", "Ratio"], rows)
        _pace(steps["helped"], 1)
        machine.send_signal(signal.SIGTERM)
        longest = max(8 / _pace(steps["helped"], 1e-9) for _ in range(200))
        table(["The longest wait after the remote worker has ended"], [[f"{longest:.2f} s"]])
