"""Real trainers, a real daemon and random faults. Every batch is compared with `workers: 0`.

`./dev chaos` runs it for half an hour.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import prefetch
from prefetch.commands.demo_data import write_demo
from prefetch.config.loading import load_config
from prefetch.errors import DaemonError
from prefetch.ipc.connection import Connection, running_daemons
from prefetch.ipc.protocol import Pong, Scale
from tests.kit import config, fingerprint, picture_keepers, saved, wait_for
from tests.packed import shards, with_images
from tests.videos import class_folders

RANKS = 2
# Shards of many sizes, and pictures that the workers share.
TRANSFORMS = [
    {"type": "mosaic", "size": 128, "recent": 16, "degrees": 10},
    {"type": "one_of", "choices": [[{"type": "mixup"}], [{"type": "cutmix"}]]},
    {"type": "rand_augment"},
    {"type": "resize", "short_edge": [96, 160]},
]


def write_config(demo, folder):
    """A weighted mix of the demo's COCO set, its tiles, a Parquet table with boxes, compressed tars, and videos."""
    files = sorted((demo.parent / "val").iterdir())
    rows = [(file.name, "disc", file.read_bytes()) for file in files]
    table = with_images(rows).append_column("box", pa.array([[n, 9, 60, 70] for n in range(len(rows))]))
    pq.write_table(table, folder / "a.parquet", row_group_size=10)
    sources = {
        "coco": {"type": "coco", "images": str(demo.parent / "val"), "annotations": str(demo.parent / "val.json")},
        "table": {
            "type": "table",
            "path": "a.parquet",
            "label": "label",
            "boxes": {"columns": "box", "format": "xyxy"},
        },
        "tars": shards(folder / "tars", rows, 10, "tgz") | {"part": [0, 0.8]},
        "videos": class_folders(folder / "videos") | {"video": {"frames": 1, "clips": 4}},  # as images, to be mixed
    }
    sources["tiles"] = sources["coco"] | {"tiles": {"size": 96}}
    order = {"type": "weighted", "by": "source"}
    runtime = {"picture_cache_gb": 0.02}  # too little for the set, so that there are hits and misses
    source = {"type": "mix", "sources": sources}
    return saved(config(source, 8, "auto", runtime, order=order, transforms=TRANSFORMS), folder)


def train(file, rank, taken, wrong, longest_wait, hurry):
    """Goes on from `taken[rank]`, as from a checkpoint. It holds each batch for some steps before it checks it."""
    warnings.filterwarnings("ignore", ".*extras that not all sources have")  # only tiles have a `tile`
    place = {"rank": rank, "world_size": RANKS}
    loader = prefetch.Loader(file, **place)
    oracle = prefetch.Loader(load_config(file, ["runtime.workers=0", "runtime.picture_cache_gb=0"]), **place)
    epoch, step = divmod(taken[rank], len(loader))
    for one in (loader, oracle):
        one.load_state_dict(one.state_dict() | {"epoch": epoch, "step": step})
    held, unchecked = [], []
    while True:
        start = time.monotonic()
        held.append(next(loader.steps(1)))
        longest_wait[rank] = max(longest_wait[rank], time.monotonic() - start)
        while len(held) > taken[rank] % 3:
            unchecked.append(fingerprint(held.pop(0)))
        while unchecked and hurry.value <= 0:
            wrong[rank] += unchecked.pop(0) != fingerprint(next(oracle.steps(1)))
            taken[rank] += 1
        time.sleep(max(-hurry.value, 0))


class Chaos:
    def __init__(self, file, seed):
        self.file, self.random = file, random.Random(seed)
        self.context = multiprocessing.get_context("spawn")
        self.taken, self.wrong = (self.context.RawArray("q", RANKS) for _ in range(2))
        self.longest_wait = self.context.RawArray("d", RANKS)
        self.hurry = self.context.RawValue("d", 0)  # above 0, batches are checked later; below, it is a pause a step
        self.adaptations = set()
        self.trainers = [self.start(rank) for rank in range(RANKS)]

    def start(self, rank):
        trainer = self.context.Process(
            target=train, args=(self.file, rank, self.taken, self.wrong, self.longest_wait, self.hurry)
        )
        trainer.start()
        return trainer

    def daemon(self):
        """Its address and its report, once all its workers have made a shard."""

        def settled():
            daemons = running_daemons().items()
            return next(((at, r) for at, r in daemons if r["workers"] and all(w["shards"] for w in r["workers"])), None)

        address, report = wait_for(settled, 60)
        self.adaptations |= {(report["pid"], change) for change in report["changes"]}
        return address, report

    def signal_worker(self, number):
        pid = self.random.choice(self.daemon()[1]["workers"])["pid"]
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(pid)
            worker.send_signal(number)
            if number == signal.SIGSTOP:
                time.sleep(self.random.uniform(0, 3))  # it is replaced after 2 s
                worker.resume()
            else:
                wait_for(lambda: not worker.is_running())

    def kill_worker(self):
        self.signal_worker(signal.SIGKILL)

    def segfault_worker(self):
        self.signal_worker(signal.SIGSEGV)

    def stop_worker(self):
        self.signal_worker(signal.SIGSTOP)

    def kill_daemon(self):
        os.kill(self.daemon()[1]["pid"], signal.SIGKILL)

    def kill_trainer(self):
        self.trainers[1].kill()
        self.trainers[1].join()
        self.trainers[1] = self.start(1)

    def suspend_everything(self):
        daemon = psutil.Process(self.daemon()[1]["pid"])
        processes = [daemon, *daemon.children(), *(psutil.Process(trainer.pid) for trainer in self.trainers)]
        for action in (psutil.Process.suspend, psutil.Process.resume):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
            time.sleep(0.3)

    def scale(self):
        line = Connection.to(self.daemon()[0])
        for workers in (self.random.choice([1, 3]), 2):
            line.ask(Scale(workers), Pong)
            self.go_on()

    def change_pace(self):
        """So that workers are given back, and then taken again. One is killed meanwhile."""
        for self.hurry.value, seconds in ((-0.2, 7), (1, 3)):
            time.sleep(seconds)
        self.kill_worker()
        self.hurry.value = 0

    def delete_unpacked_files(self):
        shutil.rmtree(Path(os.environ["PREFETCH_CACHE_DIR"], "unpacked"), ignore_errors=True)

    def kill_picture_keeper(self):
        """The cache then fills anew, and a worker is killed meanwhile."""
        wait_for(picture_keepers)[0].kill()
        wait_for(lambda: self.daemon()[1]["picture_cache_mb"])
        self.kill_worker()

    def go_on(self):
        """Until each rank has taken more steps than can have been prefetched."""
        goals = [count + 10 for count in self.taken]

        def are_reached():
            assert all(trainer.is_alive() for trainer in self.trainers), "a trainer has failed"
            return all(count >= goal for count, goal in zip(self.taken, goals, strict=True))

        wait_for(are_reached, 60)

    def footprint(self):
        report = self.daemon()[1]
        daemon, trainer = psutil.Process(report["pid"]), psutil.Process(self.trainers[0].pid)
        figures = {key: report[key] for key in ("shared_mb", "picture_cache_mb", "depth")}
        for name, process in (("daemon", daemon), ("trainer", trainer)):
            memory = process.memory_info()
            figures |= {f"{name}_mb": (memory.rss - memory.shared) / 1e6, f"{name}_descriptors": process.num_fds()}
        return figures

    def run(self, seconds):
        """Rank 0 is never killed, and the daemon only in the first half, so that a leak would show in both."""
        self.go_on()
        mild = [self.kill_worker, self.kill_worker, self.segfault_worker, self.stop_worker, self.kill_trainer]
        mild += [self.suspend_everything, self.change_pace, self.delete_unpacked_files, self.kill_picture_keeper]
        faults, waits, footprints = Counter(), {}, []
        start = time.monotonic()
        while not faults or time.monotonic() - start < seconds:
            is_early = not faults or time.monotonic() - start < seconds / 2
            early = [self.kill_daemon, self.scale] * is_early
            # Scaling fixes the number of workers, and the next daemon adapts again.
            for fault in self.random.sample(mild + early, len(mild + early)) + [self.kill_daemon] * is_early:
                self.longest_wait[:] = [0] * RANKS
                began = time.monotonic()
                fault()
                self.daemon()
                back = time.monotonic() - began
                self.go_on()
                faults[fault.__name__] += 1
                waits.setdefault(fault.__name__, []).append((max(self.longest_wait), back))
            footprints.append(self.footprint())
        tenth = max(len(footprints) // 10, 1)
        return {
            "seconds": round(time.monotonic() - start),
            "faults": faults.total(),
            "by_kind": faults,
            "adaptations": len(self.adaptations),
            "batches": sum(self.taken),
            "wrong_batches": sum(self.wrong),
            "recovery_s": {
                f"{kind}: {what}": {"median": round(statistics.median(times), 2), "worst": round(max(times), 2)}
                for kind in ("kill_worker", "kill_daemon")
                for what, times in zip(("trainer's wait", "full strength"), zip(*waits[kind], strict=True), strict=True)
            },
            "first_middle_and_last_tenth": {
                key: [
                    round(statistics.median(one[key] for one in footprints[first:][:tenth]), 1)
                    for first in (0, len(footprints) // 2, -tenth)
                ]
                for key in footprints[0]
            },
        }

    def close(self):
        for trainer in self.trainers:
            trainer.kill()
            trainer.join()
        for address in running_daemons():
            with suppress(DaemonError):
                Connection.to(address).stop()


def run_chaos(demo, folder, seconds, seed=0):
    chaos = Chaos(write_config(demo, folder), seed)
    try:
        return chaos.run(seconds)
    finally:
        chaos.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ["PREFETCH_RUNTIME_DIR"] = folder  # so that it sees no daemon but its own
        os.environ["PREFETCH_CACHE_DIR"] = f"{folder}/home"
        result = run_chaos(write_demo(Path(folder)), Path(folder), 60 * arguments.minutes, arguments.seed)
    print(json.dumps(result, indent=2))
    raise SystemExit(bool(result["wrong_batches"]))
