"""Tells which kind of dataset a folder holds, from the names in it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from prefetch.errors import ConfigError
from prefetch.workers.sources.file_names import is_image

Sources = dict[str, dict[str, Any]]  # by the name of the stream

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}
_MASK_FOLDERS = ("masks", "annotations", "labels", "ann_dir")


def _entries(folder: Path) -> list[Path]:
    return (
        sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__"))) if folder.is_dir() else []
    )


def _has_images(folder: Path) -> bool:
    return any(is_image(name) for _, _, names in islice(os.walk(folder, followlinks=True), 50) for name in names)


def _by_split(candidates: list[Path], name_of: Callable[[Path], str]) -> dict[str, Path]:
    """The candidates whose names hold a split's, or else the first one for training."""
    found: dict[str, Path] = {}
    for stream, words in _SPLITS.items():
        matches = [path for word in words for path in candidates if word in name_of(path).lower()]
        found |= {stream: matches[0]} if matches else {}
    return found if "train" in found else dict(zip(["train"], candidates, strict=False))


def _splits_in(folder: Path) -> dict[str, Path]:
    named = [
        path for path in _entries(folder) if path.name.lower() in (*_SPLITS["train"], *_SPLITS["val"]) and path.is_dir()
    ]
    return _by_split(named or [folder], lambda path: path.name * (path != folder))


def _yolo(folder: Path) -> Sources:
    files = [file for file in _entries(folder) if file.suffix in (".yaml", ".yml") and b"names" in file.read_bytes()]
    if files := files or [file for file in (folder / "classes.txt", folder / "obj.names") if file.exists()]:
        has_val = files[0].suffix != ".txt" or any((folder / at / "val").exists() for at in ("", "images"))
        return {split: {"type": "yolo", "path": files[0], "split": split} for split in list(_SPLITS)[: 1 + has_val]}
    return {}


def _coco(folder: Path) -> Sources:
    def is_coco(file: Path) -> bool:
        with file.open("rb") as text:
            return b'"images"' in text.read(1 << 20) or file.name.startswith("instances")

    files = [file for file in sorted([*folder.glob("*.json"), *folder.glob("*/*.json")])[:50] if is_coco(file)]
    files = [file for file in files if file.name.startswith("instances")] or files
    sources = {}
    for stream, file in _by_split(files, lambda file: str(file.relative_to(folder))).items():
        split = file.stem.rpartition("_")[2]
        places = [
            folder / split,
            folder / "images" / split,
            file.parent / "images",
            folder / "images",
            file.parent / "data",
        ]
        images = next(
            (place for place in places if place.is_dir()), file.parent if _has_images(file.parent) else folder
        )
        sources[stream] = {"type": "coco", "images": images, "annotations": file}
    return sources


def _voc(folder: Path) -> Sources:
    def has_xml(place: Path) -> bool:
        return any(any(at.glob("*.xml")) for at in (place, place / "Annotations", place / "annotations"))

    if (folder / "ImageSets/Main/train.txt").exists():
        splits = [split for split in _SPLITS if (folder / f"ImageSets/Main/{split}.txt").exists()]
        return {split: {"type": "voc", "path": folder, "split": split} for split in splits}
    return {stream: {"type": "voc", "path": place} for stream, place in _splits_in(folder).items() if has_xml(place)}


def _segmentation(folder: Path) -> Sources:
    sources = {}
    layouts = [(stream, place, Path()) for stream, place in _splits_in(folder).items()]  # train/images
    layouts += [
        (stream, folder, place.relative_to(folder / "images"))
        for stream, place in _splits_in(folder / "images").items()
    ]
    for stream, top, below in layouts:
        masks = [top / name / below for name in _MASK_FOLDERS if _has_images(top / name / below)]
        if masks and (top / "images").is_dir():
            sources[stream] = {"type": "folder", "path": top / "images" / below, "maps": {"mask": {"path": masks[0]}}}
    return sources


def _cifar(folder: Path) -> Sources:
    found = [path for path in _entries(folder) if path.name.startswith("cifar-10")]
    found = found or [folder] * any(folder.glob("data_batch_1*"))
    return {
        stream: {"type": "cifar", "path": found[0], "split": split}
        for stream, split in (("train", "train"), ("val", "test"))
        if found
    }


def _mnist(folder: Path) -> Sources:
    files = _by_split(sorted(folder.glob("*images?idx3*")), lambda file: file.name.replace("t10k", "test"))
    return {
        stream: {
            "type": "mnist",
            "images": file,
            "labels": file.with_name(file.name.replace("images", "labels").replace("idx3", "idx1")),
        }
        for stream, file in files.items()
    }


def _packed(folder: Path) -> Sources:
    """Tar shards, or Hugging Face's Parquet and Arrow files with their usual columns."""
    table = {"type": "table", "label": "label"}
    for suffix, keys in {".tar": {"type": "tar"}, ".tgz": {"type": "tar"}, ".parquet": table, ".arrow": table}.items():
        files = sorted([*folder.glob(f"*{suffix}"), *folder.glob(f"*/*{suffix}")])
        firsts = _by_split(files, lambda file: str(file.relative_to(folder)))
        # The shards of a split differ only in their numbers.
        patterns = {name: file.parent / re.sub(r"\d+", "*", file.name) for name, file in firsts.items()}
        if patterns:
            return {name: {**keys, "path": pattern} for name, pattern in patterns.items()}
    return {}


def _classes(folder: Path) -> Sources:
    return {
        stream: {"type": "folder", "path": place} for stream, place in _splits_in(folder).items() if _has_images(place)
    }


def _candidates(folder: Path) -> Iterator[tuple[str, Sources]]:
    for preset, read in (
        ("yolo", _yolo),
        ("detection", _coco),
        ("detection", _voc),
        ("segmentation", _segmentation),
        ("cifar", _cifar),
        ("mnist", _mnist),
        ("classification", _classes),
        ("classification", _packed),
    ):
        with suppress(OSError):
            yield preset, read(folder)


def recognised(folder: Path) -> tuple[str, Sources]:
    """The preset that suits the dataset, and its sources."""
    for preset, sources in _candidates(folder):
        if "train" in sources:
            return preset, sources
    raise ConfigError(
        f"{folder} holds no dataset of a known layout: YOLO, COCO, VOC, images with masks, CIFAR, MNIST, tars, "
        "Parquet, or a subfolder for each class. `prefetchd init` lists configs to start from."
    )
