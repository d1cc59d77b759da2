"""The user's code in job.yaml. The names of the stored caches depend on this file's bytes."""

import numpy as np

from prefetch import Sample


class Squares:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.full((2, 2), index**2), np.float32(index / 2)


class Boxed:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = f"images/{'ab'[index % 2]}/{index}.png"
        return Sample(image, boxes=np.array([[index, 1, 7, 6]], np.float32), labels=[index], name=str(index))
