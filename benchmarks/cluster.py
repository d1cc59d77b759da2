"""Several jobs on one pipeline, and a worker over TCP."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import prefetch
from benchmarks.contenders import config_of
from benchmarks.detect import detect_stream
from benchmarks.race import Referee, cpu_seconds, stop_daemons
from benchmarks.report import at_least, table, under
from prefetch.ipc.keys import make_keys
from tests.kit import free_port, wait_for


def _worker_seconds(stream: dict[str, Any], jobs: int) -> float:
    with ExitStack() as stack, ThreadPoolExecutor(jobs) as threads:
        stack.callback(stop_daemons)
        loaders = [stack.enter_context(prefetch.Loader(config_of(stream, share=jobs))) for _ in range(jobs)]

        def train(steps: int) -> float:
            list(threads.map(lambda loader: sum(map(len, loader.steps(steps))), loaders))
            return cpu_seconds(*psutil.Process(loaders[0].stats()["pid"]).children())

        before = train(50)
        return train(200) - before


def share(referee: Referee, folder: Path) -> None:
    """The workers' CPU for 200 steps of `detect`, for one job and for three that share the stream."""
    one, three = referee.medians({n: partial(_worker_seconds, detect_stream(folder), n) for n in (1, 3)}).values()
    row = [f"{one:.2f}", f"{three:.2f}", f"{three / one:.2f}x", under(three / one, 1.3, "x")]
    table(["One job, s", "Three jobs, s", "Ratio", "Target"], [row])


class Blank:
    """Images that take no work. The local worker sleeps over them, so that nearly all come over TCP."""

    image = np.ones((3, 800, 1088), np.uint8)

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(0 if "worker" in sys.argv else 0.05)
        return self.image


def tcp(referee: Referee, folder: Path) -> None:
    """uint8 shards of 10 MB from one remote worker, with CURVE, over loopback. The sender shares the cores."""
    make_keys(folder / "keys")
    remote = {"listen": f"127.0.0.1:{free_port()}", "keys": str(folder / "keys")}
    source = {"type": "python", "factory": f"{__name__}:Blank"}
    config = config_of({"source": source, "batch_size": 4}, workers=1, depth=32, remote=remote)
    lend = [sys.executable, "-m", "prefetch", "worker", remote["listen"], "--keys", remote["keys"], "--workers=1"]
    with prefetch.Loader(config) as loader:
        daemon, costs = psutil.Process(loader.stats()["pid"]), []

        def remote_shards() -> int:
            return sum(worker["shards"] for worker in loader.stats()["workers"][1:])

        def megabytes_a_second() -> float:
            sum(map(len, loader.steps(20)))
            start, cpu = time.perf_counter(), cpu_seconds(daemon)
            before = remote_shards()
            sum(map(len, loader.steps(100)))
            megabytes = (remote_shards() - before) * 4 * Blank.image.nbytes / 1e6
            costs.append(megabytes / (cpu_seconds(daemon) - cpu))
            return megabytes / (time.perf_counter() - start)

        with subprocess.Popen(lend, stderr=subprocess.DEVNULL) as machine:
            try:
                wait_for(lambda: len(loader.stats()["workers"]) == 2)
                megabytes_a_second()
                (rate,) = referee.medians({"": megabytes_a_second}).values()
            finally:
                machine.terminate()
    row = [f"{rate:.0f}", f"{np.median(costs):.0f}", at_least(rate, 400, " MB/s")]
    table(["MB/s", "MB for a second of the daemon's CPU", "Target"], [row])
