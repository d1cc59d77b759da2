"""Reads YAML within limits, and refuses what YAML would silently lose."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from prefetch.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"the key {key.value!r} is given twice, on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values")


class _TextLoader(_Loader):
    """Leaves every value as it is written."""

    yaml_implicit_resolvers = {"<": _Loader.yaml_implicit_resolvers["<"]}  # noqa: RUF012 (only merges stay)


def plain_copy(value: Any, origin: str) -> Any:
    """`value` as fresh dicts and lists, with aliases expanded and paths as text."""
    budget = MAX_VALUES

    def copy(value: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin} is nested more than {MAX_DEPTH} deep.")
        if budget < 0:
            raise ConfigError(f"{origin} holds more than {MAX_VALUES:,} values.")
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return str(value) if isinstance(value, Path) else value

    return copy(value, 0)


def parse_yaml(text: str | bytes, origin: str, as_text: bool = False) -> Any:
    try:
        return plain_copy(yaml.load(text, _TextLoader if as_text else _Loader), origin)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{place} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{origin} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin} cannot be used: {error}.") from None


def read_yaml(path: Path, as_text: bool = False) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes for a YAML file.")
    return parse_yaml(data, str(path), as_text)
