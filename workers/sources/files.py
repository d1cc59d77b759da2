"""Image files, named by a list or found in a folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.workers.journal import Journal
from prefetch.workers.sources.base import (
    IMAGE_SUFFIXES,
    Labelled,
    clean_path,
    images_under,
    is_stray,
    read_lines,
)
from prefetch.workers.table import Table, text_column

_LABEL = r'(?:(?P<separator>\s*[\s,;]\s*)(?P<quote>"?)(?P<label>.*?)"?)?'
# Names may hold spaces, so the path is what is quoted, or runs to its image suffix, or to a whole number at the end.
_QUOTED = re.compile(rf'"([^"]+)"{_LABEL}')
_WITH_SUFFIX = re.compile(rf"(.+\.(?:{'|'.join(IMAGE_SUFFIXES)})){_LABEL}", re.IGNORECASE)
_ANY_NAME = re.compile(r"(.+?)(?:(?P<separator>[\s,;])(?P<quote>)(?P<label>[-+]?\d+))?")
_LONGEST_LINE = 4096
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?")
_IDENTITY_AND_CAMERA = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)


def _named(names: list[str]) -> dict[str, Any]:
    classes = sorted(set(names))
    numbers = {name: number for number, name in enumerate(classes)}
    return {"labels": np.array([numbers[name] for name in names], np.int64), "classes": classes, "named_labels": True}


class ListSource(Labelled, frozen=True, tag="list"):
    """A text file with one image path a line, and perhaps a label after it."""

    path: Path
    root: Path | None = None  # where relative paths start; by default the list's folder

    def files(self) -> list[Path]:
        return [self.path, *super().files()]

    def _entry(self, number: int, line: str, journal: Journal) -> tuple[str, str]:
        if not number % 4096:
            journal.at("index", journal.sample)  # a sign of life
        if len(line) > _LONGEST_LINE:
            raise ConfigError(f"{self.path}, line {number} is longer than the limit of {_LONGEST_LINE} characters.")
        match = _QUOTED.fullmatch(line) or _WITH_SUFFIX.fullmatch(line) or _ANY_NAME.fullmatch(line)
        assert match
        label = match["label"] or ""
        if label and not match["quote"] and (mark := match["separator"].strip(" ")) and mark in label:
            raise ConfigError(f"{self.path}, line {number} has more than a path and a label. Remove the other columns.")
        return clean_path(match[1].strip()), label

    def _labels(self, labels: list[str], line_of: Callable[[str], int]) -> dict[str, Any]:
        matches = {label: _WHOLE_NUMBER.fullmatch(label) for label in dict.fromkeys(labels)}
        numbers = {label: int(match[1]) for label, match in matches.items() if match}
        if "" in matches:
            raise ConfigError(
                f"{self.path}, line {line_of('')} has no label, and other lines have one. "
                "Label all or none, and remove any header line."
            )
        if len(numbers) == len(matches):
            return {"labels": np.array([numbers[label] for label in labels], np.int64)}
        if numbers and not any(map(str.isalpha, "".join(matches))):
            label = next(label for label in matches if label not in numbers)
            raise ConfigError(f"{self.path}, line {line_of(label)}: the label {label!r} is not one whole number.")
        return _named(labels)

    def scan(self, journal: Journal) -> Table:
        trimmed = ((number, line.rstrip(",; \t")) for number, line in read_lines(self.path))  # of empty cells
        lines = [(number, line) for number, line in trimmed if line and not line.startswith("# ")]
        entries = [self._entry(number, line, journal) for number, line in lines]
        labels = [label for _, label in entries]
        columns = self._labels(labels, lambda label: lines[labels.index(label)][0]) if any(labels) else {}
        names = text_column(name for name, _ in entries)
        return Table(len(entries), root=self.root or self.path.parent, names=names, **columns)


class FolderSource(Labelled, frozen=True, tag="folder"):
    """A subfolder for each class, or no subfolders and no labels."""

    path: Path
    reid_names: bool = False  # take the identity and camera from names like 0002_c1s1_000451_03.jpg

    def folders(self) -> list[Path]:
        with os.scandir(self.path) as entries:
            return [self.path, *sorted(Path(entry) for entry in entries if entry.is_dir() and not is_stray(entry.name))]

    def scan(self, journal: Journal) -> Table:
        names = images_under(self.path)
        loose = [name for name in names if "/" not in name]
        columns: dict[str, Any] = {}
        if self.reid_names:
            columns = self._identities(names)
        elif not loose:
            columns = _named([name.partition("/")[0] for name in names])
        elif len(loose) < len(names):
            raise ConfigError(
                f"{self.path} has images in subfolders, which are classes, and also {loose[0]}, which has no class. "
                "Move it, or use a list source."
            )
        return Table(len(names), root=self.path, names=text_column(names), **columns)

    def _identities(self, names: list[str]) -> dict[str, Any]:
        rows = []
        for name in names:
            match = _IDENTITY_AND_CAMERA.match(name.rpartition("/")[2])
            if not match:
                raise ConfigError(f"{self.path / name} is not named like 0002_c1s1_000451_03.jpg, as reid_names needs.")
            rows.append((int(match[1]), int(match[2])))
        identities, cameras = np.array(rows, np.int64).reshape(-1, 2).T.copy()
        return {"labels": identities, "extras": {"pid": identities, "cid": cameras}}
