"""The first and the second start on large datasets, and starts and caches on slow storage."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.classify import classify_stream
from benchmarks.contenders import config_of, prefetchd
from benchmarks.data import coco_photos, list_source, yolo_source
from benchmarks.race import Referee, stop_daemons, wait_for_quiet
from benchmarks.report import standings, table, under

_TRAINER = """
import json, sys, prefetch
loader = prefetch.Loader(json.loads(sys.argv[1]))
next(iter(loader))
print(flush=True)
sys.stdin.readline()
for _ in range(3):  # across ends of epochs
    loader.set_epoch(loader.epoch + 1)
    list(loader.steps(8))
print(max(worker["private_mb"] for worker in loader.stats()["workers"]), flush=True)
"""


class _Start(NamedTuple):
    seconds: float  # from a new Python process to its first batch
    peak: float  # the most bytes that any of its processes has had resident
    worker_mb: float


def _peak(process: psutil.Process) -> int:
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return 0


def _start(source: dict[str, Any], is_first: bool, ends: bool = True) -> _Start:
    if is_first:
        shutil.rmtree(os.environ["PREFETCH_CACHE_DIR"], ignore_errors=True)
    stream = {"source": source, "batch_size": 2, "order": {"type": "shuffle"}, "output": {"dtype": "uint8"}}
    command = [sys.executable, "-W", "ignore", "-c", _TRAINER, json.dumps(config_of(stream))]
    wait_for_quiet()
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout
        os.set_blocking(trainer.stdout.fileno(), False)
        while not trainer.stdout.readline() and trainer.poll() is None:
            peak = max([peak, *map(_peak, psutil.Process(trainer.pid).children(recursive=True))])
            time.sleep(0.03)
        seconds = time.perf_counter() - began
        os.set_blocking(trainer.stdout.fileno(), True)
        worker_mb = float(trainer.communicate(b"\n")[0])
    if ends:
        stop_daemons()
    return _Start(seconds, peak, worker_mb)


def _median(source: dict[str, Any], is_first: bool, rounds: int) -> _Start:
    return _Start(*map(statistics.median, zip(*(_start(source, is_first) for _ in range(rounds)), strict=True)))


def _long_list(folder: Path) -> dict[str, Any]:
    """Ten million distinct names of ImageNet's length, which links lead to one photo."""
    (folder / "class").mkdir()
    for number in range(10_000):
        (folder / f"class/n01440764_{number:05}.JPEG").symlink_to(
            coco_photos()[0].path if not number else "n01440764_00000.JPEG"
        )
    with (folder / "list.txt").open("w") as file:
        for label in range(1000):
            (folder / f"n{label:08}").symlink_to("class")
            file.writelines(f"n{label:08}/n01440764_{number:05}.JPEG {label}\n" for number in range(10_000))
    return {"type": "list", "path": str(folder / "list.txt")}


def _like_coco(file: Path, times: int) -> dict[str, Any]:
    """As many images and objects as COCO's training set has, that many times."""
    photo, images, objects = coco_photos()[0], 118_000 * times, 860_000 * times
    polygon = json.dumps([[round(120 + 1.37 * (7 * n % 48), 2) for n in range(38)]], separators=(",", ":"))
    with file.open("w") as text:
        text.write('{"categories":[{"id":1,"name":"a"}],"images":[')
        size = f'"file_name":"{Path(photo.path).name}","width":{photo.width},"height":{photo.height}'
        text.writelines(f'{"," * bool(n)}{{"id":{n},{size}}}' for n in range(images))
        text.write('],"annotations":[')
        rest = f'"id":1234567,"category_id":1,"iscrowd":0,"area":1234.56,"segmentation":{polygon}'
        text.writelines(
            f'{"," * bool(n)}{{"image_id":{n * 7919 % images},"bbox":[{n // images}.25,20.5,60.75,60.5],{rest}}}'
            for n in range(objects)
        )
        text.write("]}")
    return {
        "type": "coco",
        "images": os.path.dirname(photo.path),
        "annotations": str(file),
        "targets": ["boxes", "masks"],
    }


def starts(referee: Referee, folder: Path) -> None:
    """From a new Python process to the first batch, without a saved index and with one. Medians of 3."""
    photos = coco_photos()
    sources = {
        "A list of 10 million": _long_list(folder),
        "COCO with masks": _like_coco(folder / "coco.json", 1),
        "200,000 YOLO labels": yolo_source(
            folder / "yolo",
            [p._replace(boxes=p.boxes[:1], labels=[1] * len(p.boxes[:1]), polygons=p.polygons[:1]) for p in photos]
            * 2000,
            False,
        ),
    }
    rows = []
    for name, source in sources.items():
        first, second = (_median(source, is_first, min(referee.rounds, 3)) for is_first in (True, False))
        is_list, has_target = source["type"] == "list", source["type"] != "yolo"
        rows += [
            [name, "First start", f"{first.seconds:.1f} s", under(first.seconds, 10, " s") * is_list],
            ["", "Second start", f"{second.seconds:.2f} s", under(second.seconds, 2, " s") * has_target],
            ["", "Private memory of a worker", f"{second.worker_mb:.0f} MB", under(second.worker_mb, 100, " MB")],
        ]
        if is_list:
            size = os.path.getsize(source["path"])
            rows.append(
                ["", f"Peak, for {size / 1e6:.0f} MB", f"{first.peak / size:.1f}x", under(first.peak / size, 4, "x")]
            )
    table(["Dataset", "Measure", "Figure", "Target"], rows)


def huge_coco(referee: Referee, folder: Path) -> None:
    """One first start on ten times COCO, with masks."""
    source = _like_coco(folder / "coco.json", 10)
    first, size = _start(source, is_first=True), os.path.getsize(source["annotations"])
    row = [f"{size / 1e9:.1f}", f"{first.seconds:.0f}", f"{first.peak / size:.2f}x", under(first.peak / size, 2, "x")]
    table(["File, GB", "First start, s", "Peak", "Target"], [row])


def slow_starts(referee: Referee, folder: Path) -> None:
    """With 20 ms for each open, stat and listing: `classify` with a cache and without, and 1,000 YOLO images."""
    shutil.copytree(os.path.dirname(coco_photos()[0].path), folder / "slow/photos")
    for number in range(2000):  # so that each sample has a path of its own
        (folder / f"slow/{number}").symlink_to("photos")
    paths = [f"{folder}/slow/{number}/{name}" for number in range(2000) for name in os.listdir(folder / "slow/photos")]
    yolo, stream = yolo_source(folder / "slow/yolo", coco_photos() * 10, False), classify_stream(folder)
    few, many = (stream | {"source": list_source(folder / f"{n}.txt", paths[:n])} for n in (400, len(paths)))
    variables = {"SLOW_STORAGE": f"20:{folder}/slow", "PYTHONPATH": str(Path(__file__).with_name("slow_storage"))}
    before = dict(os.environ)
    os.environ.update(variables)
    sys.path.insert(0, variables["PYTHONPATH"])
    try:
        first = _start(yolo, is_first=True, ends=False).seconds
        joining = _start(yolo, is_first=False).seconds
        rates = replace(referee, rounds=min(referee.rounds, 7)).race(
            {
                "no cache": partial(prefetchd, many),
                "cold": partial(prefetchd, many | {"cache": {"path": str(folder / "cold")}}),
                "cold, encoded": partial(
                    prefetchd, many | {"cache": {"path": str(folder / "files"), "holds": "encoded"}}
                ),
                "warm": partial(prefetchd, few | {"cache": {"path": str(folder / "warm")}}),
            }
        )
    finally:
        sys.path.remove(variables["PYTHONPATH"])
        os.environ.clear()
        os.environ.update(before)
    rows = [
        ["First batch", f"{first:.1f} s", under(first, 5, " s")],
        ["First batch of a process that joins", f"{joining:.2f} s", under(joining, 1, " s")],
    ]
    table(["YOLO", "Figure", "Target"], rows)
    for name in ("cold", "cold, encoded", "warm"):
        standings({one: rates[one] for one in (name, "no cache")}, {"no cache": 1}, name)
