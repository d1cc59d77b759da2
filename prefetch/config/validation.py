"""Turns plain data into typed settings, with errors that say where the fault is and what would be right."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date
from functools import cache
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from prefetch.config.parts import Part, built_in
from prefetch.errors import ConfigError
from prefetch.system.arrays import as_list
from prefetch.system.paths import configured
from prefetch.system.pickling import Pickled, unpickled
from prefetch.system.settings import Settings, stated, values_of
from prefetch.system.user_code import UserCode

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


def _part(value: Any, kind: type[Part], where: str) -> tuple[dict[str, Any], type]:
    """A source's or transform's settings and class. Whatever is not built in becomes the type `python`."""
    classes = built_in(kind)
    if isinstance(value, str | int | float | None):
        raise ConfigError(f"{where} is {value!r}. Write it as {{type: {value if value in classes else '...'}}}.")
    if isinstance(value, Settings) and type(value) not in classes.values():
        raise ConfigError(f"{where} is a {type(value).__name__}. Subclass prefetch.Source or prefetch.Transform.")
    value = _as_dict(value)
    if not isinstance(value, dict):
        value = {"type": "python", kind._code_key: value}
    tag = value.get("type")
    if isinstance(tag, str) and tag.lower() in classes:  # such as YOLO
        value = value | {"type": tag.lower()}
    if isinstance(tag, str) and ":" in tag:
        args = {key: item for key, item in value.items() if key not in ("type", *kind._common_keys)}
        value = {k: v for k, v in value.items() if k not in args} | {
            "type": "python",
            kind._code_key: tag,
            "args": args,
        }
    _check_type(value.get("type"), classes, where)
    if value["type"] == "python" and not value.get("path"):
        value = value | {"path": "."}  # the config's folder
    return value, classes[value["type"]]


def _with_programs_globals(part: Any) -> Any:
    """Code that a `python` part gives by name gets what the program has set in its modules."""
    if part.__struct_config__.tag != "python":
        return part
    names = {key: getattr(part, key, None) for key in (part._code_key, "collate")}
    targets = {key: UserCode(name, part.path).as_in_this_process() for key, name in names.items() if name}
    return msgspec.structs.replace(part, **targets)


def _check_type(tag: object, known: Mapping[Any, object], where: str) -> None:
    if not isinstance(tag, str | None) or tag not in known:
        raise ConfigError(f"{where}.type is {'missing' if tag is None else repr(tag)}. {suggestion(tag, known)}")


def _as_dict(value: Any) -> Any:
    if not isinstance(value, Settings) or isinstance(value, Pickled):
        return value
    tag = {"type": value.__struct_config__.tag} if value.__struct_config__.tag else {}
    return tag | {name: item for name, item, usual in values_of(value) if item is not usual}


def _argument(value: Any) -> Any:
    """One for the user's code. What YAML cannot hold is pickled, so that it reaches the workers and is told apart."""
    if type(value) is dict and value.keys() == set(Pickled.__struct_fields__):  # from the daemon's brief
        return msgspec.convert(value, Pickled)
    if type(value) is dict:
        return {key: _argument(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_argument, value))
    if isinstance(value, str | bytes | int | float | date | Path | Pickled | None):
        return value
    text = str(stated(value))  # which is how checkpoints know it
    return Pickled.of(value, "" if " at 0x" in text else text)


def _checked(value: Any, expected: inspect.Type, where: str, base: Path) -> Any:
    """Converts the settings within `value` from the inside out, since msgspec would not name the nearest known word."""
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    structs = {option.tag: option.cls for option in options if isinstance(option, inspect.StructType)}
    if isinstance(expected, inspect.CustomType) and issubclass(expected.cls, Part):
        return _with_programs_globals(convert(*_part(value, expected.cls, where), where, base))
    if Pickled in structs.values() and not isinstance(value, str | dict | Pickled | None):
        return Pickled.of(value)
    if isinstance(expected, inspect.AnyType):
        return _argument(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value  # msgspec would take a relative Path as it is
    value = list(value) if isinstance(value, range) else _as_dict(as_list(value))
    if isinstance(value, dict) and structs:
        tag = None if None in structs else value.get("type")
        _check_type(tag, structs, where)
        return convert(value, structs[tag], where, base)
    if isinstance(value, str) and value in structs:
        raise ConfigError(f"{where} is {value!r}. Write it as {{type: {value}}}.")
    for option in options:
        if isinstance(value, list | tuple) and isinstance(option, inspect.VarTupleType):
            return [_checked(item, option.item_type, _join(where, place), base) for place, item in enumerate(value)]
        if isinstance(value, dict) and isinstance(option, inspect.DictType):
            return {key: _checked(item, option.value_type, _join(where, key), base) for key, item in value.items()}
        if isinstance(value, str) and isinstance(option, inspect.LiteralType) and value not in option.values:
            takes_numbers = any(isinstance(other, inspect.IntType | inspect.FloatType) for other in options)
            if takes_numbers and re.fullmatch(r"\d{1,18}(\.\d+)?", value):  # as a template or a variable gives it
                return float(value) if "." in value else int(value)
            number = " A number works too." * takes_numbers
            raise ConfigError(f"{where} is {value!r}. {suggestion(value, option.values)}{number}")
    return value


def convert(data: Any, kind: type[T], where: str, base: Path) -> T:
    """`data` is a dict or an unchecked object of the class `kind`, at the dotted key `where`. Paths start at `base`."""

    def to_path(kind: type, value: Any) -> Any:
        if kind is not Path:
            return value
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError("Expected a path")
        return configured(str(value), base, where or "The config")

    info, data = _type_info(kind), dict(_as_dict(data))
    assert isinstance(info, inspect.StructType)
    known = {field.encode_name: field.type for field in info.fields}
    for key, item in data.items():
        if key in known:
            data[key] = _checked(item, known[key], _join(where, key), base)
        elif key != info.tag_field:
            raise ConfigError(f"{_join(where, key)} is not a known key. {suggestion(key, known or ['type'])}")
    try:
        return msgspec.convert(data, kind, dec_hook=to_path, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        keys = re.findall(r"\w+", place)
        value: Any = data
        for key in keys:
            if isinstance(value, list | dict):
                value = value[int(key)] if isinstance(value, list) else value.get(key)
        shown = "" if isinstance(value, dict) else f" is {value!r:.80}"
        problem = problem.replace("Object missing required field", "it needs the key").replace("`", "")
        raise ConfigError(f"{'.'.join(filter(None, [where, *keys])) or 'The config'}{shown}: {problem}.") from None


def construct(cls: type[T], args: dict[str, Any], base: Path) -> T:
    """Makes an object of the user's class. Arguments are checked against its annotations, as built-in settings are."""
    parameters = signature(cls).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        for key in args.keys() - parameters.keys():
            raise ConfigError(f"{key} is not a known key of {cls.__name__}. {suggestion(key, parameters)}")
    args = dict(args)
    for key in args.keys() & parameters.keys():
        with suppress(TypeError, NameError):  # an annotation that msgspec does not know is not checked
            hint = signature(cls, eval_str=True).parameters[key].annotation
            if hint is not Parameter.empty and isinstance(args[key], str | int | float | list | dict):
                holder = msgspec.defstruct(cls.__name__, [(key, hint)])
                args[key] = unpickled(getattr(convert({key: args[key]}, holder, cls.__name__, base), key))
    return cls(**args)
