"""Image files, named by a list or found in a folder."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.settings import AnyPath, OptionalPath, default
from prefetch.workers.index.census import Census
from prefetch.workers.index.table import Table, text_column
from prefetch.workers.sources.base import (
    IMAGE_SUFFIXES,
    Labelled,
    clean_path,
    images_under,
    read_lines,
)

_LABEL = r'(?:(?P<separator>\s*[\s,;]\s*)(?P<quote>"?)(?P<label>.*?)"?)?'
# Names may hold spaces, so the path is what is quoted, or runs to its image suffix, or to a whole number at the end.
_QUOTED = re.compile(rf'"([^"]+)"{_LABEL}')
_WITH_SUFFIX = re.compile(rf"(.+\.(?:{'|'.join(IMAGE_SUFFIXES)})){_LABEL}", re.IGNORECASE)
_ANY_NAME = re.compile(r"(.+?)(?:(?P<separator>[\s,;])(?P<quote>)(?P<label>[-+]?\d+))?")
_LONGEST_LINE = 4096
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?")
_NUMBER_FIRST, _NUMBER_LAST = re.compile(r"[-+]?[\d.]+(\s.*)?"), re.compile(r".*\s[-+]?[\d.]+")
_IDENTITY_AND_CAMERA = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)


def _named(names: list[str]) -> dict[str, Any]:
    classes = sorted(set(names))
    numbers = {name: number for number, name in enumerate(classes)}
    return {"labels": np.array([numbers[name] for name in names], np.int64), "classes": classes, "named_labels": True}


class List(Labelled, frozen=True, tag="list"):
    """A text file with one image path a line, and perhaps a label after it."""

    path: AnyPath
    root: OptionalPath = default(None)  # where relative paths start; by default the list's folder

    def files(self) -> list[Path]:
        return [self.path, *super().files()]

    def _entry(self, number: int, line: str) -> tuple[str, str]:
        if len(line) > _LONGEST_LINE:
            raise ConfigError(f"{self.path}, line {number} is longer than the limit of {_LONGEST_LINE} characters.")
        match = _QUOTED.fullmatch(line) or _WITH_SUFFIX.fullmatch(line) or _ANY_NAME.fullmatch(line)
        assert match
        label = match["label"] or ""
        if label and not match["quote"] and (mark := match["separator"].strip(" ")) and mark in label:
            raise ConfigError(f"{self.path}, line {number} has more than a path and a label. Remove the other columns.")
        return clean_path(match[1].strip()), label

    def _labels(self, labels: list[str], place_of: Callable[[str], str], census: Census) -> dict[str, Any]:
        matches = {label: _WHOLE_NUMBER.fullmatch(label) for label in dict.fromkeys(labels)}
        numbers = {label: int(match[1]) for label, match in matches.items() if match}
        if "" in matches:
            raise ConfigError(
                f"{place_of('')} has no label, and other lines have one. Label all or none, and remove any header line."
            )
        if len(numbers) == len(matches):
            return {"labels": np.array([numbers[label] for label in labels], np.int64)}
        if numbers and not any(map(str.isalpha, "".join(matches))):
            label = next(label for label in matches if label not in numbers)
            raise ConfigError(f"{place_of(label)}: the label {label!r} is not one whole number.")
        odd = [label for label in matches if label not in numbers and (numbers or _NUMBER_FIRST.fullmatch(label))]
        if not odd and all(_NUMBER_LAST.fullmatch(label) for label in matches):
            odd = list(matches)
        if odd:
            kind = "are no numbers, among numbers" if numbers else "are fractions or look like several columns"
            first, count = f"{odd[0]!r} in {place_of(odd[0])}", sum(map(set(odd).__contains__, labels))
            census.warn(f"labels that {kind}, so all labels are taken as class names", first, count)
        return _named(labels)

    def scan(self, census: Census) -> Table:
        lines, entries, seen = [], [], set()
        for number, raw in read_lines(self.path):
            census.recorder.progress()
            line = raw.rstrip(",; \t")  # empty cells
            if not line or line.startswith("# "):
                census.count("comments and empty rows, skipped", f"{self.path}, line {number}")
                continue
            lines.append(number)
            entries.append(self._entry(number, line))
            if entries[-1][0] in seen:
                census.count("lines that name an image again, used", f"{self.path}, line {number}")
            seen.add(entries[-1][0])
        labels = [label for _, label in entries]

        def place_of(label: str) -> str:
            return f"{self.path}, line {lines[labels.index(label)]}"

        columns = self._labels(labels, place_of, census) if any(labels) else {}
        names = text_column(name for name, _ in entries)
        return Table(len(entries), root=self.root or self.path.parent, names=names, **columns)


class Folder(Labelled, frozen=True, tag="folder"):
    """A subfolder for each class, or no subfolders and no labels."""

    path: AnyPath
    reid_names: bool = False  # take the identity and camera from names like 0002_c1s1_000451_03.jpg

    def scan(self, census: Census) -> Table:
        names = images_under(self.path, census)
        loose = [name for name in names if "/" not in name]
        columns: dict[str, Any] = {}
        if self.reid_names:
            columns = self._identities(names)
        elif not loose:
            columns = _named([name.partition("/")[0] for name in names])
            for folder in sorted(set(census.listing(self.path)[0]) - set(columns["classes"])):
                census.warn("subfolders without an image, which are no classes", self.path / folder)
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
