"""Reads the wanted columns of one CSV, JSON Lines, Parquet or Arrow file. Images that it holds stay where they are."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import is_url
from prefetch.workers.index.scan_log import folded
from prefetch.workers.index.table import LOOSE, Pack
from prefetch.workers.sources.file_names import is_image
from prefetch.workers.sources.text_files import read_text
from prefetch.workers.storage.arrow import (
    arrow_buffer,
    arrow_table,
    bytes_of,
    is_parquet,
    offsets_in,
    parquet_file,
    pyarrow,
)

MAX_TITLE_LINES = 100

_TEXT, _LINES, _ARROW = (".csv", ".tsv"), (".jsonl", ".ndjson"), (".arrow", ".feather")


Column = str | int  # its name, or its number from 0

_PARTITION = re.compile(r"([^=]+)=(.*)")  # Hive's folders, such as label=cat
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class HeldImages(NamedTuple):
    """Where the bytes of a column of images lie."""

    packs: list[Pack]
    spans: Array  # (rows, 3): the pack, and the span in it, which is LOOSE for a row without bytes


@dataclass
class TableRows:
    path: str
    columns: dict[Column, Any]  # pyarrow's, by the names that the config uses
    numbers: Array  # of each row, as a spreadsheet shows it for a CSV, and else from 1
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the columns for which Hugging Face has them
    held: dict[Column, HeldImages] = field(default_factory=dict)

    @property
    def folder(self) -> str:
        """Where its relative paths start: its own folder, or the one above its partitions."""
        folder = os.path.dirname(self.path)
        while _PARTITION.fullmatch(os.path.basename(folder)):
            folder = os.path.dirname(folder)
        return folder


def partitions(path: str) -> dict[str, str | None]:
    """The columns that Hive keeps in the names of a file's folders."""
    matches = takewhile(bool, map(_PARTITION.fullmatch, reversed(path.replace(os.sep, "/").split("/")[:-1])))
    return {one[1]: None if one[2] == _NULL_PARTITION else unquote(one[2]) for one in matches if one}


def is_table(name: str) -> bool:
    """Hugging Face keeps the results of `map` beside a dataset, as cache-*.arrow."""
    is_known = is_parquet(name) or name.lower().endswith((*_TEXT, *_LINES, *_ARROW))
    return is_known and not os.path.basename(name).startswith("cache-")


def _spelling(name: str, known: Sequence[str]) -> str | None:
    """How the file spells a column's name."""
    exact = [one for one in known if one.strip() == name.strip()]
    matches = exact or [one for one in known if folded(one.strip()) == folded(name.strip())]
    if len(matches) > 1:
        raise ValueError(f"it has {len(matches)} columns named {name!r}")
    return matches[0] if matches else None


def _route(name: Column, known: Sequence[str], path: str) -> list[str]:
    """The column, and the keys within it, of a name such as `objects.bbox`."""
    if isinstance(name, int):
        if name >= len(known):
            raise ConfigError(f"{path} has no column {name}. It has {len(known)}, which count from 0.")
        return [known[name]]
    top, *inner = name.split(".")
    route = [whole] if (whole := _spelling(name, known)) is not None else [_spelling(top, known), *inner]
    if route[0] is None:
        raise ConfigError(f"{path} has no column {name!r}. {suggestion(name, [one.strip() for one in known])}")
    return route  # type: ignore[return-value]


def _within(column: Any, keys: Sequence[str]) -> Any:
    arrow = pyarrow()
    column = column.combine_chunks() if isinstance(column, arrow.ChunkedArray) and keys else column
    if keys and arrow.types.is_struct(column.type):
        return _within(pyarrow("compute").struct_field(column, keys[0]), keys[1:])
    if keys and not hasattr(column, "offsets"):
        raise ValueError(f"its column of {column.type} has no key {keys[0]!r}")
    return type(column).from_arrays(column.offsets, _within(column.values, keys)) if keys else column


def _class_names(schema: Any, route: list[str]) -> list[str]:
    feature = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for key in (*route, "names"):
        while isinstance(feature, list) or ("feature" in feature and key not in feature):  # a list of them
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        feature = feature.get(key, {})
    return list(map(str, feature))


def _header(text: str, wanted: Sequence[str], path: str) -> tuple[str, list[str], int, int]:
    """The separator, the columns, and the lines and the rows up to the first row that names all that is wanted."""
    nearest: tuple[int, int, list[str]] = (-1, 0, [])
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for number, cells in enumerate(islice(reader, MAX_TITLE_LINES), 1):
            found = sum(_spelling(name, cells) is not None for name in wanted)
            if found == len(wanted) and (len(cells) > 1 or len(wanted) == 1):
                return separator, cells, reader.line_num, number
            nearest = max(nearest, (found, len(cells), cells), key=lambda one: one[:2])
    missing = next(name for name in wanted if _spelling(name, nearest[2]) is None)
    if any(map(is_image, nearest[2])):
        raise ConfigError(f"{path} has no header. Give each column by its number from 0, as in image: 0.")
    raise ConfigError(f"{path} has no header with the column {missing!r}. {suggestion(missing, nearest[2])}")


def first_rows(text: str, count: int) -> tuple[str, list[list[str]]]:
    """The separator that gives the first row of a CSV the most cells, and so many rows."""
    readers = {one: csv.reader(io.StringIO(text), delimiter=one, skipinitialspace=True) for one in ",;\t|"}
    rows = {separator: list(islice(filter(any, reader), count)) for separator, reader in readers.items()}
    return max(rows.items(), key=lambda item: len(item[1][0]) if item[1] else 0)


def _numbered_columns(text: str, image: int) -> tuple[str, list[str], int, int]:
    """As `_header`, for columns that are given by number. A first row that alone names no image is skipped."""
    separator, rows = first_rows(text, 2)
    are_images = [is_image(cell.strip()) for row in rows for cell in row[image : image + 1]]
    has_header = are_images == [False, True]
    return separator, [f"column {number}" for number in range(len(rows[0]) if rows else 0)], has_header, has_header


def _require_closed_quotes(text: str, separator: str, path: str, before: int) -> None:
    """A cell may span lines, but one whose quote is never closed would swallow the rows after it."""
    try:
        for _ in csv.reader(io.StringIO(text), delimiter=separator, strict=True):
            before += 1
    except csv.Error:
        raise ConfigError(
            f"{path}, row {before + 1} has a cell that starts with a quote and does not end with one."
        ) from None


def _trimmed(column: Any) -> Any:
    """After a space, as in `a, "b"`, pyarrow takes quotes for a part of the cell."""
    compute = pyarrow("compute")
    column = compute.replace_substring_regex(column, r'^ +"([^"]*)" *$', r"\1")
    return compute.utf8_trim(compute.utf8_trim_whitespace(column), "\ufeff")


def _read_csv(path: str, stamp: Stamp, wanted: Sequence[Column]) -> TableRows:
    arrow, compute, arrow_csv = pyarrow(), pyarrow("compute"), pyarrow("csv")
    text = read_text(path, stamp).rstrip("\x1a\n") + "\n"
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole mask
    if names := [name for name in wanted if isinstance(name, str)]:
        separator, cells, lines, before = _header(text[: 1 << 20], names, path)
    else:
        separator, cells, lines, before = _numbered_columns(text[: 1 << 20], int(wanted[0]))
    positions = {name: str(cells.index(_route(name, cells, path)[0])) for name in wanted}
    skipped: list[int] = []

    def odd_row(row: Any) -> str:
        if row.text.strip(f'{separator}" \t'):
            cause = f"{row.actual_columns} cells, and the header {len(cells)}"
            problems.append(
                f"{path}, row {before + row.number} has {cause}. Put quotes around a cell with {separator!r}."
            )
        skipped.append(row.number)
        return "error" if problems else "skip"

    problems: list[str] = []
    try:
        table = arrow_csv.read_csv(
            arrow.py_buffer(text.split("\n", lines)[-1].encode() or b"\n"),
            arrow_csv.ReadOptions(
                column_names=list(map(str, range(len(cells)))), use_threads=False, block_size=1 << 24
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=odd_row
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(positions.values(), arrow.string()),
                include_columns=list({*positions.values()}),
            ),
        )
    except arrow.ArrowInvalid:
        if problems:
            raise ConfigError(problems[0]) from None
        raise
    if len(table) + len(skipped) < text.count("\n") - lines:
        _require_closed_quotes(text.split("\n", lines)[-1], separator, path, before)
    columns = {name: _trimmed(table[key]) for name, key in positions.items()}
    is_empty, is_header = (
        np.all(
            [compute.equal(columns[name], cells[int(key)].strip() * factor) for name, key in positions.items()], axis=0
        )
        for factor in (0, 1)
    )
    kept = ~is_empty & ~is_header  # files that were joined repeat their header
    numbers = np.delete(np.arange(len(table) + len(skipped)), np.array(skipped, int) - 1) + before + 1
    return TableRows(path, {name: column.filter(kept) for name, column in columns.items()}, numbers[kept])


def _objects(text: str) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            row = line
        if isinstance(row, dict):
            yield row
        elif row is not None:
            raise ValueError(f"line {number} is {line!r:.60}, and JSON Lines needs one whole object on each line")


def _column(name: str, values: list[Any]) -> Any:
    try:
        return pyarrow().array(values)
    except (pyarrow().ArrowException, OverflowError) as error:
        raise ValueError(f"the values of {name!r} are not of one type, such as all numbers ({error})") from None


def _read_json_lines(path: str, stamp: Stamp, wanted: Sequence[Column]) -> Any:
    """Columns that are not wanted stay empty, so their values need not be of one type."""
    tops = {folded(part.strip()) for name in map(str, wanted) for part in (name, name.split(".")[0])}
    wants_all = any(isinstance(name, int) for name in wanted)
    is_wanted: dict[str, bool] = {}
    rows = []
    for row in _objects(read_text(path, stamp)):
        is_wanted.update((key, wants_all or folded(key.strip()) in tops) for key in row if key not in is_wanted)
        rows.append({key: value for key, value in row.items() if is_wanted[key]})
    return pyarrow().table({key: _column(key, [row.get(key) for row in rows]) for key in is_wanted})


def _is_binary(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))


def _leaves(name: str, kind: Any) -> tuple[str | None, str | None]:
    """Of an image column, the part that holds bytes and the one that holds paths."""
    if pyarrow().types.is_struct(kind):
        return tuple(f"{name}.{key}" if kind.get_field_index(key) >= 0 else None for key in ("bytes", "path"))  # type: ignore[return-value]
    return (name, None) if _is_binary(kind) else (None, name)


def _parquet_packs(file: Any, path: str, stamp: Stamp, name: str, leaf: str) -> HeldImages | None:
    """None if the column holds only paths."""
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    place = [file.schema.column(number).path for number in range(len(file.schema))].index(leaf)
    chunks = [group.column(place) for group in groups]
    if all(chunk.statistics and chunk.statistics.null_count == chunk.num_values for chunk in chunks):
        return None
    packs = [Pack(path, stamp, chunk.total_uncompressed_size, "column", name, n) for n, chunk in enumerate(chunks)]
    counts = [group.num_rows for group in groups]
    rows = np.concatenate(list(map(np.arange, counts)))
    for number, chunk in enumerate(chunks):
        if chunk.statistics and chunk.statistics.null_count:
            is_null = bytes_of(file.read_row_group(number, [leaf])[name]).is_null().to_numpy()
            rows[sum(counts[:number]) :][: counts[number]][is_null] = LOOSE
    return HeldImages(packs, np.column_stack([np.repeat(np.arange(len(packs)), counts), rows, 0 * rows]))


def _arrow_packs(column: Any, data: Any, path: str, stamp: Stamp, name: str) -> HeldImages | None:
    if column.null_count == len(column):
        return None
    spans, is_null = [], column.is_null().to_numpy()
    for chunk in filter(len, column.chunks):
        values = None if pyarrow().types.is_binary_view(chunk.type) else chunk.buffers()[2]
        if values is None or not 0 <= values.address - data.address < data.size:  # it was compressed
            rows, pack = (
                np.where(is_null, LOOSE, np.arange(len(column))),
                Pack(path, stamp, column.nbytes, "column", name),
            )
            return HeldImages([pack], np.column_stack([0 * rows, rows, 0 * rows]))
        offsets = offsets_in(chunk) + (values.address - data.address)
        spans.append(np.column_stack([0 * offsets[1:], offsets[:-1], np.diff(offsets)]))
    return HeldImages([Pack(path, stamp, data.size)], np.where(is_null[:, None], (0, LOOSE, 0), np.concatenate(spans)))


def _read_typed(path: str, stamp: Stamp, images: Sequence[Column], others: Sequence[Column]) -> TableRows:
    file = data = None
    if is_parquet(path):
        schema = (file := parquet_file(path, stamp)).schema_arrow
    elif path.lower().endswith(_ARROW):
        schema = (table := arrow_table(data := arrow_buffer(path, stamp))).schema
    else:
        schema = (table := _read_json_lines(path, stamp, [*images, *others])).schema
    routes = {name: _route(name, schema.names, path) for name in (*images, *others)}
    to_read, held = {routes[name][0] for name in others}, {}
    for name in images:
        top = routes[name][0]
        with_bytes, with_paths = _leaves(top, schema.field(top).type) if len(routes[name]) == 1 else (None, top)
        if with_bytes and file:
            held[name] = _parquet_packs(file, path, stamp, top, with_bytes)
        elif with_bytes and data:
            held[name] = _arrow_packs(bytes_of(table[top]), data, path, stamp, top)
        if with_paths:
            routes[name] = routes[name] if with_paths == top else [top, "path"]
            to_read.add(with_paths)
        else:
            del routes[name]
    if file:
        table = file.read(list(to_read), use_threads=not is_url(path))
    count = file.metadata.num_rows if file else len(table)
    columns = dict.fromkeys(images, pyarrow().nulls(count, pyarrow().string()))
    columns |= {name: _within(table[route[0]], route[1:]) for name, route in routes.items()}
    names = {str(name): found for name in others if name in routes and (found := _class_names(schema, routes[name]))}
    return TableRows(path, columns, np.arange(count) + 1, names, {name: one for name, one in held.items() if one})


@contextmanager
def about_table(path: object) -> Iterator[None]:
    try:
        yield
    except (pyarrow().ArrowException, ValueError, csv.Error, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ConfigError(f"{path} cannot be read as a table: {str(error).rstrip('.')}.") from None


def read_rows(path: str, stamp: Stamp, images: Sequence[Column], others: Sequence[Column]) -> TableRows:
    """`images` are the columns that may hold images: the samples' own, and then their maps'."""
    constants = {name: value for name, value in partitions(path).items() if name in others}
    others = [name for name in others if name not in constants]
    with about_table(path):
        if is_parquet(path) or path.lower().endswith((*_LINES, *_ARROW, ".json")):
            rows = _read_typed(path, stamp, images, others)
        elif path.lower().endswith((".xlsx", ".xls", ".ods")):
            raise ValueError("it is a workbook. Save it as CSV")
        else:
            rows = _read_csv(path, stamp, list(dict.fromkeys([*images, *others])))
    for name, value in constants.items():
        rows.columns[name] = pyarrow().repeat(pyarrow().scalar(value, pyarrow().string()), len(rows.numbers))
    return rows
