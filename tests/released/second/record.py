"""Wrote the data here, when run in this folder with commit 735f695 on the path. It must never change."""

import json
import os
import random
import zlib
from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

import prefetch

BEFORE, AFTER = 4, 5  # steps around the checkpoint


def working_folder():
    """Stands in for `os.getcwd`, since a cache of the user's results is for one working folder."""
    return "/proc/self/cwd"


def fix_times(folder):
    """A cache knows a file by its size and time, and git keeps no times."""
    for file in folder.glob("*/[ab]/*.png"):
        os.utime(file, ns=(0, 10**18))


def described(batch):
    """A row for each sample, which begins with its name."""
    if not isinstance(batch, prefetch.Batch):
        return [["", square.tolist(), float(half)] for square, half in zip(*batch, strict=True)]
    return [
        [
            name,
            None if batch.labels is None else int(batch.labels[row]),
            [zlib.crc32(planes[row].tobytes()) for planes in (batch.images, *batch.maps.values())],
            {key: column.tolist() for key, column in batch.targets[row].items()},
        ]
        for row, name in enumerate(batch.names)
    ]


class Draws:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, random.randrange(1000)


def torch_loader():
    from prefetch.torch import DataLoader

    return DataLoader(Draws(), batch_size=2, shuffle=True, num_workers=1)


def _write_images():
    generator = np.random.default_rng(0)
    for number in range(6):
        files = {
            "images": generator.integers(0, 256, (10, 12, 4 if number == 4 else 3), np.uint8),
            "labels": generator.integers(0, 3, (10, 12), np.uint8),
            "binary": generator.integers(0, 2, (10, 12), np.uint8) * 255,
        }
        for folder, pixels in files.items():
            path = Path(folder, "ab"[number % 2], f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)


def _record_torch_loader():
    import gzip

    import torch

    torch.manual_seed(3)
    random.seed(3)
    np.random.seed(3)
    loader = torch_loader()
    batches = iter(loader)
    next(batches), next(batches)
    with gzip.open("dataloader.pt.gz", "wb") as file:
        torch.save(loader.state_dict(), file)
    return [[part.tolist() for part in batch] for batch in batches]


if __name__ == "__main__":
    os.getcwd = working_folder
    _write_images()
    fix_times(Path())
    recorded = {"opencv": cv2.__version__}
    for stream in yaml.safe_load(Path("job.yaml").read_text())["streams"]:
        with prefetch.Loader("job.yaml", stream) as loader:
            batches = list(map(described, loader.steps(BEFORE)))
            recorded[stream] = {"checkpoint": loader.state_dict(), "batches": batches}
            batches += map(described, loader.steps(AFTER))
    recorded["dataloader"] = _record_torch_loader()
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")
