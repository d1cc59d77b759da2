"""The picture cache epoch by epoch: what filling it costs, and what a part of a set gains."""

import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import prefetch
from benchmarks.classify import PEER, classify_stream, photos_with_torchvision
from benchmarks.contenders import config_of, from_second_epoch, prefetchd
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
    """`classify` in the first epochs of a new job, and later with room for only a third or a hundredth of the set."""
    photos = distinct(coco_photos(), folder / "photos")
    stream = classify_stream(folder, [photo.path for photo in photos])
    runs = defaultdict(list)
    for number in range(referee.rounds):
        for setting in (0, "auto")[:: -1 if number % 2 else 1]:
            runs[setting].append(_epochs(stream, 3, setting)[0])
    without, by_default = (np.median(runs[setting], axis=0) for setting in (0, "auto"))
    rows = [
        [epoch + 1, f"{without[epoch]:,.0f}", f"{by_default[epoch]:,.0f}", f"{ratio:.2f}x"]
        for epoch, ratio in enumerate(by_default / without)
    ]
    table(["Epoch", "Without the cache, images/s", "By default", "Ratio"], rows)
    print(f"The first epoch: {at_least(by_default[0] / without[0], 0.7, 'x')}.\n")

    gigabytes = sum(3 * photo.width * photo.height for photo in photos) / 1e9
    for name, share, target in (("a third", 1 / 3, 1.3), ("a hundredth", 0.01, 0.97)):
        with_room = partial(from_second_epoch, stream, share * gigabytes)
        rates = referee.patient().race({f"Room for {name}": with_room, "No cache": partial(prefetchd, stream)})
        standings(rates, {"No cache": target}, f"Room for {name}")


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
