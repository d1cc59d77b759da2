"""Compares one of our translations with the library's steps that it stands for, on one of the user's own images."""

import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from prefetch.system.arrays import Array
from prefetch.system.user_code import globals_kept
from prefetch.torch.conversion.steps import library_of
from prefetch.torch.conversion.translation import Translation

TOLERANCE = 1.5  # grey levels, on average over an image

_DRAWS = 8
_STANDARD_ERRORS = 6


def _theirs(steps: Sequence[Any], image: Any, seed: int) -> Any:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    generators = np.random.default_rng(seed), random.Random(seed)
    image = image.clone() if isinstance(image, torch.Tensor) else image.copy()
    for step in steps:
        if library_of(step) == "albumentations":
            step.set_random_state(*generators)
            image = step(image=image)["image"]
        else:
            image = step(image)
    return image


def _form(image: Any) -> str:
    return f"{type(image).__name__} of {getattr(image, 'mode', None) if hasattr(image, 'getbands') else image.dtype}"


def _are_alike(images: Sequence[Array]) -> bool:
    return all(np.array_equal(images[0], other) for other in images[1:])


def difference(steps: Sequence[Any], translation: Translation, image: Any, ours: Callable[[int], Any]) -> str:
    """How they differ, or "" if they agree. `ours` gives our result with the draws of that number."""
    draws, steps = range(_DRAWS if translation.is_random else 1), copy.deepcopy(steps)
    with globals_kept():
        results = [_theirs(steps, image, seed) for seed in draws], list(map(ours, draws))
    if _form(results[0][0]) != _form(results[1][0]):
        return f"it gives a {_form(results[0][0])}"
    levels = 255 * np.mean(translation.normalize.std or 1) if translation.normalize else 1  # of one unit
    expected, made = ([np.asarray(one, np.float32) * levels for one in some] for some in results)
    shapes = [{one.shape for one in some} for some in (expected, made)]
    if len(shapes[0]) == len(shapes[1]) == 1 and shapes[0] != shapes[1]:
        return f"it gives the shape {expected[0].shape}"
    if _are_alike(expected) and _are_alike(made):
        gap = abs(expected[0] - made[0]).mean()
        return f"ours is {gap:.1f} grey levels off" if gap > TOLERANCE else ""
    measures = np.array([[(one.mean(), one.std()) for one in some] for some in (expected, made)])
    gaps, errors = abs(np.subtract(*measures.mean(axis=1))), np.sqrt(measures.var(axis=1, ddof=1).sum(axis=0) / _DRAWS)
    return "ours has another brightness or contrast" if (gaps > _STANDARD_ERRORS * errors + 4 * TOLERANCE).any() else ""
