"""Reads a config from a file, a dict or objects. The result is overridden, checked, and has absolute paths."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from prefetch.config.streams import FORMAT, Config, Stream
from prefetch.config.validation import convert, suggestion
from prefetch.config.yamlfile import parse_yaml, plain_copy, read_yaml
from prefetch.errors import ConfigError

OVERRIDES_VARIABLE = "PREFETCH_OVERRIDES"  # how `prefetchd run` hands its --set to the trainers

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | Stream


def _override(data: Any, assignment: str) -> None:
    dotted, equals, text = assignment.partition("=")
    if not equals:
        raise ConfigError(f"--set {assignment} has no value. Write it like --set streams.train.batch_size=32.")
    *parents, last = dotted.strip().split(".")
    try:
        for key in parents:
            data = data[int(key)] if isinstance(data, list) else data.setdefault(key, {})
        data[int(last) if isinstance(data, list) else last] = parse_yaml(text, f"--set {dotted}")
    except (ValueError, IndexError, TypeError, AttributeError):
        raise ConfigError(f"--set {dotted}: the config has no such place. Lists count from 0.") from None


def load_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Paths are relative to the file or, without one, to the working folder."""
    if isinstance(config, Stream):
        config = {"streams": {"train": config}}
    if isinstance(config, Config):
        config = msgspec.structs.asdict(config)
    if isinstance(config, Mapping):
        data, base, name = plain_copy(config, "The config"), Path.cwd(), "prefetch"
    else:
        path = Path(os.path.abspath(config))
        data, base, name = read_yaml(path), path.parent, path.stem
        overrides = [*json.loads(os.environ.get(OVERRIDES_VARIABLE, "{}")).get(os.path.realpath(path), []), *overrides]
        if not isinstance(data, dict):
            raise ConfigError(f"{path} holds no settings. `prefetchd init detection` prints a config to start from.")
    for assignment in overrides:
        _override(data, assignment)
    if data.get("format", FORMAT) != FORMAT:
        raise ConfigError(
            f"The config has format {data['format']!r}, and this release reads {FORMAT}. Upgrade prefetchd."
        )

    loaded = convert(data | {"name": data.get("name") or name}, Config, "", base)
    for key, stream in loaded.streams.items():
        try:
            stream.check()
        except ValueError as error:
            raise ConfigError(f"streams.{key}: {error}.") from None
    reference = next(iter(loaded.streams)) if loaded.reference == "" else loaded.reference
    if reference is not None and reference not in loaded.streams:
        raise ConfigError(f"reference is {reference!r}, which is no stream. {suggestion(reference, loaded.streams)}")
    return msgspec.structs.replace(loaded, reference=reference)
