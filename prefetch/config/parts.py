"""What a config needs to know about sources and transforms. Their classes lie in `workers`, and are found by name."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from prefetch.system.settings import Given, Settings
from prefetch.system.user_code import UserCode


class Part:
    __slots__ = ()

    _catalogue: ClassVar[str]  # the public module that lists the built-in types
    _code_key: ClassVar[str]  # the key of the `python` type that takes the user's code
    _common_keys: ClassVar[tuple[str, ...]]  # those that the `python` type keeps, and the user's class does not get

    def user_code(self) -> list[UserCode]:
        return []


class SourcePart(Part):
    __slots__ = ()

    _catalogue, _code_key = "prefetch.sources", "factory"
    _common_keys = ("exif", "maps", "part", "part_by", "alpha", "value_range", "keypoint_flip")

    def files(self) -> list[Path]:
        """The files that the index is made from. If they hold the pixels too, they must not change while in use."""
        return []


class TransformPart(Part):
    __slots__ = ()

    _catalogue, _code_key = "prefetch.transforms", "function"
    _common_keys = ("epochs", "chance", "moves_pixels")

    def check_place(self, earlier: Sequence[Any], in_view: bool) -> None:
        """Raises ValueError if it cannot follow the `earlier` transforms."""


class DatasetLike(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


TransformLike = TransformPart | Callable[..., Any] | Mapping[str, Any]
AnySource = Given[SourcePart, SourcePart | DatasetLike]
Transforms = Given[tuple[TransformPart, ...], Sequence[TransformLike]]


def built_in(kind: type[Part]) -> dict[str, type[Settings]]:
    """The classes by their `type`."""
    catalogue = importlib.import_module(kind._catalogue)
    return {cls.__struct_config__.tag: cls for cls in (getattr(catalogue, name) for name in catalogue.__all__)}
