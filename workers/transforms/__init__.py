"""Every transform. To add one, write its class and name it in `AnyTransform`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array
from prefetch.system.settings import Positive
from prefetch.workers.pixels.draft import Colours, Draft
from prefetch.workers.transforms.base import Context, Geometric, Transform, apply_all
from prefetch.workers.transforms.boxes import FilterBoxes
from prefetch.workers.transforms.geometric import (
    CenterCrop,
    Flip,
    Letterbox,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    ScaleJitter,
)
from prefetch.workers.transforms.mosaic import Mosaic
from prefetch.workers.transforms.photometric import UNCHANGED_COLOURS, ColorJitter, Erase
from prefetch.workers.transforms.python import Materialize, PythonTransform

__all__ = ["AnyTransform", "Materialize", "check_chain", "final_size", "schedule_edges", "split_chain"]

Branch = Resize | Flip | RandomCrop | CenterCrop | RandomResizedCrop | Letterbox | ScaleJitter | ColorJitter


class OneOf(Transform, frozen=True, tag="one_of"):
    """Sends each sample through one of several chains."""

    choices: Annotated[tuple[tuple[Branch, ...], ...], Meta(min_length=1)]
    weights: tuple[Positive, ...] = ()

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.choices):
            raise ValueError(f"there are {len(self.choices)} choices and {len(self.weights)} weights")

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        ends = np.cumsum(self.weights or np.ones(len(self.choices)))
        chosen = np.searchsorted(ends, draws.uniform(1)[:, 0] * ends[-1], side="right")
        geometry, colours = draft.geometry, list(draft.colours)
        for number, chain in enumerate(self.choices):
            rows = chosen == number
            branch = apply_all(chain, replace(draft, colours=()), draws.child(number + 1), context)
            geometry = branch.geometry.where(rows, geometry)
            colours += [Colours(np.where(rows[:, None], c.values, UNCHANGED_COLOURS), c.hsv) for c in branch.colours]
        return replace(draft, geometry=geometry, colours=tuple(colours))

    def shape(self, size: Array | None) -> Array | None:
        return _common([final_size(chain, size) for chain in self.choices])


AnyTransform = Branch | Erase | FilterBoxes | OneOf | Mosaic | PythonTransform | Materialize


def _common(sizes: Sequence[Array | None]) -> Array | None:
    first = sizes[0]
    return first if all(first is not None and size is not None and (size == first).all() for size in sizes) else None


def schedule_edges(transforms: Sequence[Transform]) -> list[int]:
    """The epochs in which the set of active transforms may change."""
    return sorted({0, *(edge or 0 for transform in transforms for edge in transform.epochs)})


def final_size(transforms: Sequence[Transform], size: Array | None) -> Array | None:
    """The (width, height) after the chain, if it is the same for every sample and epoch."""
    results = []
    for epoch in schedule_edges(transforms):
        current = size
        for transform in transforms:
            current = transform.shape(current) if transform.applies_in(epoch) else current
        results.append(current)
    return _common(results)


def split_chain(transforms: Sequence[Transform]) -> tuple[Sequence[Transform] | None, Sequence[Transform]]:
    """The transforms before `materialize`, or None if there is none, and those after it."""
    for place, transform in enumerate(transforms):
        if isinstance(transform, Materialize):
            return transforms[:place], transforms[place + 1 :]
    return None, transforms


def check_chain(transforms: Sequence[Transform]) -> None:
    fixed, rest = split_chain(transforms)
    for transform in fixed or ():
        if transform.is_random or transform.epochs != (0, None):
            raise ValueError(f"{transform.__struct_config__.tag} differs between epochs. Move it after materialize")
    if any(isinstance(transform, Materialize) for transform in rest):
        raise ValueError("there can be only one materialize")
    for place, transform in enumerate(rest):
        if transform.epochs[1] is not None and transform.epochs[1] <= transform.epochs[0]:
            raise ValueError(
                f"epochs is {list(transform.epochs)}, which holds no epoch. The second is the first without"
            )
        if isinstance(transform, Mosaic) and place:
            raise ValueError("mosaic must come first, or right after materialize")
        reshapes = isinstance(transform, Geometric | OneOf) or transform.moves_pixels
        if reshapes and any(isinstance(earlier, Erase) for earlier in rest[:place]):
            raise ValueError(f"erase works on the finished image. Move it after {transform.__struct_config__.tag}")
