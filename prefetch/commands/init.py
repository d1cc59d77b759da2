"""The ready-made configs, as they are or fitted to a dataset."""

from contextlib import closing
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
import yaml

from prefetch.commands.image_keys import ImageKeys
from prefetch.commands.layouts.evidence import Finding, spread
from prefetch.commands.recognise import recognised
from prefetch.commands.screen import complain, say
from prefetch.config.loading import load_config
from prefetch.config.validation import suggestion
from prefetch.config.yamlfile import plain_copy
from prefetch.errors import ConfigError, PrefetchError, SampleError
from prefetch.ipc.protocol import ShardRequest
from prefetch.trainer.feed import open_feed

Settings = dict[str, Any]

_TRIED = 4  # samples of each stream
_FEWEST_TO_SPLIT = 5
_WITH_OBJECTS = ("coco", "dota", "voc", "yolo")


class _Trial(NamedTuple):
    samples: int
    warnings: list[str]


def _tried(streams: dict[str, Settings], name: str) -> _Trial:
    """Lists one of the streams, and loads a few of its samples through its transforms."""
    plain = {
        key: {
            "source": stream["source"],
            "transforms": stream.get("transforms", []),
            "output": {"channels": stream.get("output", {}).get("channels", "RGB")},
            "batch_size": 1,
        }
        for key, stream in streams.items()
    }
    config = load_config({"runtime": {"workers": 0, "picture_cache_gb": 0}, "streams": plain})
    with closing(open_feed(config, name)) as feed:
        steps, failures = spread(range(feed.info.samples), _TRIED), []
        for step in steps:
            try:
                next(feed.shards([ShardRequest(0, step)]))
            except SampleError as error:
                failures.append(error)
    if 2 * len(failures) > len(steps):
        raise failures[0]
    return _Trial(feed.info.samples, [*feed.info.notes, *(failure.message for failure in failures)])


def _task(source: Settings) -> str:
    if "video" in source:
        return "clips"
    if source.get("maps"):
        return "maps"
    return "objects" if source["type"] in _WITH_OBJECTS or "boxes" in source else "classes"


def _suits(preset: Settings, finding: Finding) -> bool:
    wanted, given = preset["train"]["source"], finding.sources.get("train")
    has_keypoints = ["keypoints" in source.get("targets", ()) for source in (wanted, given or {})]
    return given is not None and _task(wanted) == _task(given) and has_keypoints[0] <= has_keypoints[1]


def _stream(preset: Settings, name: str, source: Settings, finding: Finding, keys: ImageKeys | None) -> Settings:
    """The preset's stream with this source, which keeps what the preset asks of its objects."""
    stream = preset.get(name) or {key: value for key, value in preset["train"].items() if key != "order"}
    if source["type"] in _WITH_OBJECTS and _task(source) == "objects":
        source = {key: value for key, value in source.items() if key != "targets"}
        source |= {key: value for key, value in stream["source"].items() if key in ("targets", "keep_empty")}
    steps = [step for step in stream.get("transforms", ()) if step["type"] not in finding.unusable_transforms]
    stream = stream | {"source": source} | ({"transforms": steps} if steps else {})
    return dict(plain_copy(keys.fitted(stream) if keys else stream, "The stream"))


def _fitted(preset: Settings, finding: Finding) -> dict[str, Settings]:
    """The preset's streams on the dataset. Each has been tried, so that the config is known to work."""
    source = finding.sources["train"]
    if keys := ImageKeys.of(_stream(preset, "train", source, finding, None)["source"]):
        complain(keys.remark)
    trial = _tried({"train": _stream(preset, "train", source, finding, keys)}, "train")
    choices = [finding.sources] if "val" in finding.sources else []
    for rule in [{}, {"part_by": "class"}] if trial.samples >= _FEWEST_TO_SPLIT else []:
        choices.append({"train": source | {"part": [0, 0.8]} | rule, "val": source | {"part": [0.8, 1]} | rule})
    for sources in [*choices, {"train": source}]:
        streams = {name: _stream(preset, name, one, finding, keys) for name, one in sources.items()}
        try:
            trials = {name: trial if one is source else _tried(streams, name) for name, one in sources.items()}
        except PrefetchError as error:
            if sources is finding.sources:
                complain(f"Warning: the dataset's own split for validation is not used, because of {error.message}")
        else:
            break
    if "part" in sources["train"]:
        complain("It has no split for validation, so `part` sets a fifth of it aside.")
    for name, (samples, warnings) in trials.items():
        streams[name]["batch_size"] = min(streams[name]["batch_size"], 1 << samples.bit_length() - 1)
        complain(f"The stream {name} has {samples:,} samples, and a few of them have been loaded.")
        for warning in warnings:
            complain(f"Warning: {warning}")
    return streams


def init(
    preset: Annotated[str | None, typer.Argument(metavar="[PRESET]", help="Leave it out to list the presets.")] = None,
    folder: Annotated[Path | None, typer.Argument(help="A dataset. If it comes alone, it chooses the preset.")] = None,
) -> None:
    """Print a config: a preset, one for the dataset in a folder, or a preset on that dataset."""
    files = resources.files("prefetch.presets").iterdir()
    presets = {file.name.removesuffix(".yaml"): file.read_text() for file in files if file.name.endswith(".yaml")}
    if preset is None:
        for name, text in sorted(presets.items()):
            say(f"{name:<16}{text.splitlines()[0].removeprefix('# ')}")
        return
    if preset in presets and folder is None:
        say(*presets[preset].rstrip().split("\n"))
        return
    if preset in presets and folder:
        finding = recognised(folder.absolute(), partial(_suits, yaml.safe_load(presets[preset])["streams"]))
    elif folder is None and Path(preset).is_dir():
        finding = recognised(Path(preset).absolute())
        preset = finding.preset
    else:
        raise ConfigError(
            f"There is no preset{' or folder' * (folder is None)} {preset!r}. {suggestion(preset, presets)}"
        )
    for line in (f"Found {finding.evidence}.", *finding.remarks):
        complain(line)
    streams = _fitted(yaml.safe_load(presets[preset])["streams"], finding)
    text = yaml.safe_dump({"streams": streams}, sort_keys=False, default_flow_style=None, width=120)
    say(presets[preset].splitlines()[0], *text.rstrip().split("\n"))
    complain("Save this as a .yaml file, and run `prefetchd check` on it.")
