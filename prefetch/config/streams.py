"""Streams, and the config that holds them. Each key of a YAML config is an argument here."""

import os
import sys
from functools import cache
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from prefetch.config.parts import AnySource, TransformPart, Transforms
from prefetch.config.sections import Cache, Output, Runtime
from prefetch.config.validation import choose_stream
from prefetch.errors import ConfigError
from prefetch.sampling.identity_orders import Identity, Pairs, Triplets
from prefetch.sampling.orders import RepeatFactor, Sequential, Shuffle, Weighted
from prefetch.sampling.plan import Tail
from prefetch.system.inputs import digest, stamp
from prefetch.system.object_storage import is_url
from prefetch.system.settings import Natural, Seed, Settings, default, stated
from prefetch.system.user_code import UserCode
from prefetch.version import VERSION

FORMAT = 1


class View(Settings, frozen=True):
    """`count` further forms of each sample. Each takes these transforms, with draws of its own."""

    count: Annotated[int, Meta(ge=1, le=256)] = 1
    transforms: Transforms = default(())


class Stream(Settings, frozen=True):
    """A source with its order, transforms and output. `batch_size` counts all ranks together."""

    source: AnySource
    batch_size: Annotated[int, Meta(ge=1, le=1 << 20)]
    seed: Seed = 0
    order: Sequential | Shuffle | RepeatFactor | Weighted | Identity | Pairs | Triplets = Sequential()
    tail: Tail | None = None
    on_error: Literal["fail", "substitute"] = "fail"
    error_budget: Natural = 100  # distinct bad samples that a Loader accepts substitutes for
    transforms: Transforms = default(())
    output: Output = Output()
    cache: Cache | None = None
    views: dict[str, View] = {}  # noqa: RUF012 (msgspec copies it)

    def check(self) -> None:
        """Raises ValueError for settings that do not go together."""
        if self.on_error == "substitute" and self.resolved_tail in ("short", "pad"):
            raise ValueError(
                f"on_error: substitute would score a substitute under tail: {self.resolved_tail}, which is for "
                "evaluation. Use on_error: fail, or tail: drop or wrap"
            )
        is_fixed = any(stated(transform)["type"] == "materialize" for transform in self.transforms)
        if is_fixed and self.cache and self.cache.holds == "encoded":
            raise ValueError("cache.holds: encoded does not go with materialize, whose results the cache holds")
        for place, transform in enumerate(self.transforms):
            transform.check_place(self.transforms[:place], in_view=False)
        for view in self.views.values():
            for place, transform in enumerate(view.transforms):
                transform.check_place([*self.transforms, *view.transforms[:place]], in_view=True)

    def every_transform(self) -> dict[str, TransformPart]:
        """Its own and its views', by their dotted keys."""
        chains = {"": self.transforms} | {f"views.{name}.": view.transforms for name, view in self.views.items()}
        return {f"{at}transforms.{place}": one for at, chain in chains.items() for place, one in enumerate(chain)}

    @property
    def resolved_tail(self) -> Tail:
        return self.tail or ("short" if isinstance(self.order, Sequential) else "drop")

    @property
    def is_for_training(self) -> bool:
        """If so, its samples will be read again. A sequential stream may be for one pass of inference."""
        return not isinstance(self.order, Sequential)

    def user_code(self) -> list[UserCode]:
        return [code for part in (self.source, *self.every_transform().values()) for code in part.user_code()]

    def summary(self) -> str:
        views = [{"type": "views", **self.views}] if self.views else []
        return " -> ".join(_call(stated(part)) for part in (self.source, self.order, *self.transforms, *views))

    def data_identity(self) -> list[object]:
        """What tells two streams with equal settings apart, as far as that is known without an index."""
        try:
            paths = [*self.source.files(), *(file for code in self.user_code() for file in code.files())]
        except (OSError, ConfigError):  # building the index reports it
            return []
        return [
            [(path, stamp(path)) for path in paths if not is_url(path)],
            [*self.views, *getattr(self.source, "sources", ())],  # their order matters
            bool(self.user_code()) and (os.getcwd(), sys.prefix),
        ]

    def portable(self) -> dict[str, Any]:
        """The settings that decide the bytes, by dotted key. Paths and code are left out, so that they may change."""
        settings = stated(self) | {"tail": self.resolved_tail}
        for source in (settings["source"], *settings["source"].get("sources", {}).values()):
            if "part" in source:  # always stated, since a checkpoint without it was cut by class
                source.setdefault("part_by", "name")
        return {
            key: value
            for key, value in _flatten(settings, "").items()
            if key.split(".")[0] not in ("cache", "on_error", "error_budget")
            and not (isinstance(value, str) and (os.path.isabs(value) or (is_url(value) and ".args." not in key)))
        }


class Config(Settings, frozen=True):
    """Named streams that one daemon serves, and how it runs."""

    streams: Annotated[dict[str, Stream], Meta(min_length=1)]
    runtime: Runtime = Runtime()
    name: str = "prefetch"
    reference: str | None = ""  # the stream that fixes class numbers and statistics; by default the first
    format: int = FORMAT

    def stream_name(self, name: str | None) -> str:
        return choose_stream(name, list(self.streams))

    def key(self) -> str:
        """Differs for configs that may not share a daemon. For the rest, the inputs of its index decide."""
        streams = {name: msgspec.structs.replace(s, tail=s.resolved_tail) for name, s in self.streams.items()}
        places = [stream.data_identity() for _, stream in sorted(self.streams.items())]
        return digest(VERSION, _libraries(), self.reference, stated(streams), places)


def _call(value: Any) -> str:
    """Stated settings in short, such as `resize(size=224)`."""
    if isinstance(value, list):
        return f"[{', '.join(map(_call, value))}]"
    if not isinstance(value, dict) or "fingerprint" in value:
        return str(value["name"] if isinstance(value, dict) else value)
    hidden = ("type", "path") if value.get("type") == "python" else ("type",)
    keys = ", ".join(f"{key}={_call(item)}" for key, item in value.items() if key not in hidden)
    return f"{value.get('type', '')}({keys})"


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
    if isinstance(value, dict) and value.keys() == {"name", "fingerprint"}:  # an object
        return {where: value["name"]}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in _flatten(item, f"{where}.{name}".lstrip(".")).items()}
