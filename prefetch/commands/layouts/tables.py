"""Tables with a column of images or of their names, and tar shards."""

import json
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from prefetch.commands.layouts.evidence import (
    Download,
    Finding,
    by_stream,
    grouped,
    listed,
    pattern_for,
    sounds_like_maps,
    split_of,
    words_of,
)
from prefetch.commands.layouts.pictures import Look, look_at, map_settings
from prefetch.workers.sources.cells import MISSING_NUMBER
from prefetch.workers.sources.file_names import is_image
from prefetch.workers.sources.map_files import is_map
from prefetch.workers.sources.table_files import Column, about_table, first_rows, is_table, partitions, read_rows
from prefetch.workers.sources.tar_members import CheckedHeader
from prefetch.workers.storage.arrow import arrow_buffer, arrow_table, is_parquet, parquet_file

Columns = dict[Column, list[Any]]

_ROWS = 200
_BOX_COLUMNS = {
    "xmin ymin xmax ymax": "xyxy", "x1 y1 x2 y2": "xyxy", "x0 y0 x1 y1": "xyxy", "left top right bottom": "xyxy",
    "xtl ytl xbr ybr": "xyxy", "xcenter ycenter w h": "cxcywh", "xcenter ycenter width height": "cxcywh",
    "cx cy w h": "cxcywh", "x y w h": "xywh", "x y width height": "xywh", "left top width height": "xywh",
    "xmin ymin w h": "xywh", "xmin ymin width height": "xywh",
}  # fmt: skip
_LABEL = re.compile(r"label|class|categor|target|species|breed|diagnos")
_NO_LABEL = re.compile(r"^(|id|index|unnamed.*|width|height|split|subset|set|fold|k?fold.*|caption|text)$|[_ ]id$")


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """With keys such as `objects.bbox`. Hugging Face's images become their bytes, or else their paths."""
    flat = {}
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {name: [item.get(name) for item in value] for name in value[0]}
        if isinstance(value, dict) and "bytes" in value:
            flat[key] = value["bytes"] or value.get("path")
        elif isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in _flat(value).items()}
        elif value != []:
            flat[key] = value
    return flat


def _first_columns(download: Download, name: str) -> Columns:
    path = str(download.folder / name)
    rows: list[Any]
    with about_table(path):
        if is_parquet(name):
            rows = [row for batch in islice(parquet_file(path, None).iter_batches(32), 2) for row in batch.to_pylist()]
        elif name.lower().endswith((".arrow", ".feather")):
            rows = arrow_table(arrow_buffer(path, None))[:64].to_pylist()
        elif name.lower().endswith((".csv", ".tsv")):
            header, *cells = first_rows(download.start_of(name, 1 << 20), _ROWS)[1] or [[]]
            if any(map(is_image, header)):
                return dict(enumerate(map(list, zip(header, *cells, strict=False))))
            rows = [dict(zip(map(str.strip, header), map(str.strip, row), strict=False)) for row in cells]
        else:
            lines = download.start_of(name, 1 << 20).split("\n")
            rows = [json.loads(line) for line in (lines[:-1] or lines)[:_ROWS] if line.startswith("{")]
    rows = [_flat(row) | partitions(path) for row in rows]
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def _numbers(cells: list[Any]) -> list[float] | None:
    """All numbers within the cells that are not blank, or None if any holds something else."""
    text = " ".join(str(cell) for cell in cells if cell is not None and str(cell) not in MISSING_NUMBER)
    with suppress(ValueError):
        return list(map(float, re.sub(r"[][(),]", " ", text.replace("True", "1").replace("False", "0")).split()))
    return None


@dataclass
class _Table:
    """What the first rows of one file show."""

    download: Download
    name: str
    columns: Columns

    def __post_init__(self) -> None:
        self.remarks: list[str] = []
        self.doubt = ""
        self.looks = {column: looks for column in self.columns if (looks := self._looks(column))}

    def _root(self, column: Column) -> str | None:
        references = [str(cell) for cell in self.columns[column] if isinstance(cell, str | int) and cell != ""]
        are_ids = not any(map(is_image, references))
        if are_ids and (_LABEL.search(str(column).lower()) or not re.search(r"(?i)id|name|file|im|path", str(column))):
            return None
        return self.download.root_of(references[:64], self.name)

    def _looks(self, column: Column) -> list[Look]:
        """Of a column's first pictures, if it holds or names any."""
        cells, folder = self.columns[column][:4], self.download.folder
        if held := [cell for cell in cells if isinstance(cell, bytes)]:
            return [look for look in map(look_at, held) if look.sides]
        if (root := self._root(column)) is not None:
            named = [self.download.images_named(str(cell)) for cell in cells]
            found = [[name for name in names if name.startswith(root)] for names in named]
            exact = [posixpath.join(root, str(cell)) for cell in cells]
            files = [one if one in names else names[0] for one, names in zip(exact, found, strict=True) if names]
            return [look_at(folder / file) for file in files] or [Look("unreadable")]
        arrays = [
            folder / posixpath.dirname(self.name) / cell for cell in cells if isinstance(cell, str) and is_map(cell)
        ]
        return [look_at(file) for file in arrays if os.path.isfile(file)]

    def _boxes(self) -> dict[str, Any] | None:
        spelled = {re.sub(r"bbox|[^a-z0-9]", "", str(column).lower()): column for column in self.columns}
        names: Any = None
        form = ""
        for words, their_form in _BOX_COLUMNS.items():
            if set(words.split()) <= spelled.keys() and not names:
                names, form = [spelled[word] for word in words.split()], their_form
        numeric = [column for column in self.columns if isinstance(column, int) and _numbers(self.columns[column])]
        if not names and len(numeric) in (4, 5):
            names = numeric[:4]
        if names:
            numbers = [_numbers(self.columns[name]) or [] for name in names]
            values = [value for box in zip(*numbers, strict=False) for value in box]
        else:
            names = next((column for column in self.columns if re.search(r"(?i)box(es)?$", str(column))), None)
            values = (_numbers(self.columns[names]) if names else None) or []
        if not values or len(values) % 4:
            return None
        boxes = np.reshape(values, (-1, 4))
        is_relative, boxes = boxes.max() <= 1, boxes[(boxes > 0).any(axis=1)]
        if not form:
            form = "xyxy" if (boxes[:, 2:] > boxes[:, :2]).all() else "cxcywh" if is_relative else "xywh"
            self.remarks.append(f"The boxes look like {form}. Check with `prefetchd preview` that they are.")
        return {"columns": names, "format": form} | ({"relative": True} if is_relative else {})

    def _label(self, others: list[Column], has_boxes: bool) -> Column | list[Column] | None:
        if named := [column for column in others if _LABEL.search(words_of(str(column)))]:
            ticks = [column for column in named if set(_numbers(self.columns[column]) or [2]) <= {0, 1}]
            if len(ticks) < 3 or has_boxes:
                first, *rest = sorted(named, key=lambda column: (column != "label", "coarse" in str(column)))
                self.remarks += [f"It takes the labels from {first}, and not from {listed(rest)}."] * bool(rest)
                return first
        others = [column for column in others if not _NO_LABEL.search(str(column).lower())]
        ticks = [column for column in others if set(_numbers(self.columns[column]) or [2]) <= {-1, 0, 1}]
        if len(ticks) > 1 and not has_boxes:
            return ticks
        candidates = [column for column in others if self._could_be_classes(self.columns[column])]
        if len(candidates) > 1:
            self.doubt = (
                f"The labels in {self.name} could be in any of the columns {listed(candidates)}. Rename the right one "
                "to label, or write a table source yourself."
            )
        elif others and not candidates:
            self.remarks.append(f"It takes none of the columns {listed(others)} for classes.")
        return candidates[0] if candidates else None

    @staticmethod
    def _could_be_classes(cells: list[Any]) -> bool:
        """Captions, measurements and ids are none."""
        texts = [str(cell) for cell in cells if isinstance(cell, str | int) and cell != ""]
        is_plain = all(len(text.split()) <= 3 and not re.fullmatch(r"-?\d*\.\d*[1-9]\d*", text) for text in texts)
        return bool(texts) and is_plain and (len(set(texts)) < len(texts) or len(texts) < 20)

    def source(self) -> dict[str, Any]:
        def is_like_a_map(column: Column) -> tuple[bool, bool, bool]:
            are_named = not any(isinstance(cell, bytes) or is_map(str(cell)) for cell in self.columns[column])
            return are_named, sounds_like_maps(str(column)), all(look.is_a_map for look in self.looks[column])

        image, *others = sorted(self.looks, key=is_like_a_map)
        source: dict[str, Any] = {"type": "table", "path": None, "image": image}
        home = posixpath.dirname(self.name)
        if (root := self._root(image)) not in (None, home):
            source["root"] = self.download.folder / str(root)
        for column in (column for column in others if not is_like_a_map(column)[0]):
            if self.looks[column][0].sides != self.looks[image][0].sides:
                self.remarks.append(f"The column {column} is not used, since its images have another size.")
                continue
            name, settings = map_settings(str(column), self.looks[column])
            if (its_root := self._root(column)) not in (None, home if root is None else root):
                settings["path"] = self.download.folder / str(its_root)
            maps = source.setdefault("maps", {})
            maps[str(column) if name in maps else name] = {"column": column, **settings}
        if boxes := self._boxes():
            source["boxes"] = boxes
        used = [*self.looks, *np.ravel(np.array(boxes["columns"] if boxes else [], object))]
        if "maps" not in source or boxes:
            label = self._label([column for column in self.columns if column not in used], bool(boxes))
            source |= {} if label is None else {"label": label}
        return source


def _by_a_column(table: _Table, files: list[str], source: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The streams, if a column tells each row's split."""
    column = next((one for one in table.columns if str(one).lower() in ("split", "subset", "set")), None)
    values = set()
    for name in files if column else ():
        rows = read_rows(str(table.download.folder / name), None, [source["image"]], [str(column)])
        values |= set(rows.columns[str(column)].to_pylist())
    streams = by_stream(sorted(value for value in values if split_of(str(value))), str)
    return {name: source | {"where": {column: splits}} for name, splits in streams.items()}


def tables(download: Download) -> Iterator[Finding]:
    def family(name: str) -> str:
        """Equal for the shards of one table, and for its partitions."""
        return re.sub(r"=[^/]*(?=/)|(?<=-)[0-9a-f]{16}(?=\.)|\d+", "*", name)

    names = [name for name in download.files if is_table(name) and "submission" not in name.lower()]
    families = dict(islice(grouped(names, family).items(), 40))
    peeked = [_Table(download, files[0], _first_columns(download, files[0])) for files in families.values()]
    kinds = grouped([table for table in peeked if table.looks], lambda table: str(list(table.columns)))
    # A table for testing often lacks the labels, and is then no dataset of its own.
    for alike in sorted(kinds.values(), key=lambda alike: (split_of(alike[0].name) == "test", -len(alike[0].columns))):
        sources, streams = {}, by_stream(alike, lambda table: family(table.name))
        for stream, members in streams.items():
            files = [name for table in members for name in families[family(table.name)]]
            is_partitioned = len(members) == 1 and partitions(files[0])
            path = download.folder / family(files[0]) if is_partitioned else pattern_for(download, files)
            own = members[0].source() | {"path": path}
            if stream == "train":
                sources = _by_a_column(members[0], files, own) or {stream: own}
            elif "val" not in sources:  # its columns mean what those for training do
                sources[stream] = {
                    key: value for key, value in sources["train"].items() if key not in ("root", "where")
                }
                sources[stream] |= {key: own[key] for key in ("path", "root") if key in own}
        first, source = streams["train"][0], sources["train"]
        preset = "detection" if "boxes" in source else "segmentation" if "maps" in source else "classification"
        parts = [f"images in the column {source['image']}"]
        parts += [f"labels in {listed(np.ravel(source['label']))}"] if "label" in source else []
        parts += [f"boxes in {listed(np.ravel(source['boxes']['columns']))}"] if "boxes" in source else []
        parts += [f"a map in {settings['column']}" for settings in source.get("maps", {}).values()]
        evidence = f"the table {first.name}, with {'; '.join(parts)}{', and no labels' * (len(parts) == 1)}"
        yield Finding(preset, sources, evidence, first.name, first.remarks, doubt=first.doubt)


def _first_pictures(path: str) -> dict[str, list[Look]]:
    """By their suffixes, if each of the first samples in a tar has several."""
    samples: dict[str, dict[str, bytes]] = {}
    with suppress(tarfile.TarError, EOFError), tarfile.open(path, tarinfo=CheckedHeader) as archive:
        for member in islice(archive, 32):
            folder, name = posixpath.split(member.name)
            if member.isfile() and member.size < 1 << 28 and is_map(name) and (file := archive.extractfile(member)):
                key, _, suffix = name.partition(".")
                samples.setdefault(f"{folder}/{key}", {})[suffix] = file.read()
    first = next(iter(samples.values()), {})
    if len(first) < 2 or any(suffix.partition(".")[0].isdecimal() for suffix in first):
        return {}
    looks = {suffix: [look_at(one[suffix]) for one in samples.values() if suffix in one] for suffix in first}
    sizes = [own[0].sides for own in looks.values()]  # an embedding or a thumbnail is no map
    return {suffix: own for suffix, own in looks.items() if own[0].sides and sizes.count(own[0].sides) > 1}


def tars(download: Download) -> Iterator[Finding]:
    names = download.ending_in(".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
    if not names:
        return
    alike = max(grouped(names, lambda name: posixpath.splitext(name)[1]).values(), key=len)
    streams, unused = by_stream(alike, str), sorted(set(names) - set(alike))
    remarks = [f"It leaves out {listed(unused)}, which are packed in another way."] * bool(unused)
    first, keys = streams["train"][0], dict[str, Any]()
    if looks := _first_pictures(str(download.folder / first)):
        image, *others = sorted(looks, key=lambda one: (sounds_like_maps(one), looks[one][0].is_a_map))
        keys = {"image": image, "maps": {}}
        for suffix in others:
            name, settings = map_settings(suffix, looks[suffix])
            keys["maps"][suffix if name in keys["maps"] else name] = {"column": suffix, **settings}
    sources = {name: {"type": "tar", "path": pattern_for(download, files), **keys} for name, files in streams.items()}
    evidence = f"tar files, such as {first}" + (f", with maps in their {listed(others)} members" if looks else "")
    yield Finding("segmentation" if looks else "classification", sources, evidence, first, remarks)
