"""What every transform is: it draws its parameters, and turns one draft into the next."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from msgspec import Meta

from prefetch.config.parts import TransformPart
from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import Geometry
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance, Natural, Settings, Size
from prefetch.workers.pixels.draft import Draft

if TYPE_CHECKING:  # it needs OpenCV, as the settings do not
    from prefetch.workers.pixels.render import Renderer

Level = Annotated[int, Meta(ge=0, le=255)]
Colour = Level | Annotated[tuple[Level, ...], Meta(min_length=3, max_length=3)]  # grey, or RGB
Zoom = Annotated[float, Meta(gt=0, le=16)]


class OtherSamples(Protocol):
    """Other samples of the stream, as they are after any `materialize`. `draws` has a key for each row."""

    def draw(self, draws: Draws, count: int) -> Array:
        """(N, count) random indices."""

    def read(self, indices: Array, draws: Draws) -> Draft: ...

    def read_recent(self, positions: Array, count: int, draws: Draws) -> Draft:
        """For each position of the epoch, the sample at a random one of the `count` positions before it."""


class Context(NamedTuple):
    """What a few transforms need beside their draft and their draws."""

    epoch: int
    step_draws: Draws  # one key, which all ranks share in this step
    renderer: "Renderer"
    other_samples: OtherSamples | None  # there are none before `materialize`
    has_range: bool = True  # False if the images have no black and white, so that their levels are the stored numbers


class Transform(TransformPart):
    """The base of every transform. A subclass of your own defines `place` or `__call__`."""

    __slots__ = ()

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        """Crops, resizes, pads or flips N samples, without touching a pixel. `draws` has a key for each."""
        raise NotImplementedError(f"{type(self).__name__} defines neither place nor __call__")


class BuiltInTransform(Settings, Transform, frozen=True, tag_field="type", kw_only=True):
    """A transform with typed settings, which a config names by its `type`."""

    moves: ClassVar[bool] = True  # whether it may move pixels
    draws_its_chance: ClassVar[bool] = False
    mixes: ClassVar[bool] = False  # whether it needs each sample's partner
    mixes_labels: ClassVar[bool] = False
    is_for_8_bits: ClassVar[bool] = False

    epochs: tuple[Natural, Natural | None] = (0, None)  # the first epoch in which it applies, and the first without
    chance: Chance = 1.0

    @property
    def is_random(self) -> bool:
        return True

    @property
    def rotates_boxes(self) -> bool:
        """Whether it may rotate boxes, which are then fitted to their outlines."""
        return False

    @property
    def needs_8_bits(self) -> str:
        """What of it only makes sense for grey or RGB of 8 bits, if anything does."""
        return str(self.__struct_config__.tag) if self.is_for_8_bits else ""

    @property
    def inner(self) -> Sequence["BuiltInTransform"]:
        """The transforms that it holds."""
        return ()

    def check_place(self, earlier: Sequence[Any], in_view: bool) -> None:
        if self.epochs[1] is not None and self.epochs[1] <= self.epochs[0]:
            raise ValueError(f"epochs is {list(self.epochs)}, which holds no epoch. The second is the first without")

    def set_up(self) -> None:
        """Does now what may fail for every sample."""

    def applies_in(self, epoch: int) -> bool:
        first, stop = self.epochs
        return first <= epoch and (stop is None or epoch < stop)

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return draft.placed(lambda geometry: self.place(geometry, draws))

    def shape(self, size: Array | None) -> Array | None:
        """The (width, height) that it gives for `size`, where None stands for a size that varies."""
        return size


def refuse_extras_left_behind(extras: Mapping[str, Any], size: Sequence[int], mover: str) -> None:
    """An extra of the image's (width, height) is taken for a map that was put in the wrong place."""
    width, height = size
    for name, value in extras.items():
        if isinstance(value, Mapping):
            refuse_extras_left_behind({f"{name}.{key}": inner for key, inner in value.items()}, size, mover)
        is_pillow = hasattr(value, "getbands")
        shape = (value.height, value.width) if is_pillow else tuple(getattr(value, "shape", ()))
        if (height, width) in (shape[:2], shape[-2:]):
            raise ConfigError(
                f"The extra {name!r} has the image's size, and would not follow {mover}. Put it among the maps, which "
                "follow every transform. To have it delivered as it is, put it into a list."
            )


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
