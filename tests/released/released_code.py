"""The user's code in job.yaml. The names of the stored caches depend on this file's bytes."""

import numpy as np


def inverted(image, target):
    return 255 - image, target | {"width": image.shape[1]}


class Squares:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full((2, 2), index**2), index
