"""The base class of all settings, and the bounded types of their values."""

from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta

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


_fields = cache(msgspec.structs.fields)


def stated(value: Any) -> Any:
    """Settings as JSON values, less the defaults: checkpoints and caches then outlive the arrival of new settings."""
    if isinstance(value, Settings):
        given = {"type": value.__struct_config__.tag} if value.__struct_config__.tag else {}
        for field in _fields(type(value)):
            default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
            if getattr(value, field.name) != default:
                given[field.name] = getattr(value, field.name)
        return stated(given)
    if isinstance(value, dict):
        return {key: stated(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(stated, value))
    return msgspec.to_builtins(value, enc_hook=str)
