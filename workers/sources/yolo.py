"""YOLO: a data.yaml or a list of classes, and a text file of boxes or polygons for each image."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from prefetch.config.validation import suggestion
from prefetch.config.yamlfile import read_yaml
from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.paths import common_folder, joined, normalized, path_of
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog, folded
from prefetch.workers.index.table import Ragged, Table, id_column, text_column
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.detection import FROM_OUTLINE, NO_OUTLINE, Detection, box_around, with_objects
from prefetch.workers.sources.file_names import clean_path, found_under, images_under, stem_of
from prefetch.workers.sources.text_files import read_lines
from prefetch.workers.sources.yolo_labels import CLASS_LISTS, Found, LabelFiles, classes_in, read_objects
from prefetch.workers.targets.keypoints import mirrored
from prefetch.workers.targets.mask_shapes import polygon_row

_SAME_SPLIT = {"val": "valid", "valid": "val"}
_SPLITS = ("train", "val", "valid", "test")
_NO_YAML = "without a yaml"  # a key of the description
_MOST_CLASSES = 100_000  # that only the label files tell of
_NOTHING = ("", "~", "null", "Null", "NULL")  # YAML's, which is read as text here


def _class_list(folder: Path, split: str) -> Path | None:
    places = ("", "labels", f"labels/{split}", split, f"{split}/labels", "images")
    return next((file for at in places for name in CLASS_LISTS if (file := folder / at / name).is_file()), None)


def _with_visibility(rows: list[list[float]], count: int, numbers: int) -> Array:
    """(objects, K, 3). Without a stated visibility, a keypoint is unlabelled if it is negative or at (0, 0)."""
    keypoints = np.array(rows, np.float32).reshape(-1, count, numbers)
    if numbers == 3:
        return keypoints
    is_labelled = (keypoints >= 0).all(axis=2) & keypoints.any(axis=2)
    return np.dstack([keypoints, np.float32(2) * is_labelled])


class Yolo(Detection, frozen=True, tag="yolo"):
    """A YOLO dataset with boxes, polygons, oriented boxes or keypoints."""

    path: AnyPath  # data.yaml or classes.txt, or the dataset's folder
    split: str = "train"

    @property
    def _file(self) -> Path:
        """The folder itself, if nothing in it names the classes."""
        if not self.path.is_dir():
            return self.path
        usual = self.path / "data.yaml"
        return usual if usual.exists() else _class_list(self.path, self.split) or self.path

    @property
    def _home(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def files(self) -> list[Path]:
        return [] if self._file.is_dir() else [self._file]

    def _description(self, scan_log: ScanLog) -> dict[str, Any]:
        if self._file.is_dir() or self._file.suffix in (".txt", ".names"):
            for folder in (self._home, self._home / "images", self._home / self.split):  # they decide the layout
                if scan_log.is_folder(folder):
                    scan_log.listing(folder)
            return {"names": None if self._file.is_dir() else read_lines(self._file), _NO_YAML: True}
        description = read_yaml(self._file, as_text=True)  # or the classes no and 010 would be False and 8
        if not isinstance(description, dict):
            raise ConfigError(f"{self._file} has no list of class names under `names`.")
        given = {key: value for key, value in description.items() if value not in _NOTHING or key == "kpt_shape"}
        return {folded(str(key)): value for key, value in given.items()} | given

    def _usual_place(self) -> str:
        """Of this split's images, where no data.yaml says."""
        names = [self.split, *_SAME_SPLIT.get(self.split, "").split()]
        places = [place for name in names for place in (f"images/{name}", f"{name}/images", f"{name}.txt", name)]
        has_splits = any((self._home / at / name).is_dir() for at in ("", "images") for name in _SPLITS[1:])
        places += ["images", "Images", "."] if self.split == "train" and not has_splits else []
        if place := next((place for place in places if (self._home / place).exists()), None):
            return place
        raise ConfigError(f"{self._home} has no data.yaml, and none of these for {self.split}: {', '.join(places)}.")

    def _names(self, description: dict[str, Any], scan_log: ScanLog) -> dict[int, str]:
        """By the number that the label files use."""
        names, count = description.get("names"), str(description.get("nc", ""))
        if names is None:
            scan_log.listing(self._home)  # in case a list appears
        if names is None and (file := _class_list(self._home, self.split)):
            scan_log.inputs.add_stamp(file)
            names = read_lines(file)
        if names is None and count.isdecimal() and len(count) < 7:
            names = list(range(int(count)))
        if names is None:
            used = [int(number) for number in self._used_numbers(description, scan_log) if number.isdecimal()]
            names = list(range(min(max(used, default=0) + 1, _MOST_CLASSES)))
        if not isinstance(names, list | dict):
            raise ConfigError(f"{self._file} has no list of class names under `names`.")
        if isinstance(names, list):
            return dict(enumerate(map(str, names)))
        if wrong := [key for key in names if not str(key).isdecimal()]:
            raise ConfigError(f"{self._file}: the keys of `names` must be class numbers, and one is {wrong[0]!r}.")
        return dict(sorted((int(key), str(name)) for key, name in names.items()))

    def _places(self, description: dict[str, Any], scan_log: ScanLog) -> list[Path]:
        """The split's folders and lists."""
        names = self.split, self.split.lower(), _SAME_SPLIT.get(self.split, "")
        entries = (
            self._usual_place() if _NO_YAML in description else next(filter(None, map(description.get, names)), "")
        )
        if not entries:
            splits = [key for key in _SPLITS if description.get(key)]
            raise ConfigError(f"{self._file} has no split {self.split!r}. {suggestion(self.split, splits)}")
        home, found = self._home, []
        base = joined(home, clean_path(str(description.get("path") or "")))
        for entry in map(clean_path, map(str, entries if isinstance(entries, list) else [entries])):
            # Roboflow writes ../train/images for ./train/images, and `path` often names another machine's folder.
            places = [
                path_of(normalized(joined(*p)))
                for p in ((base, entry), (home, entry), (home, entry.removeprefix("../")))
            ]
            places = places[:: -1 if entry.startswith("../") else 1]
            place = next((place for place in places if scan_log.is_folder(place) or place.is_file()), None)
            if place is None:
                raise ConfigError(
                    f"{self._file} puts {self.split} at {entry}, but there is no {normalized(joined(base, entry))}."
                )
            found.append(place)
        return found

    def _images(self, description: dict[str, Any], scan_log: ScanLog) -> tuple[list[str], list[str | None]]:
        """The split's images, and the label file of each."""
        label_files, paths = LabelFiles(scan_log), []
        for place in self._places(description, scan_log):
            if place.is_dir():
                paths += [
                    f"{place}/{name}"
                    for name in images_under(place, scan_log, (".txt", ".cache", ".npy", ".yaml", ".names"))
                ]
                label_files.expect_all_under(place)
            else:
                scan_log.inputs.add_stamp(place)
                lines = found_under(place.parent, list(map(clean_path, read_lines(place))), scan_log)
                paths += [normalized(joined(place.parent, line)) for line in lines]
        files = label_files.of(paths)
        if self.targets:
            label_files.require_matches(paths, files, may_have_none="test" in self.split.lower())
        return paths, files

    def _used_numbers(self, description: dict[str, Any], scan_log: ScanLog) -> set[str]:
        """The classes in the label files. All splits are asked, since they must agree."""
        used: set[str] = set()
        others = ScanLog(Recorder())
        others.inputs = scan_log.inputs
        for split in {self.split, *_SPLITS}:
            with suppress(ConfigError):  # that split's own stream reports it
                used |= classes_in(msgspec.structs.replace(self, split=split)._images(description, others)[1], others)
        return used

    def _keypoint_shape(self, description: dict[str, Any]) -> tuple[int, int]:
        """How many keypoints an object has, and how many numbers each."""
        match description.get("kpt_shape"):
            case [str(count), "2" | "3" as numbers] if count.isdecimal() and 0 < int(count) < 10_000:
                return int(count), int(numbers)
        raise ConfigError(f"{self._file} needs a kpt_shape for keypoints, such as [17, 3] for x, y and visibility.")

    def _mirrors(self, description: dict[str, Any], names: dict[int, str], count: int) -> Array:
        """(classes, K), from `flip_idx` or else from `kpt_names`."""
        if (partners := description.get("flip_idx")) and self.keypoint_flip is None:
            if not isinstance(partners, list) or sorted(map(str, partners)) != sorted(map(str, range(count))):
                raise ConfigError(f"{self._file}: flip_idx must hold each number from 0 to {count - 1} once.")
            return np.tile(list(map(int, partners)), (len(names), 1))
        given = description.get("kpt_names") or []
        lists = [
            given.get(str(key), given.get(name)) if isinstance(given, dict) else given for key, name in names.items()
        ]
        return np.array([mirrored(one if isinstance(one, list) else [], count) for one in lists], np.int64)

    def _outlines(self, found: Found, paths: list[str], scan_log: ScanLog) -> Ragged:
        """A box's rectangle serves to rotate it, and is no mask."""
        rows = []
        for image, polygon, is_box in zip(found.images, found.polygons, found.are_boxes, strict=True):
            if is_box and "masks" in self.targets:
                scan_log.count(NO_OUTLINE, paths[image])
                rows.append(polygon_row([]))
            else:
                rows.append(polygon_row([polygon]))
        return Ragged.of(rows, np.float32)

    def scan(self, scan_log: ScanLog) -> Table:
        description = self._description(scan_log)
        names = self._names(description, scan_log)
        paths, label_files = self._images(description, scan_log)
        used = self._used_numbers(description, scan_log) if list(names) == list(range(1, len(names) + 1)) else set()
        if "0" in used and str(len(names)) not in used:
            scan_log.notes.append(
                "The keys of `names` count from 1 and the label files from 0, so 0 is the first name."
            )
            numbers = list(range(len(names)))
        else:
            numbers = list(names)
        shape = self._keypoint_shape(description) if "keypoints" in self.targets else None
        wants_polygons, values = bool({"masks", "corners"} & set(self.targets)), shape and math.prod(shape)
        found = read_objects(label_files, numbers, "kpt_shape" in description, wants_polygons, values, scan_log)
        outlines = self._outlines(found, paths, scan_log) if self.needs_outlines(scan_log) else None
        root = common_folder({os.path.dirname(path) for path in paths}) or self._home
        start = f"{str(root).rstrip('/')}/"
        table = Table(
            len(paths),
            root=root,
            names=text_column(path.removeprefix(start) for path in paths),
            ids=id_column([stem_of(os.path.basename(path)) for path in paths]),
            classes=list(names.values()),
            category_ids=[] if list(names) == list(range(len(names))) else list(names),
            mirrored_keypoints=self._mirrors(description, names, shape[0]) if shape else None,
        )
        columns: dict[str, Any] = {"boxes": list(map(box_around, found.polygons)), "labels": found.labels}
        columns["corners"] = [polygon if len(polygon) == 8 else FROM_OUTLINE for polygon in found.polygons]
        columns |= {"keypoints": _with_visibility(found.keypoints, *shape)} if shape else {}
        form = "a YOLO box is its centre, width and height, as shares of the size"
        return with_objects(table, scan_log, found.images, columns, form, outlines, True, self.targets, self.keep_empty)
