"""Finds image files, and matches the names in annotations with them."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from prefetch.errors import ConfigError
from prefetch.workers.index.scan_log import ScanLog, folded
from prefetch.workers.index.table import on_disk

IMAGE_SUFFIXES = (
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pbm", "pnm", "jp2",
    "j2k", "avif", "heic", "heif", "dcm", "dicom",
)  # fmt: skip
VIDEO_SUFFIXES = (
    "mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ts", "mts", "m2ts", "flv", "wmv", "ogv", "3gp", "mxf",
    "y4m",
)  # fmt: skip


def is_image(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_SUFFIXES


def is_video(name: str) -> bool:
    return name.rpartition(".")[2].lower() in VIDEO_SUFFIXES


def image_test(names: Iterable[str]) -> Callable[[str], bool]:
    """Among these files. Beside other images, .npy files are a trainer's cache or hold something else."""
    return is_image if any(map(is_image, names)) else lambda name: name.lower().endswith(".npy")


def stem_of(name: str) -> str:
    return os.path.splitext(name)[0]


class ByStem:
    """Files by their relative path without its suffix or, where that leaves no doubt, by a looser form of it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = {stem_of(name): name for name in names}
        self._folded = {folded(stem): name for stem, name in self.exact.items()}
        counts = Counter(map(os.path.basename, self._folded))
        self._bare = {bare: name for stem, name in self._folded.items() if counts[bare := os.path.basename(stem)] == 1}

    def get(self, stem: str) -> str | None:
        name = self.exact.get(stem) or self._folded.get(folded(stem))
        bare = self._bare.get(folded(os.path.basename(stem)))
        # day1/a is never matched with day2/a.
        return name or (bare if bare and not ("/" in stem and "/" in bare) else None)


def images_under(folder: Path, scan_log: ScanLog, companions: tuple[str, ...] = ()) -> list[str]:
    """Relative paths, sorted. `companions` are the suffixes of other files that belong there."""
    names, found = [], list(scan_log.files_under(folder))
    counts_as_image = image_test(found)
    for name in found:
        if counts_as_image(name):
            names.append(name)
        elif not name.lower().endswith(companions):
            scan_log.warn("files that are no images of a known kind, skipped", f"{folder}/{name}")
    if not names and any(map(is_video, found)):
        raise ConfigError(f"{folder} holds videos and no images. To read clips, set video: {{frames: 16}} on a folder.")
    return names


def folder_cuts(folder: str) -> list[int]:
    """Where a name in `folder` starts after cutting none of its leading folders, then one, and so on up to all."""
    return [0, *(place + 1 for place, letter in enumerate(f"{folder}/") if letter == "/" and folder)]


def found_under(root: Path, names: list[str], scan_log: ScanLog) -> list[str]:
    """Tools write the folders of the labeller's machine. If no file is found, leading folders are cut."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[os.path.dirname(name)].append(name)
    cuts = {}
    for folder, folder_names in by_folder.items():
        scan_log.recorder.progress()
        starts = folder_cuts(folder)
        found = (
            start for start in starts if any(scan_log.exists(on_disk(root, name[start:])) for name in folder_names[:8])
        )
        cuts[folder] = next(found, None)
    if 0 in cuts.values():  # the names fit this root, so the others are missing, and no other file may take their place
        return names
    shorter = [name[cuts[os.path.dirname(name)] :] for name in names]
    owners: dict[str, str] = {}
    for name, short in zip(names, shorter, strict=True):
        if short != name:
            scan_log.count("images that were found without their leading folders", f"{name} as {root}/{short}")
        if owners.setdefault(short, name) != name:
            raise ConfigError(f"{owners[short]} and {name} are not both under {root}, and {short} could be either.")
    return shorter


def clean_path(text: str) -> str:
    path = text.replace("\\", "/")
    while path.startswith("./"):
        path = path[2:]
    return path
