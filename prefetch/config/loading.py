"""A whole config: read, overridden, checked, and with absolute paths.

Sources and transforms declare their own settings, so this is the one core module that imports from `workers`.
Those declarations load no OpenCV, h5py or user code.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from prefetch.config.sections import CacheSettings, Output, Runtime
from prefetch.config.validation import choose_stream, convert, suggestion
from prefetch.config.yamlfile import parse_yaml, plain_copy, read_yaml
from prefetch.errors import ConfigError
from prefetch.sampling.identity_orders import Identity, Pairs, Triplets
from prefetch.sampling.orders import RepeatFactor, Sequential, Shuffle
from prefetch.sampling.plan import Tail
from prefetch.system.inputs import digest, stamp
from prefetch.system.settings import Natural, Seed, Settings, stated
from prefetch.system.user_code import UserCode
from prefetch.version import VERSION
from prefetch.workers.sources import AnySource, PythonSource
from prefetch.workers.transforms import AnyTransform, check_chain

FORMAT = 1
OVERRIDES_VARIABLE = "PREFETCH_OVERRIDES"  # how `prefetchd run` hands its --set to the trainers


class Stream(Settings, frozen=True):
    source: AnySource
    batch_size: Annotated[int, Meta(ge=1, le=1 << 20)]
    seed: Seed = 0
    order: Sequential | Shuffle | RepeatFactor | Identity | Pairs | Triplets = Sequential()
    tail: Tail | None = None
    on_error: Literal["fail", "substitute"] = "fail"
    error_budget: Natural = 100  # distinct bad samples that a Loader accepts stand-ins for
    transforms: tuple[AnyTransform, ...] = ()
    output: Output = Output()
    cache: CacheSettings | None = None

    def __post_init__(self) -> None:
        if self.on_error == "substitute" and self.resolved_tail in ("short", "pad"):
            raise ValueError(
                f"on_error: substitute would score a stand-in under tail: {self.resolved_tail}, which is for "
                "evaluation. Use on_error: fail, or tail: drop or wrap"
            )
        if isinstance(self.source, PythonSource) and (self.transforms or self.output != Output() or self.tail == "pad"):
            raise ValueError("a python source takes no transforms, output or tail: pad. Its own code does that work")
        check_chain(self.transforms)

    @property
    def resolved_tail(self) -> Tail:
        return self.tail or ("short" if isinstance(self.order, Sequential) else "drop")

    def user_code(self) -> list[UserCode]:
        return [code for part in (self.source, *self.transforms) for code in part.user_code()]

    def whereabouts(self) -> list[object]:
        """What tells two streams with equal settings apart, as far as that is known without an index."""
        try:
            paths = [*self.source.files(), *(file for code in self.user_code() for file in code.files())]
        except (OSError, ConfigError):  # building the index reports it
            return []
        return [[(path, stamp(path)) for path in paths], self.user_code() and (os.getcwd(), sys.prefix)]

    def portable(self) -> dict[str, Any]:
        """The settings that decide the bytes, by dotted key. Paths are left out, so that the data may move."""
        settings = stated(self) | {"tail": self.resolved_tail}
        return {
            key: value
            for key, value in _flatten(settings, "").items()
            if key.split(".")[0] not in ("cache", "on_error", "error_budget")
            and not (isinstance(value, str) and os.path.isabs(value))
        }


class _File(Settings, frozen=True):
    streams: Annotated[dict[str, Any], Meta(min_length=1)]
    format: int = FORMAT
    name: str | None = None
    runtime: Runtime = Runtime()
    reference: str | msgspec.UnsetType | None = msgspec.UNSET


class Config(Settings, frozen=True):
    name: str
    runtime: Runtime
    reference: str | None
    streams: dict[str, Stream]

    def stream_name(self, name: str | None) -> str:
        return choose_stream(name, list(self.streams))

    def key(self) -> str:
        """Differs for configs that may not share a daemon. For the rest, the inputs of its index decide."""
        streams = {name: msgspec.structs.replace(s, tail=s.resolved_tail) for name, s in self.streams.items()}
        return digest(
            VERSION, _libraries(), self.reference, streams, [s.whereabouts() for _, s in sorted(self.streams.items())]
        )


ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config


@cache
def _libraries() -> list[str]:
    """The versions that decide how pixels are rounded."""
    from importlib import metadata  # slow to import, and only trainers need it

    names = [
        "numpy",
        "pillow",
        *(f"opencv{kind}-python{form}" for kind in ("", "-contrib") for form in ("", "-headless")),
    ]
    return [found.version for name in names for found in islice(metadata.distributions(name=name), 1)]


def _flatten(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict | list | tuple):
        return {where: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in _flatten(item, f"{where}.{name}".lstrip(".")).items()}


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
    """Paths are relative to the file or, for a dict, to the working folder."""
    if isinstance(config, Config):
        return config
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

    file = convert(data, _File, "", base)
    streams = {
        key: convert(_with_folders(value), Stream, f"streams.{key}", base) for key, value in file.streams.items()
    }
    reference = next(iter(streams)) if file.reference is msgspec.UNSET else file.reference
    if reference is not None and reference not in streams:
        raise ConfigError(f"reference is {reference!r}, which is no stream. {suggestion(reference, streams)}")
    return Config(file.name or name, file.runtime, reference, streams)


def _with_folders(stream: Any) -> Any:
    """Has `python` sources and transforms import from the config's folder, unless they name another."""
    if isinstance(stream, dict):
        transforms = stream.get("transforms")
        for part in [stream.get("source"), *(transforms if isinstance(transforms, list) else [])]:
            if isinstance(part, dict) and part.get("type") == "python":
                part.setdefault("path", ".")
    return stream
