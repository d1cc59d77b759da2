"""What `output.normalize` means, in numbers."""

from collections.abc import Callable, Iterable

import numpy as np

from prefetch.config.sections import Normalize, Output
from prefetch.system.arrays import Array

# The mean and deviation of R, G, B and grey.
_IMAGENET = np.array([[0.485, 0.456, 0.406, 0.449], [0.229, 0.224, 0.225, 0.226]])
_CHANNELS = {"RGB": [0, 1, 2], "BGR": [2, 1, 0], "gray": [3]}


def normalization(output: Output, moments: Callable[[], tuple[Array, Array]]) -> tuple[list[float], list[float]]:
    """Every choice as a mean and a deviation for each channel of the output, in units of 0 to 1.

    `moments` gives the dataset's mean and mean square of R, G, B and grey.
    """
    channels, normalize = _CHANNELS[output.channels], output.normalize
    values: Iterable[object]
    if isinstance(normalize, Normalize):
        values = (0.0, normalize.divide / 255) if normalize.divide else (normalize.mean, normalize.std)
    elif normalize == "imagenet":
        values = _IMAGENET[:, channels]
    elif normalize == "none":
        values = 0.0, 1 / 255
    else:
        mean, square = (moment[channels] for moment in moments())
        if normalize == "dataset_overall":
            mean, square = mean.mean(), square.mean()
        # Rounded, so that the figures can be written into a config and give the same bytes.
        deviation = np.sqrt(np.maximum(square - mean**2, 0)).round(6)
        values = mean.round(6), np.where(deviation > 0, deviation, 1)
    means, deviations = (np.broadcast_to(np.array(value, float), len(channels)).tolist() for value in values)
    return means, deviations
