"""The ready-made configs."""

from importlib import resources
from typing import Annotated

import typer

from prefetch.commands.screen import say
from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError


def init(preset: Annotated[str | None, typer.Argument(help="Leave it out to list the presets.")] = None) -> None:
    """Print a config to start from."""
    files = resources.files("prefetch.presets").iterdir()
    presets = {file.name.removesuffix(".yaml"): file.read_text() for file in files if file.name.endswith(".yaml")}
    if preset is None:
        for name, text in sorted(presets.items()):
            say(f"{name:<16}{text.splitlines()[0].removeprefix('# ')}")
    elif preset in presets:
        say(presets[preset].rstrip())
    else:
        raise ConfigError(f"There is no preset {preset!r}. {suggestion(preset, presets)}")
