"""What `output.normalize` means, in numbers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from prefetch.config.sections import Normalize, Output
from prefetch.system.arrays import Array

# The mean and deviation of R, G, B and grey.
_IMAGENET = np.array([[0.485, 0.456, 0.406, 0.449], [0.229, 0.224, 0.225, 0.226]])
_CHANNELS = {"RGB": [0, 1, 2], "BGR": [2, 1, 0], "gray": [3]}


class Moments(NamedTuple):
    """A dataset's, in units of 0 to 1: of the output's bands or, if it has no band numbers, of R, G, B and grey."""

    mean: Array
    square: Array  # the mean square
    is_deep: bool


def _rounded(values: Array, is_deep: bool) -> Array:
    """So that the figures can be written into a config and give the same bytes. A deep image's may be tiny."""
    return np.vectorize(lambda value: float(f"{value:.8g}"))(values) if is_deep else values.round(6)


def normalization(output: Output, moments: Callable[[], Moments]) -> tuple[list[float], list[float]]:
    """Every choice as a mean and a deviation for each channel of the output, in units of 0 to 1."""
    normalize, count = output.normalize, output.channel_count
    has_bands = not isinstance(output.channels, str)
    colours = _CHANNELS[output.channels if isinstance(output.channels, str) else "gray" if count == 1 else "RGB"]
    values: Iterable[object]
    if isinstance(normalize, Normalize):
        values = (0.0, normalize.divide / 255) if normalize.divide else (normalize.mean, normalize.std)
    elif normalize == "imagenet":
        values = _IMAGENET[:, colours]
    elif normalize == "none":
        values = 0.0, 1 / 255
    else:
        mean, square, is_deep = moments()
        mean, square = (mean, square) if has_bands else (mean[colours], square[colours])
        if normalize == "dataset_overall":
            mean, square = mean.mean(), square.mean()
        deviation = _rounded(np.sqrt(np.maximum(square - mean**2, 0)), is_deep)
        is_constant = deviation <= 1e-7 * abs(mean)  # but for rounding
        values = _rounded(mean, is_deep), np.where(is_constant, 1, deviation)
    means, deviations = (np.broadcast_to(np.array(value, float), count).tolist() for value in values)
    return means, deviations
