"""Tells which kind of dataset a folder holds. A new kind is one function in `layouts`, and its name here."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from prefetch.commands.layouts import classes, maps, objects, tables, videos
from prefetch.commands.layouts.evidence import Download, Finding, listed
from prefetch.errors import ConfigError

# Of two findings that lie equally near the top, the earlier one is preferred.
_LAYOUTS: tuple[Callable[[Download], Iterator[Finding]], ...] = (
    objects.yolo,
    objects.coco,
    objects.voc,
    objects.dota,
    classes.cifar,
    classes.mnist,
    tables.tables,
    maps.images_with_maps,
    classes.lists,
)


def _findings(download: Download) -> tuple[list[Finding], list[Finding]]:
    """Those that annotations show, the likeliest first, and then those that need none."""
    if videos.are_mostly_videos(download):
        return [], list(videos.videos(download))
    found: list[Finding] = []
    for layout in _LAYOUTS:
        try:
            found += layout(download)
        except ConfigError as error:
            found.append(Finding("", {}, "a file that cannot be read", "", doubt=error.message))

    def rank(finding: Finding) -> tuple[bool, bool, int]:
        has_targets = finding.preset != "classification" or "label" in finding.sources.get("train", {})
        return not finding.sources, not has_targets, max(finding.key_file.count("/"), 1)

    # An archive beside images is usually the one that they came from.
    plain = [*classes.class_folders(download), *tables.tars(download)]
    return sorted(found, key=rank), plain[:: 1 if len(download.images) > 9 else -1]


def recognised(folder: Path, suits: Callable[[Finding], bool] | None = None) -> Finding:
    """The likeliest way to read a folder, among those that `suits` accepts. Its remarks name the other ways."""
    annotated, plain = _findings(download := Download(folder))
    if not annotated and not plain:
        raise ConfigError(
            f"{folder} holds no dataset of a known layout: YOLO, COCO, VOC, DOTA, images with maps, tables, tars, "
            "CIFAR, MNIST, videos, or a subfolder for each class. `prefetchd init` lists configs to start from."
        )
    if suits:  # the user has said what it is, so files that nothing explains are no reason to stop
        fitting = list(filter(suits, [*annotated, *(replace(finding, doubt="") for finding in plain)]))
        fitting = fitting or [replace(one, doubt="") for one in videos.videos(download) if suits(one)]
        if not fitting:
            choices = listed(f"{one.evidence} (the preset {one.preset})" for one in annotated or plain)
            raise ConfigError(f"That preset does not suit {folder}, which holds {choices}.")
    best = fitting[0] if suits else (annotated or plain)[0]
    if best.doubt:
        raise ConfigError(f"It is not clear how to read {folder}. {best.doubt}")
    others = [
        f"It also holds {one.evidence}."
        + f" For those, run `prefetchd init {one.preset}` on it." * (one.preset != best.preset)
        for one in annotated
        if one is not best and one.sources
    ]
    return replace(best, remarks=[*best.remarks, *others])
