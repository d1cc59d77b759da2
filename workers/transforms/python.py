"""Transforms that fix the pixels: for the user's function, or for the cache."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array
from prefetch.system.user_code import UserCode
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.base import Context, Transform


class PythonTransform(Transform, frozen=True, tag="python"):
    """Calls `function(image, target, **args)`, which returns a new image and target."""

    moves_pixels: ClassVar[bool] = True

    function: str
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    path: Path | None = None

    def __post_init__(self) -> None:
        self.user_code()

    @property
    def is_random(self) -> bool:
        return False  # before `materialize` it is seeded by the sample alone

    def user_code(self) -> list[UserCode]:
        return [UserCode(self.function, self.path)]

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return context.call(draft, self.user_code()[0], lambda function: partial(function, **self.args), draws)

    def shape(self, size: Array | None) -> Array | None:
        return None


class Materialize(Transform, frozen=True, tag="materialize"):
    """Marks the end of the part that is the same in every epoch. The pipeline splits the chain here."""

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        return draft
