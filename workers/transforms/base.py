"""What every transform is: typed settings that turn one draft into the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import Geometry
from prefetch.system.arrays import Array
from prefetch.system.settings import Natural, Settings, Size
from prefetch.system.user_code import UserCode
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.targets.objects import Objects


class Context(Protocol):
    """What the pipeline does for the few transforms that need pixels or other samples."""

    @property
    def epoch(self) -> int: ...

    @property
    def members(self) -> Array:
        """The indices that the stream draws from."""

    def fetch(self, indices: Array) -> Draft: ...

    def placed_objects(self, draft: Draft) -> list[Objects] | None:
        """The objects on the canvases."""

    def compose(self, draft: Draft, layers: Sequence[tuple[Array, Draft]]) -> Draft:
        """Moves the pixels of `draft`, then draws each layer's pictures on the canvases of the given rows."""

    def call(self, draft: Draft, code: UserCode, bind: Callable[[Any], Any], draws: Draws) -> Draft:
        """Moves the pixels, and passes each picture through the function that `bind` makes of the loaded code."""


class Transform(Settings, frozen=True, tag_field="type", kw_only=True):
    moves_pixels: ClassVar[bool] = False

    epochs: tuple[Natural, Natural | None] = (0, None)  # the first epoch in which it applies, and the first without

    @property
    def is_random(self) -> bool:
        return True

    def user_code(self) -> list[UserCode]:
        return []

    def applies_in(self, epoch: int) -> bool:
        first, stop = self.epochs
        return first <= epoch and (stop is None or epoch < stop)

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        """`draws` has a key for each sample."""
        raise NotImplementedError

    def shape(self, size: Array | None) -> Array | None:
        """The (width, height) that it gives for `size`, where None stands for a size that varies."""
        return size


class Geometric(Transform, frozen=True):
    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        raise NotImplementedError

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return replace(draft, geometry=self.place(draft.geometry, draws))


def apply_all(transforms: Sequence[Transform], draft: Draft, draws: Draws, context: Context) -> Draft:
    for place, transform in enumerate(transforms):
        if transform.applies_in(context.epoch):
            draft = transform.apply(draft, draws.child(place), context)
    return draft


def width_height(size: Size) -> Array:
    return np.array([size, size] if isinstance(size, int) else size[::-1])


def between(bounds: Sequence[float] | Array, uniform: Array) -> Array:
    return np.asarray(bounds[0] + (bounds[1] - bounds[0]) * uniform)


def check_ranges(**ranges: tuple[float, float]) -> None:
    for name, (low, high) in ranges.items():
        if low > high:
            raise ValueError(f"{name} is [{low}, {high}]. Put the lower bound first")


def random_rectangles(
    sizes: Array, scale: tuple[float, float], ratio: tuple[float, float], draws: Draws
) -> tuple[Array, Array, Array]:
    """The start and size of a rectangle in each canvas, by share of area and aspect, and whether one of ten fitted."""
    area = sizes.prod(axis=1)[:, None] * between(scale, draws.child(0).uniform(10))
    aspect = np.exp(between(np.log(ratio), draws.child(1).uniform(10)))
    tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=-1))).astype(np.int64)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=-1)
    size = tries[np.arange(len(sizes)), fits.argmax(axis=1)]
    return draws.child(2).integers(sizes - size + 1, 2), size, fits.any(axis=1)
