"""How costs grow with the annotations, the samples, the workers and the ranks."""

import itertools
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

import prefetch
from benchmarks.contenders import config_of
from benchmarks.data import coco_photos, coco_source
from benchmarks.detect import stream_of
from benchmarks.race import Referee, cpu_seconds, stop_daemons
from benchmarks.report import at_least, table, under
from prefetch.commands.harness import Harness
from prefetch.config.loading import load_config


def _worker_mb(loader: prefetch.Loader) -> float:
    return max(worker["private_mb"] for worker in loader.stats()["workers"])


def memory(referee: Referee, folder: Path) -> None:
    """A worker's private memory on `detect`, also with a generated annotation file of full COCO's size."""
    rows, polygon = [], [20 + 1.25 * (7 * n % 48) for n in range(48)]
    for images, objects, target in [(1_000, 7_000, "boxes"), (118_000, 860_000, "boxes"), (118_000, 860_000, "masks")]:
        counts = ((objects + number) // images for number in range(images))
        photos = [
            photo._replace(boxes=[[20, 20, 60, 60]] * count, labels=[1] * count)
            for photo, count in zip(itertools.cycle(coco_photos()), counts)
        ]
        source = coco_source(folder / "large.json", photos, segmentation=[polygon]) | {"targets": [target]}
        start = time.perf_counter()
        with prefetch.Loader(config_of(stream_of(source))) as loader:
            next(iter(loader))
            seconds = time.perf_counter() - start
            sum(map(len, loader.steps(300)))
            size = _worker_mb(loader)
        stop_daemons()
        rows.append([f"{images:,}", f"{objects:,} {target}", f"{seconds:.1f}", f"{size:.0f}", under(size, 100, " MB")])
    table(["Images", "Objects", "First batch, s", "MB a worker", "Target"], rows)


def _index_mb(daemon: psutil.Process) -> float:
    fds = Path(f"/proc/{daemon.pid}/fd").iterdir()
    return 512e-6 * next(fd.stat().st_blocks for fd in fds if "memfd:prefetchd" in str(fd.readlink()))


def samples(referee: Referee, folder: Path) -> None:
    """A shuffled `list` source of 1 and of 10 million lines."""
    (folder / "a.jpg").symlink_to(coco_photos()[0].path)
    columns = []
    for count in (10**6, 10**7):
        (folder / "list.txt").write_text("".join(f"a.jpg {number % 1000}\n" for number in range(count)))
        source = {"type": "list", "path": str(folder / "list.txt")}
        stream = {"source": source, "batch_size": 1, "order": {"type": "shuffle"}, "output": {"dtype": "uint8"}}
        start = time.perf_counter()
        with prefetch.Loader(config_of(stream)) as loader:
            next(iter(loader))
            first = time.perf_counter() - start

            def change_of_epoch(loader: prefetch.Loader = loader) -> float:
                start = time.perf_counter()
                next(iter(loader))
                return time.perf_counter() - start

            (change,) = referee.medians({"": change_of_epoch}).values()
            columns.append([first, change, _index_mb(psutil.Process(loader.stats()["pid"])), _worker_mb(loader)])
        stop_daemons()
    names = ["First batch, s", "Jump to a new epoch, s", "Shared memory, MB", "Private MB a worker"]
    rows = (
        [name, f"{few:.3g}", f"{many:.3g}", f"{many / few:.1f}x"]
        for name, few, many in zip(names, *columns, strict=True)
    )
    table(["Measure", "1 million", "10 million", "Growth"], rows)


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
