"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from prefetch.config.loading import load_config
from prefetch.config.streams import Config

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as streams.train.batch_size=32."),
]
Name = Annotated[str, typer.Argument(help="The daemon's name or process id.", show_default=False)]
OneStream = Annotated[str | None, typer.Option("--stream", help="By default the first.")]
EveryStream = Annotated[str | None, typer.Option("--stream", help="By default all.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StepMs = Annotated[float, typer.Option(min=0, help="Simulate a trainer whose step takes this long.")]
Ranks = Annotated[int, typer.Option(min=1, help="How many ranks share each batch.")]


def load_alone(file: Path, overrides: list[str] | None, **runtime: Any) -> Config:
    """The config for a command that may run beside training: it opens no port, and waits for no other job."""
    config = load_config(file, overrides or ())
    alone = msgspec.structs.replace(config.runtime, share=1, metrics=None, remote=None, **runtime)
    return msgspec.structs.replace(config, runtime=alone)
