"""The base class of all settings, and the bounded types of their values."""

from functools import cache
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta

Checked = TypeVar("Checked")
Written = TypeVar("Written")

if TYPE_CHECKING:

    class Given(Generic[Checked, Written]):
        """A setting that is written in Python as one type, and has another once the config is loaded."""

        def __get__(self, settings: object, owner: object) -> Checked: ...
        def __set__(self, settings: object, value: Written) -> None: ...
else:

    class Given:
        def __class_getitem__(cls, types):
            return types[0]


def default(value: object) -> Any:
    """The default of a `Given` setting."""
    return value


AnyPath = Given[Path, str | PathLike[str]]
OptionalPath = Given[Path | None, str | PathLike[str] | None]
Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Chance = Annotated[float, Meta(ge=0, le=1)]
Pixels = Annotated[int, Meta(ge=1, le=32768)]
# [height, width], or one number for a square. Not tuple[Pixels, Pixels]: msgspec 0.23 crashes on a union of a bounded
# number and a tuple of fixed length.
Size = Pixels | Annotated[tuple[Pixels, ...], Meta(min_length=2, max_length=2)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A section of a config. `__post_init__` refuses a bad combination by raising ValueError."""

    def stated(self) -> Any:
        """The settings less their defaults, so that checkpoints and caches outlive the arrival of new settings."""
        given = {"type": self.__struct_config__.tag} if self.__struct_config__.tag else {}
        return given | {name: value for name, value, usual in values_of(self) if value != usual}


_fields = cache(msgspec.structs.fields)


def values_of(settings: Settings) -> list[tuple[str, Any, Any]]:
    """Each setting's name, value and default."""
    return [
        (
            f.name,
            getattr(settings, f.name),
            f.default if f.default_factory is msgspec.NODEFAULT else f.default_factory(),
        )
        for f in _fields(type(settings))
    ]


def stated(value: Any) -> Any:
    """Settings at any depth as JSON values, less their defaults."""
    if isinstance(value, Settings):
        return stated(value.stated())
    if isinstance(value, dict):
        return {key: stated(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(stated, value))
    return msgspec.to_builtins(value, enc_hook=str)
