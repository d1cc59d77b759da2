"""A table with a row for each image, or for each box: CSV, TSV, JSON Lines, Parquet or Arrow."""

import os
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.paths import common_folder
from prefetch.system.settings import AnyPath, Given, Natural, OptionalPath, Settings, default
from prefetch.system.threads import overlapped
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import LOOSE, Pack, Packs, Table, text_column
from prefetch.workers.sources.cells import Cells
from prefetch.workers.sources.detection import are_most, with_objects
from prefetch.workers.sources.file_names import ByStem, clean_path, found_under, is_image, stem_of
from prefetch.workers.sources.label_texts import coded, labels_of
from prefetch.workers.sources.map_files import is_map
from prefetch.workers.sources.patterns import files_of
from prefetch.workers.sources.table_files import HeldImages, TableRows, about_table, is_table, read_rows
from prefetch.workers.sources.videos import MayHoldVideos, video_files
from prefetch.workers.storage.arrow import pyarrow

Value = bool | int | float | str
Column = str | Natural  # its name, or its number from 0


class Boxes(Settings, frozen=True):
    """`columns` names four columns of numbers, or one column of a box or of a list of boxes."""

    columns: Column | tuple[Column, ...]
    format: Literal["xyxy", "xywh", "cxcywh"]
    relative: bool = False  # whether the numbers are shares of the image's size

    def __post_init__(self) -> None:
        if len(self.names) not in (1, 4):
            raise ValueError(f"columns has {len(self.names)} names, and needs one or four")

    @property
    def names(self) -> tuple[Column, ...]:
        return (self.columns,) if isinstance(self.columns, str | int) else self.columns

    def read(self, columns: list[Cells]) -> tuple[Array, Array, Array]:
        """The row of each entry, whether it is a box, and the corners of those that are."""
        first, rows = columns[0], np.arange(len(columns[0].values))
        if len(columns) == 4:
            rows = first.flattened()[1] if first.are_lists else rows
            numbers = np.column_stack([(one.flattened()[0] if one.are_lists else one).numbers() for one in columns])
        else:
            items, outer = first.as_lists(), rows
            while items.are_lists:
                items, outer = items.flattened()
                rows = rows[outer]
            lengths = np.bincount(outer)[outer]  # of each number's own list
            if len(wrong := np.flatnonzero(lengths != 4)):
                raise ConfigError(f"{first.place(rows[wrong[0]])}: {first.name} needs four numbers for each box.")
            numbers, rows = items.numbers().reshape(-1, 4), rows[::4]
        # An image without objects has a row of empty cells, of -1 or of 0.
        is_box = ~(np.isnan(numbers).all(axis=1) | (numbers == -1).all(axis=1) | (numbers == 0).all(axis=1))
        limit = 2 if self.relative else 1e9
        if len(wrong := np.flatnonzero(is_box & ~(abs(numbers) <= limit).all(axis=1))):
            kind = "shares from 0 to 1" if self.relative else "numbers"
            raise ConfigError(
                f"{first.place(rows[wrong[0]])}: the box is {numbers[wrong[0]].tolist()}, not four {kind}."
            )
        if not self.relative and is_box.any() and numbers[is_box].max() <= 1:
            raise ConfigError("no number of any box is above 1. If they are shares of the size, set boxes.relative.")
        start, sides = numbers[is_box, :2], numbers[is_box, 2:]
        is_reversed = np.asarray((sides < start).any(axis=1))
        if self.format == "xyxy" and are_most(is_reversed):
            raise ConfigError(
                f"{first.place(rows[is_box][is_reversed][0])}: this box and most others end before they start, so they "
                "are no corners. Set boxes.format to xywh or cxcywh, or check the order of boxes.columns."
            )
        start = start - sides / 2 if self.format == "cxcywh" else start
        return rows, is_box, np.hstack([start, sides if self.format == "xyxy" else start + np.maximum(sides, 0)])


class _Selection:
    """Some rows of all files."""

    def __init__(self, files: list[TableRows]) -> None:
        self.files, self._bounds = files, np.cumsum([0, *(len(file.numbers) for file in files)])
        self.rows = np.arange(self._bounds[-1])

    def place(self, row: int) -> str:
        number = int(np.searchsorted(self._bounds, self.rows[row], side="right")) - 1
        return f"{self.files[number].path}, row {self.files[number].numbers[self.rows[row] - self._bounds[number]]}"

    def __getitem__(self, name: Column) -> Cells:
        arrow = pyarrow()
        tables = [arrow.table({"": file.columns[name]}) for file in self.files]
        values = arrow.concat_tables(tables, promote_options="permissive")[""].combine_chunks()
        values = values.dictionary_decode() if arrow.types.is_dictionary(values.type) else values
        return Cells(str(name), values if len(values) == len(self.rows) else values.take(self.rows), self.place)

    def from_their_folders(self, root: Path, cells: list[str], codes: Array) -> tuple[list[str], Array]:
        """Coded paths that start at each table's own folder, as coded paths that start at `root`."""
        starts = [f"{file.folder}/".removeprefix(f"{root}/") if file.folder else "" for file in self.files]
        if not any(starts):
            return cells, codes
        owners, names = np.searchsorted(self._bounds, self.rows, side="right") - 1, list(map(clean_path, cells))
        pairs = zip(owners.tolist(), map(names.__getitem__, codes.tolist()), strict=True)
        return coded(
            [name if "://" in name or not name else posixpath.join(starts[owner], name) for owner, name in pairs]
        )

    def packs(self, column: Column) -> Packs | None:
        """Where the images of a column lie, if the files hold any of them."""
        files = [file for file in self.files if len(file.numbers)]
        if not any(column in file.held for file in files):
            return None
        parts = [
            file.held.get(column)
            or HeldImages([Pack(file.path, None, 0)], np.tile((0, LOOSE, 0), (len(file.numbers), 1)))
            for file in files
        ]
        firsts = np.cumsum([0, *(len(part.packs) for part in parts)])
        spans = np.concatenate(
            [part.spans + np.array([first, 0, 0]) for part, first in zip(parts, firsts, strict=False)]
        )
        spans = spans[self.rows]
        bounds = np.searchsorted(spans[:, 0], np.arange(firsts[-1] + 1))
        return Packs([pack for part in parts for pack in part.packs], bounds, np.ascontiguousarray(spans[:, 1:]))


class TableSource(MayHoldVideos, frozen=True, tag="table"):
    """A table whose column `image` holds paths, ids without a suffix, bytes, or Hugging Face's images."""

    path: AnyPath
    image: Column = "image"
    root: OptionalPath = default(None)  # where relative paths start; by default the table's folder
    label: Column | tuple[Column, ...] | None = None  # several columns give a row of numbers an image
    extras: tuple[Column, ...] = ()
    where: Given[dict[str, Value | tuple[Value, ...]], Mapping[str, Value | Sequence[Value]]] = default({})
    boxes: Given[Boxes | None, Boxes | Mapping[str, Any] | None] = default(None)
    keep_empty: bool = True  # whether images without a box are used

    def __post_init__(self) -> None:
        if self.boxes and isinstance(self.label, tuple | list):
            raise ValueError("with boxes, label is the one column of their classes")
        if not self.boxes and not self.keep_empty:
            raise ValueError("keep_empty is for a table with boxes")

    @property
    def _map_columns(self) -> dict[str, Column]:
        return {name: settings.column for name, settings in self.maps.items() if settings.column is not None}

    @property
    def targets(self) -> tuple[str, ...]:
        return ("boxes",) if self.boxes else ()

    def scan(self, scan_log: ScanLog) -> Table:
        pyarrow()
        labels = [self.label] if isinstance(self.label, str | int) else self.label or ()
        others = list(dict.fromkeys([*labels, *self.extras, *self.where, *(self.boxes.names if self.boxes else ())]))
        files = files_of(self.path, is_table, "table", scan_log, self.where)

        def read(path: str) -> TableRows:
            scan_log.recorder.progress()
            return read_rows(path, files[path], [self.image, *self._map_columns.values()], others)

        with about_table(self.path):
            selection = _Selection(list(overlapped(read, files)))
            for name, wanted in self.where.items():
                kept = selection[name].matches(wanted if isinstance(wanted, tuple) else [wanted])
                if not kept.all():
                    scan_log.count(
                        "rows that where leaves out", selection.place(int(kept.argmin())), int((~kept).sum())
                    )
                selection.rows = selection.rows[kept]
            return self._table(selection, scan_log) if len(selection.rows) else Table(0)

    def _root(self, selection: _Selection) -> Path:
        return self.root or common_folder(file.folder for file in selection.files) or Path()

    def _paths(
        self, selection: _Selection, column: Column, root: Path | None, scan_log: ScanLog
    ) -> tuple[list[str], Array]:
        """The distinct files that a column names, and each row's among them. Without a `root`, it is the tables'."""
        distinct, codes = selection[column].coded()
        if root is None:
            distinct, codes = selection.from_their_folders(root := self._root(selection), distinct, codes)
        named = list(filter(None, distinct))
        found = dict(zip(named, (video_files if self.video else _files)(named, root, scan_log), strict=True))
        files, file_codes = coded([found.get(cell, "") for cell in distinct])  # a file may be named in several ways
        return files, file_codes[codes]

    def _held_names(self, selection: _Selection, column: Column, packs: Packs, root: Path | None) -> list[str]:
        """Of a column that holds bytes. A row without any has the path of its file, or nothing."""
        distinct, codes = selection[column].coded()
        is_loose = packs.spans[:, 0] == LOOSE
        paths, path_codes = distinct, codes
        if root is None and is_loose.any():
            paths, path_codes = selection.from_their_folders(self._root(selection), distinct, codes)
        return [
            paths[path_codes[row]] if is_loose[row] else distinct[code] or os.path.basename(selection.place(row))
            for row, code in enumerate(codes.tolist())
        ]

    def _with_maps(self, table: Table, selection: _Selection, firsts: Array, scan_log: ScanLog) -> Table:
        """`firsts` has each sample's row."""
        maps, map_packs, root = {}, {}, table.root
        for name, column in self._map_columns.items():
            folder = self.maps[name].path or self.root
            if packs := selection.packs(column):
                map_packs[name] = packs.taken(firsts)
                maps[name] = text_column(self._held_names(selection, column, packs, folder))[firsts]
            else:
                files, codes = self._paths(selection, column, folder, scan_log)
                maps[name] = text_column(files)[codes[firsts]]
            if not packs or (packs.spans[:, 0] == LOOSE).any():
                root = self._root(selection)
        return replace(table, root=root, maps=maps, map_packs=map_packs)

    def _table(self, selection: _Selection, scan_log: ScanLog) -> Table:
        firsts = image_of = np.arange(len(selection.rows))
        if packs := selection.packs(self.image):
            names = text_column(self._held_names(selection, self.image, packs, self.root))
            root = self._root(selection) if (packs.spans[:, 0] == LOOSE).any() else None
            table = Table(len(names), root=root, names=names, packs=packs)
        else:
            files, image_of = self._paths(selection, self.image, self.root, scan_log)
            if "" in files:
                raise ConfigError(
                    f"{selection.place(int(np.argmax(image_of == files.index(''))))} has no {self.image}."
                )
            if self.boxes:
                firsts = np.unique(image_of, return_index=True)[1]
            table = Table(len(firsts), root=self._root(selection), names=text_column(files)[image_of[firsts]])
        table = self._with_maps(table, selection, firsts, scan_log)
        table = replace(table, extras={str(name): selection[name].extra()[firsts] for name in self.extras})
        if self.boxes:
            return self._with_boxes(table, self.boxes, selection, image_of, scan_log)
        if isinstance(self.label, str | int) and not selection[self.label].are_lists:
            table = replace(table, **self._labels(selection[self.label], selection, scan_log))
        elif self.label not in (None, ()):
            table = replace(table, **self._label_rows(selection, scan_log))
        _check_repeated_images(table, image_of, selection, scan_log)
        return table

    def _labels(self, cells: Cells, selection: _Selection, scan_log: ScanLog) -> dict[str, Any]:
        columns = labels_of(*cells.coded(), cells.place, scan_log, self.class_names)
        if not columns and len(cells.values):
            scan_log.warn(f"empty cells in {cells.name}, so no labels", cells.place(0), len(cells.values))
        if not (names := selection.files[0].class_names.get(cells.name)) or not columns:
            return columns
        for file in selection.files:
            if file.class_names.get(cells.name) != names:
                raise ConfigError(f"{file.path} and {selection.files[0].path} name other classes. Use a mix of both.")
        if (columns["labels"] == -1).all():  # Hugging Face's mark for a split without labels
            return {}
        if len(wrong := np.flatnonzero((columns["labels"] < 0) | (columns["labels"] >= len(names)))):
            raise ConfigError(
                f"{cells.place(wrong[0])} has the label {columns['labels'][wrong[0]]}, which has no name."
            )
        return columns | {"classes": names, "named_labels": True}

    def _label_rows(self, selection: _Selection, scan_log: ScanLog) -> dict[str, Any]:
        if isinstance(self.label, str | int):
            raise ConfigError(f"the column {self.label!r} holds lists. For the classes of boxes, set boxes too.")
        names = list(self.label or ())
        rows = np.column_stack([selection[name].numbers() for name in names]).astype(np.float32)
        for row, column in np.argwhere(np.isinf(rows))[:1]:
            raise ConfigError(f"{selection.place(row)} has no number for {names[column]}.")
        if len(blanks := np.argwhere(np.isnan(rows))):
            scan_log.warn("empty cells among the labels, delivered as NaN", selection.place(blanks[0, 0]), len(blanks))
        return {"label_rows": rows, "classes": list(map(str, names))}

    def _with_boxes(
        self, table: Table, boxes: Boxes, selection: _Selection, image_of: Array, scan_log: ScanLog
    ) -> Table:
        rows, is_box, corners = boxes.read([selection[name] for name in boxes.names])
        found: dict[str, Any] = {}
        if isinstance(self.label, str | int):
            cells = selection[self.label]
            if cells.are_lists:
                cells, owners = cells.flattened()
                # An entry that is no box may have a label or not.
                counts = [np.bincount(one, minlength=len(image_of)) for one in (owners, rows[is_box], rows)]
                for row in np.flatnonzero((counts[0] != counts[1]) & (counts[0] != counts[2]))[:1]:
                    raise ConfigError(f"{selection.place(row)} has {counts[1][row]} boxes and {counts[0][row]} labels.")
                has_label = is_box | (counts[0] == counts[2])[rows]
                cells = cells.taken(np.flatnonzero(is_box[has_label]))
            else:
                cells = cells.taken(rows[is_box])
            if len(cells.values) and not any(cells.coded()[0]):
                raise ConfigError(f"{cells.name} is empty for every box. If all are of one class, remove `label`.")
            found = self._labels(cells, selection, scan_log)
        if found and not found.get("named_labels"):  # numbers are ids of categories, as in COCO
            for box in np.flatnonzero(found["labels"] < 0)[:1]:
                raise ConfigError(
                    f"{cells.place(box)} has a box of the class {found['labels'][box]}. For an image without objects, "
                    "leave the box's cells empty. `where` can leave out such rows."
                )
            ids, labels = np.unique(found["labels"], return_inverse=True)
            found = {"labels": labels, "classes": list(map(str, ids.tolist())), "category_ids": ids.tolist()}
        labels = found.pop("labels", np.zeros(len(rows), np.int64))
        table = replace(table, **found or {"classes": ["object"]})
        columns = {"boxes": corners, "labels": labels}
        form = f"boxes.format says {boxes.format}"
        images = image_of[rows[is_box]]
        return with_objects(table, scan_log, images, columns, form, relative=boxes.relative, keep_empty=self.keep_empty)


def _check_repeated_images(table: Table, image_of: Array, selection: _Selection, scan_log: ScanLog) -> None:
    """Each row is a sample. Rows that differ only in their label are more likely one image with several."""
    counts = np.bincount(image_of)
    labels: dict[tuple[object, ...], object] = {}
    rows = np.flatnonzero(counts[image_of] > 1)
    for row, label in zip(rows.tolist(), map(str, table.labels_of(rows)), strict=True):  # as text, NaN equals NaN
        sample = (image_of[row], *(column[row : row + 1].tobytes() for column in table.extras.values()))
        if labels.setdefault(sample, label) != label:
            raise ConfigError(
                f"{selection.place(row)} names {table.describe(row)} again, with another label. For objects, set "
                "`boxes`. For several labels, list a column for each class under `label`. If each row is a sample, "
                "name a column that tells them apart under `extras`."
            )
    if len(rows):
        again = np.setdiff1d(rows, np.unique(image_of, return_index=True)[1])
        scan_log.warn("rows that name an image again, used", selection.place(again[0]), len(again))


def _files(cells: list[str], root: Path, scan_log: ScanLog) -> list[str]:
    """The file that each cell names, by its path or by an id that lacks the suffix."""
    names = list(map(clean_path, cells))
    if all(is_map(name) or "://" in name for name in names):
        return found_under(root, names, scan_log)
    present = scan_log.files_under(root)
    exact, images = set(present), ByStem(filter(is_image, present))
    stems = Counter(map(stem_of, filter(is_image, present)))
    # A spreadsheet drops the leading zeros of an id.
    unpadded: dict[str, list[str]] = {}
    for stem, name in images.exact.items():
        if (bare := os.path.basename(stem)).isdecimal():
            unpadded.setdefault(bare.lstrip("0"), []).append(name)

    def file_of(name: str) -> str | None:
        if is_image(name) or name in exact:
            return name
        alike = unpadded.get(name.removesuffix(".0").lstrip("0"), [])
        file = images.get(name) or (alike[0] if len(alike) == 1 else None)
        if file and stems[stem_of(file)] > 1:
            raise ConfigError(f"{root} has several images for the id {name!r}, such as {file}. Give whole file names.")
        return file

    files = list(map(file_of, names))
    missing = [name for name, file in zip(names, files, strict=True) if file is None]
    if len(missing) == len(names):
        raise ConfigError(f"{root} has no image for any id, such as {missing[0]!r:.80}. Set root to their folder.")
    if missing:
        scan_log.warn("ids without an image, or with several, which cannot be loaded", missing[0], len(missing))
    return [file or name for name, file in zip(names, files, strict=True)]
