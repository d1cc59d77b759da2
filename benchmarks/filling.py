"""The picture cache epoch by epoch: what filling it costs, and what a part of a set gains."""

import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import prefetch
from benchmarks.classify import PEER, classify_stream, photos_with_torchvision
from benchmarks.contenders import config_of, prefetchd
from benchmarks.data import coco_photos, distinct, phone_photos
from benchmarks.race import Referee, stop_daemons
from benchmarks.report import OURS, at_least, standings, table


def _epochs(stream: dict[str, Any], count: int, picture_cache_gb: Any) -> tuple[list[float], float]:
    """Images a second in each epoch of a new job, and the MB in the cache at its end."""
    rates = []
    with prefetch.Loader(config_of(stream, picture_cache_gb=picture_cache_gb)) as loader:
        next(iter(loader))  # a look, by which the workers have started
        for _ in range(count):
            start = time.perf_counter()
            rates.append(sum(map(len, loader)) / (time.perf_counter() - start))
        size = loader.stats()["picture_cache_mb"]
    stop_daemons()
    return rates, size


def filling(referee: Referee, folder: Path) -> None:
    """`classify` in the first two epochs of a new job, with room for all of the set, a third, and a hundredth."""
    photos = distinct(coco_photos(), folder / "photos")
    stream = classify_stream(folder, [photo.path for photo in photos])
    gigabytes = sum(3 * photo.width * photo.height for photo in photos) / 1e9
    rooms = {"none": 0, "all, by default": "auto", "a third": gigabytes / 3, "a hundredth": gigabytes / 100}
    runs = defaultdict(list)
    for number in range(referee.rounds):
        for name in list(rooms)[:: -1 if number % 2 else 1]:
            runs[name].append(_epochs(stream, 2, rooms[name]))
    rates = {name: [median(one[0][epoch] for one in runs[name]) for epoch in (0, 1)] for name in rooms}
    rows = []
    for name, (first, second) in rates.items():
        ratios = first / rates["none"][0], second / rates["none"][1]
        target = {"all, by default": at_least(ratios[0], 0.7, "x"), "a hundredth": at_least(ratios[1], 0.97, "x")}
        figures = f"{first:,.0f} ({ratios[0]:.2f}x)", f"{second:,.0f} ({ratios[1]:.2f}x)", f"{runs[name][-1][1]:,.0f}"
        rows.append([name, *figures, target.get(name, "")])
    table(["Room for", "First epoch, images/s", "Second epoch", "MB", "Target"], rows)


def phones(referee: Referee, folder: Path) -> None:
    """`classify` on photos of 8 megapixels, half of them rotated by EXIF, and its epochs with the picture cache."""
    paths = phone_photos(folder / "photos", 384)
    stream = classify_stream(folder, paths) | {"batch_size": 8}
    theirs = partial(photos_with_torchvision, paths, 4, ("RandomResizedCrop", 224), ("RandomHorizontalFlip",))
    rates = referee.race({OURS: partial(prefetchd, stream), PEER: theirs})
    standings(rates, {PEER: 3})
    epochs, size = _epochs(stream, 12, "auto")
    rows = [[number, f"{rate:,.0f}", f"{rate / rates[PEER]:.1f}x"] for number, rate in enumerate(epochs, 1)]
    table(["Epoch", "Images/s", "Ratio"], rows)
    print(f"The cache then holds {size:,.0f} MB. The second epoch: {at_least(epochs[1] / rates[PEER], 30, 'x')}.\n")
