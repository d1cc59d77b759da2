"""`detect`, all the way to a GPU."""

import itertools
import statistics
import time
import timeit
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.classify import classify_stream, photos_with_torchvision
from benchmarks.contenders import ENDLESS, Batches, config_of
from benchmarks.data import coco_photos
from benchmarks.detect import BATCH, detect_stream, with_torchvision
from benchmarks.race import Contender, Referee
from benchmarks.report import OURS, standings, table, under
from prefetch.system.resources import usable_cores

DEVICE = "cuda"

_RESNET_BATCH = 256


def _ours(stream: dict[str, Any], workers: int, **options: Any) -> Batches:
    from prefetch.torch import Loader

    with Loader(config_of(stream, workers=workers), device=DEVICE, **options) as loader:
        for batch in loader.steps(ENDLESS):
            yield batch.images


def _theirs(workers: int) -> Batches:
    for images in with_torchvision(num_workers=workers, pin_memory=True):
        yield images.to(DEVICE, non_blocking=True)


def _consumed(contender: Contender, trains: bool) -> Batches:
    import torch
    import torchvision

    model = torchvision.models.resnet50().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for images in contender():
        with torch.autocast(DEVICE):
            result = model(images).mean() if trains else images[0, 0, 0, 0]
        if trains:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()
        result.item()
        yield images


def gpu(referee: Referee, folder: Path) -> None:
    """Images/s to the device, and the step time of a ResNet-50, from 1 to 14 workers."""
    import torch

    if not getattr(torch, DEVICE).is_available():
        print("Skipped: there is no GPU.\n")
        return
    stream, rows = detect_stream(folder), []
    for workers in (count for count in (1, 2, 4, 8, 14) if count <= usable_cores()):
        loaders = {
            "DataLoader, pinned": partial(_theirs, workers),
            "prefetchd": partial(_ours, stream, workers),
            "prefetchd, uint8": partial(
                _ours, stream | {"output": {"dtype": "uint8", "pad_to_multiple": 32}}, workers, normalize="imagenet"
            ),
        }
        alone, training = (
            referee.race({name: partial(_consumed, loader, trains) for name, loader in loaders.items()})
            for trains in (False, True)
        )
        rows += [[workers, name, f"{alone[name]:,.0f}", f"{1000 * BATCH / training[name]:.1f}"] for name in loaders]
    table(["Workers", "Loader", "Images/s to the device", "Step, ms"], rows)


def _training(batches: Contender) -> Batches:
    """ResNet-50 in bfloat16. Each step waits for the one before it, so that the GPU's queue stays short."""
    import torch
    import torchvision

    model = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer, loss = torch.optim.SGD(model.parameters(), 1e-6), torch.zeros(())
    for images in batches():
        loss.item()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield images


def _fixed_batch() -> Batches:
    import torch

    yield from itertools.repeat(torch.randn(_RESNET_BATCH, 3, 224, 224, device=DEVICE, dtype=torch.bfloat16))


def _time_in_next(stream: dict[str, Any]) -> float:
    """The median, in ms, when the trainer is the bottleneck."""
    with closing(_ours(stream, 2, offload="decode")) as batches:
        return 1000 * statistics.median(timeit.repeat(batches.__next__, lambda: time.sleep(0.15), number=1, repeat=60))


def gpu_offload(referee: Referee, folder: Path) -> None:
    """`detect` to the device at each level of offload, and a ResNet-50 that two workers feed."""
    import torch

    if not getattr(torch, DEVICE).is_available():
        print("Skipped: there is no GPU.\n")
        return
    detect, classify = detect_stream(folder), classify_stream(folder) | {"batch_size": _RESNET_BATCH}
    levels = {str(level): partial(_ours, detect, 2, offload=level) for level in (None, "resize", "decode")}
    rates = referee.race({name: partial(_consumed, loader, False) for name, loader in levels.items()})
    for level, target in (("resize", 1.6), ("decode", 6)):
        standings({name: rates[name] for name in (level, "None")}, {"None": target}, level)
    paths, steps = [photo.path for photo in coco_photos()], (("RandomResizedCrop", 224), ("RandomHorizontalFlip",))
    feeds = {
        OURS: partial(_ours, classify, 2, offload="decode", dtype="bfloat16", channels_last=True),
        "a fixed batch": _fixed_batch,
        "DataLoader, 14 workers": partial(
            photos_with_torchvision, paths, _RESNET_BATCH, *steps, num_workers=14, pin_memory=True
        ),
    }
    rates = referee.race({name: partial(_training, feed) for name, feed in feeds.items()})
    standings(rates, {"a fixed batch": 0.9, "DataLoader, 14 workers": 1})
    waited = _time_in_next(classify)
    table(["In `next()`", "Target"], [[f"{waited:.2f} ms", under(waited, 1, " ms")]])
