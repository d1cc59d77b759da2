"""The config's JSON Schema, for completion in editors."""

from pathlib import Path
from typing import Any

import msgspec

from prefetch.commands.screen import say_json
from prefetch.config.parts import SourcePart, TransformPart, built_in
from prefetch.config.streams import Config


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def _custom(kind: type) -> dict[str, Any]:
    if kind is Path:
        return {"type": ["string", "integer"]}
    return _reference(kind.__name__)


def schema() -> None:
    """Print the config's JSON Schema, for completion in editors."""
    parts = {kind.__name__: list(built_in(kind).values()) for kind in (SourcePart, TransformPart)}
    classes = [Config, *(cls for types in parts.values() for cls in types)]
    _, definitions = msgspec.json.schema_components(classes, schema_hook=_custom)
    users_class = {"type": "object", "properties": {"type": {"type": "string", "pattern": ":"}}, "required": ["type"]}
    for name, types in parts.items():
        definitions[name] = {"anyOf": [*(_reference(cls.__name__) for cls in types), users_class]}
    definitions["Pickled"] = {"not": {}}  # only Python can give an object
    say_json(
        {"$schema": "https://json-schema.org/draft/2020-12/schema", **definitions.pop("Config"), "$defs": definitions}
    )
