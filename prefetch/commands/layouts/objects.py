"""Layouts for detection: YOLO, DOTA, COCO and VOC."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from prefetch.commands.layouts.evidence import Download, Finding, Sources, bare_stem, by_stream, grouped, listed, spread
from prefetch.commands.layouts.pictures import tiles_for
from prefetch.config.yamlfile import read_yaml
from prefetch.workers.sources.dota import OBJECT_LINE
from prefetch.workers.sources.yolo_labels import CLASS_LISTS

_YOLO_LINE = re.compile(r"\d+(\.0*)?(\s+[-+]?[012]?(\.\d*)?(e-\d+)?(?!\S)){4,}\s*")
_LARGE = 2048  # pixels a side, above which aerial images are cut into tiles


def _label_lines(download: Download, below: str = "") -> dict[str, list[str]]:
    """The lines of some text files that are named after images."""
    texts = [name for name in download.ending_in(".txt") if name.startswith(below)]
    paired = spread([name for name in texts if download.images_named(bare_stem(name))], 64)
    return {name: list(filter(str.strip, download.start_of(name).splitlines()))[:100] for name in paired}


def _yolo_rows(files: dict[str, list[str]]) -> list[list[float]]:
    """The numbers after the class, if nearly all lines are YOLO's."""
    lines = [line.strip() for lines in files.values() for line in lines]
    rows = [list(map(float, line.split()[1:])) for line in lines if _YOLO_LINE.fullmatch(line)]
    return rows if len(rows) >= 0.9 * len(lines) else []


def _are_oriented_boxes(rows: list[list[float]]) -> bool:
    """In shares of the size, a rectangle is still a parallelogram. Those at the image's edge may have been clipped."""
    if any(len(row) != 8 for row in rows):
        return False
    corners = np.reshape(rows, (-1, 4, 2))
    skew = abs(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]).max(axis=1)
    return bool((skew < 0.2 * np.ptp(corners, axis=1).max(axis=1)).mean() > 0.6)


def _yolo_finding(download: Download, key_file: str, description: dict[str, Any], rows: list[list[float]]) -> Finding:
    """`key_file` names the classes, or is the dataset's folder with a slash."""
    home, remarks = download.folder / posixpath.dirname(key_file), []
    unusable: tuple[str, ...] = ()
    if "kpt_shape" in description:
        preset, kind, targets = "yolo_pose", "keypoints", ["boxes", "keypoints"]
        if not (description.get("flip_idx") or description.get("kpt_names")):
            remarks.append("It has no flip_idx to pair left and right keypoints, so the config does not flip.")
            unusable = ("flip",)
    elif rows and _are_oriented_boxes(rows):
        preset, kind, targets = "yolo_obb", "oriented boxes", ["boxes", "corners"]
    elif rows and all(len(row) >= 6 and len(row) % 2 == 0 and max(row) < 2 for row in rows):
        preset, kind, targets = "yolo_masks", "polygons", ["boxes", "masks"]
    else:
        preset, kind, targets = "yolo", "boxes", ["boxes"]

    def has(split: str) -> bool:
        places = f"images/{split}", f"{split}/images", f"{split}.txt", split
        return bool(description.get(split)) if description else any((home / place).exists() for place in places)

    splits = dict(zip(("train", "val"), ["train", *filter(has, ("val", "valid", "test"))], strict=False))
    if description and description.get(splits.get("val", "")) == description.get("train"):
        remarks.append(f"{key_file} validates on the images that it trains on.")
    path = download.folder / key_file
    sources = {
        name: {"type": "yolo", "path": path, "split": split, "targets": targets} for name, split in splits.items()
    }
    names = f"{key_file} for their classes" if path.is_file() else "no names for their classes, so those are numbered"
    return Finding(preset, sources, f"YOLO labels with {kind}, and {names}", key_file, remarks, unusable)


def yolo(download: Download) -> Iterator[Finding]:
    described = False
    for name in download.ending_in(".yaml", ".yml")[:20]:
        if re.search(r"(?im)(^|[{,] *)[\"']?train[\"']?\s*:", download.start_of(name)):
            description = read_yaml(download.folder / name, as_text=True)
            rows = _yolo_rows(_label_lines(download, posixpath.dirname(name)))
            if isinstance(description, dict) and (
                description.keys() & {"names", "nc"} or (rows and "val" in description)
            ):
                described = True
                given = {key.lower(): value for key, value in description.items() if value not in ("", "~", "null")}
                yield _yolo_finding(download, name, given, rows)
    files = _label_lines(download)
    if not described and (rows := _yolo_rows(files)):
        first = next(name for name, lines in files.items() if lines)
        home = re.sub(r"(?i)((^|/)(train|val|valid|test|labels|images))*$", "", posixpath.dirname(first))
        lists = [name for name in download.ending_in(*CLASS_LISTS) if f"{home}/".startswith(posixpath.dirname(name))]
        yield _yolo_finding(download, lists[-1] if lists else f"{home}/".lstrip("/"), {}, rows)


def dota(download: Download) -> Iterator[Finding]:
    def is_dota(lines: list[str]) -> bool:
        matches = [OBJECT_LINE.fullmatch(line.strip()) for line in lines]
        return any(match and match[2][0].isalpha() for match in matches)

    folders = grouped([name for name, lines in _label_lines(download).items() if is_dota(lines)], posixpath.dirname)
    sources, remarks = {}, []
    for stream, (folder, *others) in by_stream(folders, str).items():
        root = download.root_of(list(map(bare_stem, folders[folder])), folders[folder][0]) or ""
        sources[stream] = {"type": "dota", "images": download.folder / root, "annotations": download.folder / folder}
        remarks += [f"For {stream} it uses {folder}. Other annotations are in {listed(others)}."] * bool(others)
    if sources:
        texts = [name for names in folders.values() for name in names]
        images = [download.folder / download.images_named(bare_stem(name))[0] for name in spread(texts, 8)]
        if tiles := tiles_for(images, _LARGE):
            sources = {name: source | tiles for name, source in sources.items()}
            remarks.append("The images are large, so they are cut into tiles.")
        yield Finding("yolo_obb", sources, f"DOTA's oriented boxes, such as {texts[0]}", texts[0], remarks)


def coco(download: Download) -> Iterator[Finding]:
    def text_of(name: str) -> str:
        """Its two ends, since the images may come before the annotations or after them."""
        with (download.folder / name).open("rb") as file:
            start = file.read(1 << 20)
            file.seek(max(file.seek(0, 2) - (1 << 20), len(start)))
            return (start + file.read()).decode(errors="replace")

    # Tools that write a file for each image would crowd out the others.
    names = [name for name in download.ending_in(".json") if not download.images_named(bare_stem(name))]
    texts = {name: text_of(name) for name in sorted(names, key=lambda name: name.count("/"))[:50]}
    texts = {
        name: text for name, text in texts.items() if '"images"' in text and re.search('"(file_name|coco_url)"', text)
    }
    panoptic = [name for name, text in texts.items() if '"segments_info"' in text]
    usable = [name for name, text in texts.items() if name not in panoptic and '"category_id"' in text]
    if panoptic and not usable:
        doubt = f"{panoptic[0]} is a COCO panoptic file, which cannot be read. Download the instances files too."
        yield Finding("detection", {}, "COCO panoptic annotations", panoptic[0], doubt=doubt)
    with_keypoints = [name for name in usable if re.search(r'"keypoints"\s*:\s*\[\s*\d', texts[name])]
    for files, preset, targets in (
        ([name for name in usable if name not in with_keypoints], "detection", {}),
        (with_keypoints, "yolo_pose", {"targets": ["boxes", "keypoints"]}),
    ):
        sources, remarks = {}, []
        files.sort(key=lambda name: (name.count("/"), "instances" not in name))
        for stream, (name, *others) in by_stream(files, str).items():
            references = re.findall(
                r'"file_name"\s*:\s*"([^"]*)"', texts[name].replace("\\/", "/").replace("\\\\", "/")
            )
            references = references or re.findall(r'"coco_url"\s*:\s*"[^"]*/([^"/]*/[^"/]*)"', texts[name])
            if (root := download.root_of(spread(references, 32), name)) is not None:
                images, file = download.folder / root, download.folder / name
                sources[stream] = {"type": "coco", "images": images, "annotations": file, **targets}
                remarks += [f"For {stream} it uses {name}. Other COCO files are {listed(others)}."] * bool(others)
        if files:
            doubt = "" if "train" in sources else f"The images that {files[0]} names are not in the folder."
            evidence = f"COCO annotations{' with keypoints' * bool(targets)} in {files[0]}"
            has_sides = not targets or re.search(r"(?i)left|\"l_", texts[files[0]])
            remarks += ["No names pair left and right keypoints, so the config does not flip."] * (not has_sides)
            yield Finding(preset, sources, evidence, files[0], remarks, () if has_sides else ("flip",), doubt)


def voc_lists(download: Download, home: str, kind: str) -> dict[str, str]:
    """The splits that ImageSets has of this kind, by stream."""
    lists = download.folder / home / "ImageSets" / kind
    present = [split for split in ("train", "trainval", "val", "test") if (lists / f"{split}.txt").is_file()]
    if not present or "train" not in present[0]:
        return {}
    others = [split for split in present[1:] if split not in present[0] and split != "trainval"]
    return dict(zip(("train", "val"), [present[0], *others], strict=False))


def voc(download: Download) -> Iterator[Finding]:
    paired = [name for name in download.ending_in(".xml") if download.images_named(bare_stem(name))]
    homes = grouped(paired, lambda name: re.sub(r"(?i)(^|/)annotations(/.*|)$", "", posixpath.dirname(name)))
    texts = {home: "".join(map(download.start_of, spread(names, 8))) for home, names in homes.items()}
    sources, remarks = Sources(), []
    is_oriented = any("<robndbox" in text for text in texts.values())
    targets = {"targets": ["boxes", "corners"]} if is_oriented else {}
    chosen = by_stream([home for home, text in texts.items() if "<annotation" in text.lower()], str)
    for stream, (home, *others) in chosen.items():
        source = {"type": "voc", "path": download.folder / home, **targets}
        splits = voc_lists(download, home, "Main") if len(chosen) == 1 else {}
        sources |= {name: source | {"split": split} for name, split in splits.items()} or {stream: source}
        remarks += [
            f"For {stream} it uses {home or 'the top folder'}. Other XML files are in {listed(others)}."
        ] * bool(others)
    if sources:
        first = homes[chosen["train"][0]][0]
        evidence = f"Pascal VOC's XML files, such as {first}"
        yield Finding("yolo_obb" if is_oriented else "detection", sources, evidence, first, remarks)
