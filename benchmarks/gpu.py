"""`detect`, all the way to a GPU."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import ENDLESS, Batches, config_of
from benchmarks.detect import BATCH, detect_stream, with_torchvision
from benchmarks.race import Contender, Referee
from benchmarks.report import table
from prefetch.system.resources import usable_cores

DEVICE = "cuda"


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
