"""Reads every sample, and reports what is wrong or odd."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import typer

from prefetch.commands.options import AsJson, ConfigFile, EveryStream, Overrides, load_alone
from prefetch.commands.screen import console, say, say_json, table
from prefetch.commands.sweep import chosen_streams, sweep
from prefetch.config.streams import Config
from prefetch.shard.contents import widen
from prefetch.trainer.feed import open_feed

_MOST_SHOWN = 20


def check(file: ConfigFile, stream: EveryStream = None, as_json: AsJson = False, overrides: Overrides = None) -> None:
    """Read and transform every sample, and report bad files, what is skipped, class counts and the bands' ranges."""
    config = load_alone(file, overrides)
    contents: dict[str, dict[bytes, str]] = {}
    findings = {name: _findings(config, name, contents) for name in chosen_streams(config, stream)}
    if as_json:
        say_json(findings)
    else:
        for name, found in findings.items():
            _show(name, found)
    raise typer.Exit(int(any(found["errors"] for found in findings.values())))


def _doubts(classes: Counter[str], has_objects: bool, maps: dict[str, dict[str, int]]) -> Iterator[str]:
    """About the set as a whole."""
    if has_objects and not classes:
        yield "There are no boxes at all, so every image is background."
    if len(classes) == 1:
        yield f"There is only one class in use, {next(iter(classes))!r}."
    for name, pixels in maps.items():
        if len(pixels) == 1:
            yield f"Every pixel of the map {name} has the label {next(iter(pixels))}."
        if pixels.keys() == {"0", "255"}:
            yield f"The map {name} holds only 0 and 255. If 255 is a class, set remap: {{255: 1}}."


def _overlaps(stream: str, contents: dict[str, dict[bytes, str]]) -> Iterator[str]:
    stream_contents = contents[stream]
    for other, theirs in contents.items():
        if other != stream and (both := [content for content in stream_contents if content in theirs]):
            first = f"{theirs[both[0]]} and {stream_contents[both[0]]}"
            yield f"Images that are in both {other} and {stream}: {len(both):,} (first: {first})."


def _findings(config: Config, stream: str, contents: dict[str, dict[bytes, str]]) -> dict[str, Any]:
    """`contents` has the hashes of the streams so far, and gains this one's."""
    contents[stream] = {}
    labels: Counter[int] = Counter()
    pixels: Counter[tuple[str, int]] = Counter()
    errors: dict[str, str] = {}
    dropped: dict[str, int] = {}
    bands: dict[int, tuple[float, float]] = {}
    with closing(open_feed(config, stream)) as feed:
        notes = dict.fromkeys(feed.info.notes)
        for shard in sweep(feed, "check"):
            labels += shard.value.labels
            pixels += shard.value.map_pixels
            widen(bands, shard.value.bands)
            errors |= shard.value.errors
            dropped |= shard.value.dropped_boxes
            contents[stream] |= shard.value.contents
            notes |= dict.fromkeys(shard.notes)
    names = dict(enumerate(feed.info.classes))
    classes: Counter[str] = Counter()
    for label, count in sorted(labels.items()):
        classes[str(names.get(label, label))] += count
    maps: dict[str, dict[str, int]] = {}
    for (name, label), count in sorted(pixels.items()):
        maps.setdefault(name, {})[str(label)] = count
    has_objects = bool(getattr(config.streams[stream].source, "targets", ()))
    return {
        "samples": feed.info.samples,
        "errors": errors,
        "dropped_boxes": dropped,
        "warnings": [*notes, *_doubts(classes, has_objects, maps), *_overlaps(stream, contents)],
        "counts": {what: {"count": tally.count, "first": tally.first} for what, tally in feed.info.tallies.items()},
        "classes": classes,
        "maps": maps,
        "bands": [{"band": band, "min": low, "max": high} for band, (low, high) in sorted(bands.items())],
    }


def _show(stream: str, found: dict[str, Any]) -> None:
    errors, dropped = found["errors"], found["dropped_boxes"]
    say(f"{stream}: {found['samples']:,} samples, {len(errors):,} errors, {sum(dropped.values()):,} dropped boxes")
    if found["classes"]:
        console.print(table(["class", "count"], found["classes"].most_common()))
    if found["bands"]:
        ranges = [(one["band"], f"{one['min']:g}", f"{one['max']:g}") for one in found["bands"]]
        console.print(table(["band", "lowest", "highest"], ranges))
    for name, pixels in found["maps"].items():
        rows = [(label, f"{count:,}", f"{count / sum(pixels.values()):.1%}") for label, count in pixels.items()]
        console.print(table([f"label in {name}", "pixels", "share"], rows))
    for lines in (
        [f"{what}: {tally['count']:,} (first: {tally['first']})" for what, tally in found["counts"].items()],
        [f"Warning: {note}" for note in found["warnings"]],
        [f"Warning: {file}: {count} of its boxes are empty or outside it." for file, count in dropped.items()],
        [f"Error: {file}: {why}." for file, why in errors.items()],
    ):
        for line in lines[:_MOST_SHOWN]:
            say(line)
        if len(lines) > _MOST_SHOWN:
            say(f"... and {len(lines) - _MOST_SHOWN:,} more. --json lists them all.")
    say()
