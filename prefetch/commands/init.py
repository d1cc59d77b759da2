"""The ready-made configs."""

from contextlib import closing
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from prefetch.commands.recognise import Sources, recognised
from prefetch.commands.screen import complain, say
from prefetch.config.loading import load_config
from prefetch.config.validation import suggestion
from prefetch.config.yamlfile import plain_copy
from prefetch.errors import ConfigError
from prefetch.trainer.feed import open_feed


def _fitted(preset: str, sources: Sources) -> str:
    """The preset with these sources. Each is listed once, so that the config is known to work."""
    streams, usable = yaml.safe_load(preset)["streams"], dict[str, Any]()
    for name, source in plain_copy(sources, "The sources").items():
        stream = streams.get(name, streams["train"]) | {"source": source}
        trial = {"runtime": {"workers": 0}, "streams": usable | {name: {"source": source, "batch_size": 1}}}
        try:
            with closing(open_feed(load_config(trial), name)) as feed:
                largest = 1 << feed.info.samples.bit_length() - 1
        except ConfigError as error:
            if name == "train":
                raise
            complain(f"Warning: the config has no {name} stream, because of {error.message}")
        else:
            usable[name] = plain_copy(stream | {"batch_size": min(stream["batch_size"], largest)}, "The stream")
    text = yaml.safe_dump({"streams": usable}, sort_keys=False, default_flow_style=None, width=120)
    return f"{preset.splitlines()[0]}\n{text.rstrip()}"


def init(
    preset: Annotated[
        str | None, typer.Argument(metavar="[PRESET or FOLDER]", help="Leave it out to list the presets.")
    ] = None,
) -> None:
    """Print a config: a preset, or one for the dataset in a folder."""
    files = resources.files("prefetch.presets").iterdir()
    presets = {file.name.removesuffix(".yaml"): file.read_text() for file in files if file.name.endswith(".yaml")}
    if preset is None:
        for name, text in sorted(presets.items()):
            say(f"{name:<16}{text.splitlines()[0].removeprefix('# ')}")
    elif preset in presets:
        say(*presets[preset].rstrip().split("\n"))
    elif Path(preset).is_dir():
        name, sources = recognised(Path(preset).absolute())
        say(*_fitted(presets[name], sources).split("\n"))
        complain(
            f"Found a {sources['train']['type']} dataset. Save this as a .yaml file, and run `prefetchd check` on it."
        )
    else:
        raise ConfigError(f"There is no preset or folder {preset!r}. {suggestion(preset, presets)}")
