"""A script's own DataLoader, before and after the one line that converts it."""

import pickle
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Batches
from benchmarks.data import DEVIATION, MEAN, coco_photos, shuffled_batches
from benchmarks.race import WORKERS, Referee
from benchmarks.report import at_least, table, under


def _dataset(work: str, folder: Path) -> Any:
    import timm.data
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    finish = [
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, DEVIATION, inplace=True),
    ]
    if work == "CIFAR":
        datasets.cifar.check_integrity = lambda *_: True  # the files are generated
        return datasets.CIFAR10(folder, transform=v2.Compose([v2.ToImage(), v2.RandomCrop(32, 4), *finish]))
    if work == "Plain crops":
        return datasets.ImageFolder(folder / "photos", v2.Compose([v2.ToImage(), v2.RandomResizedCrop(224), *finish]))
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25}
    return datasets.ImageFolder(folder / "photos", timm.data.create_transform(224, True, **recipe))


def _batches(work: str, folder: Path, size: int, converts: bool) -> Batches:
    import torch

    from prefetch.torch import convert

    dataset = _dataset(work, folder)
    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=shuffled_batches(len(dataset), size), num_workers=WORKERS
    )
    for images, _ in convert(loader, picture_cache_gb=0) if converts else loader:
        yield images


def converted(referee: Referee, folder: Path) -> None:
    """ImageFolder of COCO photos in batches of 32, and CIFAR's shape in batches of 256, with and without `convert`."""
    (folder / "photos/all").mkdir(parents=True)
    for number, photo in enumerate(coco_photos()):
        (folder / f"photos/all/{number}.jpg").symlink_to(photo.path)
    (cifar := folder / "cifar-10-batches-py").mkdir()
    batch = {"data": np.random.default_rng(0).integers(0, 256, (10_000, 3072), np.uint8), "labels": [7] * 10_000}
    for name in (f"data_batch_{number}" for number in range(1, 6)):
        (cifar / name).write_bytes(pickle.dumps(batch))
    (cifar / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    rows = []
    for work, size, target in (("timm's RandAugment", 32, 2), ("Plain crops", 32, 1.6), ("CIFAR", 256, 8)):
        before, after = referee.race(
            {str(it): partial(_batches, work, folder, size, it) for it in (False, True)}
        ).values()
        rows.append(
            [work, f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}x", at_least(after / before, target, "x")]
        )
    table(["Work", "DataLoader, images/s", "Converted", "Ratio", "Target"], rows)


def epoch_start(referee: Referee, folder: Path) -> None:
    """Seconds from `iter(loader)` to the first batch, with a `worker_init_fn` and workers that are not persistent."""
    import torch

    from prefetch.torch import DataLoader

    def start(loader: Any) -> float:
        begun = time.perf_counter()
        next(batches := iter(loader))
        seconds = time.perf_counter() - begun
        list(batches)
        return seconds

    ours, theirs = (
        kind(torch.zeros(64, 3), 8, num_workers=WORKERS, worker_init_fn=np.random.seed)
        for kind in (DataLoader, torch.utils.data.DataLoader)
    )
    first, later = start(ours), referee.medians({"ours": partial(start, ours), "theirs": partial(start, theirs)})
    rows = [
        ["Ours, the first epoch", f"{first:.2f}", under(first, 1)],
        ["Ours, later ones", f"{later['ours']:.2f}", under(later["ours"], 0.2)],
    ]
    table(["Loader", "Seconds", "Target"], [*rows, ["PyTorch's", f"{later['theirs']:.2f}", ""]])
