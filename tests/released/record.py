"""Wrote cache/ and recorded.json, when run in this folder with release 0.1.0 on the path. They must never change."""

import json
import os
from pathlib import Path

import cv2
import numpy as np

import prefetch

STREAMS = ("decoded", "materialized", "own")
BEFORE, AFTER = 4, 5  # steps around the checkpoint


def fix_times(folder):
    """A cache knows a file by its size and time, and git keeps no times."""
    for file in [folder / "objects.json", *folder.glob("images/*/*")]:
        os.utime(file, ns=(0, 10**18))


def described(batch):
    if not isinstance(batch, prefetch.Batch):
        return [part.tolist() for part in batch]

    def checksum(array):
        return [*array.shape, int((array.ravel() * np.arange(1, array.size + 1)).sum())]

    targets = [
        {name: checksum(rows) if name == "masks" else rows.tolist() for name, rows in target.items()}
        for target in batch.targets
    ]
    labels = None if batch.labels is None else batch.labels.tolist()
    return [batch.epoch, batch.step, batch.names, labels, checksum(batch.images), targets, batch.extras]


if __name__ == "__main__":
    fix_times(Path())
    recorded = {"release": prefetch.__version__, "opencv": cv2.__version__}
    for stream in STREAMS:
        with prefetch.Loader("job.yaml", stream) as loader:
            batches = list(map(described, loader.steps(BEFORE)))
            recorded[stream] = {"checkpoint": loader.state_dict(), "batches": batches}
            batches += map(described, loader.steps(AFTER))
    Path("recorded.json").write_text(json.dumps(recorded) + "\n")
