"""The transform that holds the user's own: a function, a library's object or a subclass of `Transform`."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

from prefetch.config.validation import construct
from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import Geometry
from prefetch.system.arrays import Array
from prefetch.system.pickling import unpickled
from prefetch.system.settings import OptionalPath, default
from prefetch.system.user_code import Code, UserCode, check_names
from prefetch.workers.faults import UserCodeError
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.adapters import Adapter, adapted
from prefetch.workers.transforms.base import BuiltInTransform, Context, Transform


class PythonTransform(BuiltInTransform, frozen=True, dict=True, tag="python"):
    """Calls `function(image, target, **args)`, which returns a new image and target.

    A class is called with `args`, and its object is the transform.
    """

    function: Code
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    path: OptionalPath = default(None)
    moves_pixels: bool | None = None  # apart from resizing the whole image. By default its results have to show it.

    def __post_init__(self) -> None:
        check_names(self.function)

    @property
    def moves(self) -> bool:  # type: ignore[override]
        return isinstance(self._loaded, Transform)  # a function is judged by its results

    @property
    def is_random(self) -> bool:
        return False  # a cache finds out by itself

    @property
    def needs_8_bits(self) -> str:
        return "" if isinstance(self._loaded, Transform) else self._loaded.needs_8_bits

    def user_code(self) -> list[UserCode]:
        return [UserCode(self.function, self.path)]

    @cached_property
    def _loaded(self) -> Transform | Adapter:
        loaded, args = self.user_code()[0].load(), unpickled(self.args)
        if isinstance(loaded, type) and issubclass(loaded, Transform):
            loaded = construct(loaded, args, self.path or Path())
        elif isinstance(loaded, type):
            loaded = loaded(**args)
        elif self.args:
            loaded = partial(loaded, **args)
        if not isinstance(loaded, Transform):
            return adapted(loaded, may_take_the_image_alone=self.user_code()[0].is_object)
        if callable(loaded) == (type(loaded).place is not Transform.place):
            raise ConfigError(f"{self.function} has to define either place or __call__.")
        return adapted(loaded, may_take_the_image_alone=True) if callable(loaded) else loaded

    def set_up(self) -> None:
        try:
            _ = self._loaded
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"{self.function} cannot be set up: {type(error).__name__}: {error}") from error

    def place(self, geometry: Geometry, draws: Draws) -> Geometry:
        assert isinstance(self._loaded, Transform)
        placed = self._loaded.place(geometry, draws)
        if not isinstance(placed, Geometry) or len(placed) != len(geometry) or (placed.size < 1).any():
            raise UserCodeError(f"{self.function}.place must return a Geometry of the same samples, with sizes from 1")
        return placed

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        if isinstance(self._loaded, Transform):
            draft = super().apply(draft, draws, context)
            if draft.geometry.needs_two_resizes.any():
                raise ConfigError(
                    f"{self.function}.place resizes twice, in a way that one resize cannot replace. Make the second "
                    "resize a transform of its own."
                )
            return draft
        from prefetch.workers.transforms.calling import call_on_each  # it needs OpenCV, as the settings do not

        adapter = self._loaded if self.moves_pixels is None else self._loaded._replace(moves_pixels=self.moves_pixels)
        return call_on_each(adapter, str(self.function), draft, draws, context)

    def shape(self, size: Array | None) -> Array | None:
        return None
