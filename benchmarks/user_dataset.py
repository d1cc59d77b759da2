"""One user-written Dataset, run by each loader."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.contenders import Batches, dataloader, prefetchd
from benchmarks.data import coco_photos, shuffled_batches
from benchmarks.detect import normalise_into
from benchmarks.race import Referee
from benchmarks.report import standings

_PEER, _DROP_IN = "PyTorch's DataLoader", "prefetch.torch.DataLoader"


class Photos:
    def __init__(self, height: int, width: int) -> None:
        self.paths, self.size = [photo.path for photo in coco_photos()] * 32, (width, height)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = cv2.resize(cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB), self.size)
        normalise_into(out := np.empty((3, *image.shape[:2]), np.float32), image)
        return out, index


class Numbers:
    """Next to no work, so that only the loader's own cost shows."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return np.full((3, 32, 32), index, np.float32), index


def _through_dataloader(kind: type, arguments: dict[str, int], batch_size: int, ours: bool) -> Batches:
    from prefetch.torch import DataLoader

    dataset = kind(**arguments)
    return dataloader(dataset, shuffled_batches(len(dataset), batch_size), kind=DataLoader if ours else None)


def _as_source(kind: type, arguments: dict[str, int], batch_size: int) -> Batches:
    source = {"type": "python", "factory": f"{__name__}:{kind.__name__}", "args": arguments}
    for images, _ in prefetchd({"source": source, "batch_size": batch_size, "order": {"type": "shuffle"}}):
        yield images


def user_dataset(referee: Referee, folder: Path) -> None:
    """The same Dataset under PyTorch's DataLoader, under ours, and as a `python` source."""
    for title, work, target in [
        ("Photos to 800x1088 float32, batches of 4", (Photos, {"height": 800, "width": 1088}, 4), 1.3),
        ("Photos to 224x224 float32, batches of 32", (Photos, {"height": 224, "width": 224}, 32), 1),
        ("32x32 float32 with no work, batches of 256", (Numbers, {}, 256), 1),
    ]:
        print(f"{title}:\n")
        contenders = {name: partial(_through_dataloader, *work, name != _PEER) for name in (_PEER, _DROP_IN)}
        rates = referee.race(contenders | {"python source": partial(_as_source, *work)})
        standings(rates, {_PEER: target}, min(_DROP_IN, "python source", key=rates.__getitem__))
