"""Whether a model learns as well from our augmentation as from its peer's."""

import gzip
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import prefetch
from benchmarks.data import public, shuffled_batches
from benchmarks.race import Referee
from benchmarks.report import OURS, table
from prefetch.commands.demo_data import write_demo
from tests.yolo_shapes import as_yolo

_TRAINING, _BATCH, _STEPS, _SEEDS = 500, 50, 600, 5
_ALPHA = 0.2


def _digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        gzip.decompress(public(f"arrays/t10k-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    order = np.random.default_rng(0).permutation(10_000)
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[order], np.frombuffer(
        labels, np.uint8, offset=8
    )[order].astype(np.int64)


def _ours(file: Path, seed: int, augments: bool) -> Iterator[tuple[Any, Any]]:
    import torch

    stream = {
        "source": {"type": "npz", "path": str(file), "labels": "labels"},
        "batch_size": _BATCH,
        "seed": seed,
        "order": {"type": "shuffle"},
        "transforms": [{"type": "rand_augment"}, {"type": "mixup", "alpha": _ALPHA}] if augments else [],
        "output": {"channels": "gray", "normalize": {"divide": 255}},
    }
    for batch in prefetch.Loader({"runtime": {"workers": 0}, "streams": {"train": stream}}).steps(_STEPS):
        yield torch.from_numpy(batch.images), torch.from_numpy(batch.soft_labels if augments else batch.labels)


def _torchvisions(images: Any, labels: Any) -> Iterator[tuple[Any, Any]]:
    import torch
    from torchvision.transforms import v2

    augment, mix = v2.RandAugment(), v2.MixUp(alpha=_ALPHA, num_classes=10)
    for _, rows in zip(range(_STEPS), shuffled_batches(_TRAINING, _BATCH), strict=False):
        yield mix(torch.stack([augment(images[row]) for row in rows]) / 255, labels[rows])


def _accuracy(batches: Iterator[tuple[Any, Any]], images: Any, labels: Any) -> float:
    import torch
    from torch import nn

    layers = [
        nn.Conv2d(1, 16, 5, 2, 2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5, 2, 2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
    ]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=_STEPS)
    for inputs, targets in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return 100 * (model.eval()(images / 255).argmax(dim=1) == labels).float().mean().item()


def learning(referee: Referee, folder: Path) -> None:
    """A small network, trained on 500 MNIST digits with RandAugment and MixUp, and tested on 9,500 others."""
    import torch

    pixels, classes = _digits()
    np.savez(file := folder / "digits.npz", images=pixels[:_TRAINING], labels=classes[:_TRAINING])
    images, labels = torch.from_numpy(pixels)[:, None], torch.from_numpy(classes)
    loaders = {
        OURS: lambda seed: _ours(file, seed, augments=True),
        "torchvision v2": lambda seed: _torchvisions(images, labels),
        "no augmentation": lambda seed: _ours(file, seed, augments=False),
    }
    rows = []
    for name, batches in loaders.items():
        figures = []
        for seed in range(_SEEDS):
            torch.manual_seed(seed)
            np.random.seed(seed)
            figures.append(_accuracy(batches(seed), images[_TRAINING:], labels[_TRAINING:]))
        rows.append([name, f"{statistics.mean(figures):.2f}%", f"{statistics.stdev(figures):.2f}"])
    table(["Augmentation", f"Mean accuracy of {_SEEDS} seeds", "Standard deviation"], rows)


def yolo_accuracy(referee: Referee, folder: Path) -> None:
    """YOLO11n, trained from nothing on the demo's shapes at 96 pixels, with Ultralytics' loader and with ours."""
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder), "YOLO_VERBOSE": "false"}
    from ultralytics import YOLO

    from prefetch.integrations.ultralytics import DetectionTrainer

    data = as_yolo(write_demo(folder / "demo").parent, folder / "shapes")
    settings = {"epochs": 25, "close_mosaic": 5, "imgsz": 96, "nbs": 16, "plots": False, "amp": False, "val": False}
    rows = []
    for name, trainer in ((OURS, DetectionTrainer), ("Ultralytics", None)):
        runs = [
            YOLO("yolo11n.yaml").train(trainer, data=data, project=folder, seed=seed, **settings).box
            for seed in range(2)
        ]
        rows.append([name, *(", ".join(f"{getattr(run, key):.3f}" for run in runs) for key in ("map50", "map"))])
    table(["Loader", "mAP50 of each seed", "mAP50-95"], rows)
