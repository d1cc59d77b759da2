"""Finds the file of each map for each image, by the relative name without its suffix."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.paths import joined, normalized
from prefetch.workers.index.scan_log import ScanLog, folded
from prefetch.workers.index.table import Table, text_column, texts
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.file_names import folder_cuts, is_image, stem_of
from prefetch.workers.targets.maps import Map


def is_map(name: str) -> bool:
    return is_image(name) or name.lower().endswith((".npy", ".pfm"))


def with_maps(table: Table, source: BuiltInSource, scan_log: ScanLog) -> Table:
    if source.user_code() and any(settings.path or settings.suffix for settings in source.maps.values()):
        raise ConfigError("maps take no path or suffix here. Your dataset names each file in its Sample's maps.")
    if not source.maps or source.user_code():
        return table
    for name, column in table.maps.items():  # the scan has found those that lie in a column
        if len(blank := table.used()[column[table.used()] == b""]):
            what = f"images without a file for the map {name}, which cannot be loaded"
            scan_log.warn(what, table.describe(blank[0]), len(blank))
    in_folders = {name: settings for name, settings in source.maps.items() if name not in table.maps}
    if not in_folders:
        return table
    for name in (name for name, settings in in_folders.items() if settings.column is not None):
        raise ConfigError(f"maps.{name}.column is for a table or a tar source. Give the maps' folder as path.")
    if table.root is None or table.names is None:
        raise ConfigError("maps need a source whose images are files, or else a column of a table or a tar.")
    images, used = texts(table.names), table.used()
    paths = [normalized(joined(table.root, image)) for image in images]
    found, are_maps = {}, set[str]()
    for name, settings in in_folders.items():
        found[name] = _paired(images, paths, source.map_folder(name), settings, scan_log)
        is_below = str(source.map_folder(name)).startswith(f"{table.root}/")
        are_maps |= {f"{source.map_folder(name)}/{file}" for file in found[name] if settings.suffix or is_below}
    if are_maps & set(paths):  # they lie among the images
        table = replace(table, members=(used := np.array([i for i in used.tolist() if paths[i] not in are_maps], int)))
    for name, files in found.items():
        missing = [paths[index] for index in used.tolist() if not files[index]]
        if missing and len(missing) == len(used):
            wanted = _wanted(os.path.basename(missing[0]), source.maps[name])
            raise ConfigError(
                f"maps.{name}: {source.map_folder(name)} has no file for any image, such as {wanted} for {missing[0]}. "
                "Check path, suffix and image_suffix."
            )
        if missing and source.leaves_out_images_without_maps:
            scan_log.count(f"images without a file for the map {name}, left out", missing[0], len(missing))
            table = replace(table, members=(used := np.array([index for index in used.tolist() if files[index]])))
        elif missing:
            scan_log.warn(f"images without a file for the map {name}, which cannot be loaded", missing[0], len(missing))
    return replace(table, maps=table.maps | {name: text_column(files) for name, files in found.items()})


def _wanted(image: str, settings: Map) -> str:
    return stem_of(image).removesuffix(settings.image_suffix) + settings.suffix


def _paired(images: list[str], paths: list[str], folder: Path, settings: Map, scan_log: ScanLog) -> list[str]:
    """Each image's file within `folder`, or nothing."""
    files: dict[str, list[str]] = defaultdict(list)
    for file in filter(is_map, scan_log.files_under(folder)):
        key = file if is_map(settings.suffix) else stem_of(file)
        for spelling in {key, f"/{folded(key)}"}:
            files[spelling].append(file)
    # A list may name images/train/a.jpg for the map masks/train/a.png, so folders that all images share may be cut.
    shared = os.path.commonprefix(images).rpartition("/")[0]  # noqa: RUF071 (cut to a whole folder)
    for start in folder_cuts(shared):
        paired = []
        for image, path in zip(images, paths, strict=True):
            wanted = _wanted(image[start:], settings)
            paired_files = [
                file for file in files.get(wanted) or files.get(f"/{folded(wanted)}", []) if f"{folder}/{file}" != path
            ]
            if len(paired_files) > 1:
                raise ConfigError(
                    f"{folder} has {paired_files[0]} and {paired_files[1]}, and either could be the map of {path}."
                )
            paired.append(paired_files[0] if paired_files else "")
        if any(paired):
            break
    for file in sorted({file for paired_files in files.values() for file in paired_files} - set(paired)):
        scan_log.count("maps without an image of this stream, skipped", f"{folder}/{file}")
    return paired
