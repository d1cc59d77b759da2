"""Changes runtime settings in a config file, and leaves every other character, comments included, as it is."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from prefetch.config.yamlfile import parse_yaml
from prefetch.errors import ConfigError


def _value(mapping: Any, key: str) -> Any:
    return next((value for name, value in mapping.value if name.value == key), None)


def _inserted(text: str, mapping: Any, entry: str) -> str:
    if not mapping.value:
        return text[: mapping.start_mark.index] + f"{{{entry}}}" + text[mapping.end_mark.index :]
    first = mapping.value[0][0].start_mark
    separator = ", " if mapping.flow_style else ("\r\n" if "\r\n" in text else "\n") + " " * first.column
    return text[: first.index] + entry + separator + text[first.index :]


def _with(text: str, key: str, value: int) -> str:
    root = yaml.compose(text, yaml.SafeLoader)
    runtime = _value(root, "runtime")
    if runtime is None:
        return _inserted(text, root, f"runtime: {{{key}: {value}}}")
    if old := _value(runtime, key):
        return text[: old.start_mark.index] + str(value) + text[old.end_mark.index :]
    return _inserted(text, runtime, f"{key}: {value}")


def set_runtime(file: Path, values: dict[str, int]) -> None:
    try:
        text = file.read_bytes().decode()
        before = parse_yaml(text, str(file))
        for key, value in reversed(values.items()):
            text = _with(text, key, value)
        as_meant = parse_yaml(text, str(file)) == before | {"runtime": before.get("runtime", {}) | values}
    except (UnicodeDecodeError, yaml.YAMLError, ConfigError):
        as_meant = False
    if not as_meant:
        raise ConfigError(f"{file} cannot be edited safely, and is unchanged. Put {values} under runtime by hand.")
    file = file.resolve()
    edited = file.with_name(f"{file.name}.tuned")
    edited.write_bytes(text.encode())
    shutil.copymode(file, edited)
    edited.replace(file)
