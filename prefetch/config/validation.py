"""Turns plain data into typed settings, with errors that say where the fault is and what would be right."""

import difflib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from prefetch.errors import ConfigError

T = TypeVar("T")

_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def suggestion(word: object, known: Iterable[object]) -> str:
    choices = sorted(map(str, known))
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    return (f"Did you mean {nearest[0]}? " if nearest else "") + f"The choices are: {', '.join(choices) or 'none'}."


def choose_stream(name: str | None, streams: list[str]) -> str:
    if name and name not in streams:
        raise ConfigError(f"There is no stream {name!r}. {suggestion(name, streams)}")
    return name or streams[0]


def _join(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


def _check_words(value: Any, expected: inspect.Type, where: str) -> None:
    """Looks for unknown keys, types and choices, since msgspec would not name the nearest known one."""
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    structs = {option.tag: option for option in options if isinstance(option, inspect.StructType)}
    if isinstance(value, dict) and structs:
        tag = None if None in structs else value.get("type")
        if not isinstance(tag, str | None) or tag not in structs:
            raise ConfigError(f"{where}.type is {'missing' if tag is None else repr(tag)}. {suggestion(tag, structs)}")
        known = {field.encode_name: field.type for field in structs[tag].fields}
        for key, item in value.items():
            if key in known:
                _check_words(item, known[key], _join(where, key))
            elif key != structs[tag].tag_field:
                raise ConfigError(f"{_join(where, key)} is not a known key. {suggestion(key, known or ['type'])}")
    if isinstance(value, str) and value in structs:
        raise ConfigError(f"{where} is {value!r}. Write it as {{type: {value}}}.")
    for option in options:
        if isinstance(value, list) and isinstance(option, inspect.VarTupleType):
            for place, item in enumerate(value):
                _check_words(item, option.item_type, _join(where, place))
        if isinstance(value, str) and isinstance(option, inspect.LiteralType) and value not in option.values:
            number = " A number works too." if any(isinstance(other, inspect.IntType) for other in options) else ""
            raise ConfigError(f"{where} is {value!r}. {suggestion(value, option.values)}{number}")


def convert(data: Any, kind: type[T], where: str, base: Path) -> T:
    """`where` is the dotted key of `data`. Relative paths start from `base`."""

    def to_path(_: type, value: Any) -> Path:
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError("Expected a path")
        return Path(os.path.abspath(base / os.path.expanduser(str(value))))

    _check_words(data, _type_info(kind), where)
    try:
        return msgspec.convert(data, kind, dec_hook=to_path, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        keys = re.findall(r"\w+", place)
        value = data
        for key in keys:
            if isinstance(value, list | dict):
                value = value[int(key)] if isinstance(value, list) else value.get(key)
        shown = "" if isinstance(value, dict) else f" is {value!r:.80}"
        problem = problem.replace("Object missing required field", "it needs the key").replace("`", "")
        raise ConfigError(f"{'.'.join(filter(None, [where, *keys])) or 'The config'}{shown}: {problem}.") from None
