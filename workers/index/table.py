"""The index of one stream. It holds flat arrays only, so every worker maps the same copy."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from unicodedata import normalize

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.object_storage import Stamp, can_be_listed, is_url, number_of
from prefetch.system.paths import normalized
from prefetch.system.url_secrets import holds_secret, public_name, public_names, shown

Label = int | tuple[float, ...]  # a class, or a number for each class

LOOSE = -1  # in place of a span: the table only names this image, though it holds others

_BLOCK = 1 << 14  # rows, so that temporary arrays stay small


def text_column(texts: Iterable[str]) -> Array:
    return np.array([text.encode(errors="surrogateescape") for text in texts], dtype=np.bytes_)


def texts(column: Array) -> list[str]:
    return [text.decode(errors="surrogateescape") for text in column.tolist()]


def has_secrets(column: Array | None, are_on_the_web: bool = False) -> bool:
    """Whether it is a column of texts, and one is a URL with a password or a query."""
    if column is None or column.dtype.kind != "S":
        return False
    for first in range(0, len(column), _BLOCK):
        block = column[first : first + _BLOCK].tobytes()
        if (b"?" in block and are_on_the_web) or ((b"?" in block or b"@" in block) and holds_secret(block)):
            return True
    return False


def on_disk(root: Path | None, name: str) -> str:
    """macOS writes an accent as a letter of its own (NFD), and most annotation tools do not (NFC)."""
    start = "" if name.startswith("/") or (":" in name and (is_url(name) or os.path.isabs(name))) else f"{root}/"
    if "../" in name and is_url(start):  # in object storage, .. is a name like any other
        return normalized(start + name)
    forms = () if name.isascii() or is_url(start + name) else (name, normalize("NFD", name), normalize("NFC", name))
    return start + next((form for form in forms if os.path.exists(start + form)), name)


def id_column(ids: Sequence[Any]) -> Array:
    """int64 where that loses nothing, and otherwise each id as JSON, which keeps its type."""
    if all(type(value) is int and abs(value) < 2**63 for value in ids):
        return np.array(ids, np.int64)
    return text_column(map(json.dumps, ids))


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths."""

    values: Array
    bounds: Array  # (rows + 1,)

    @classmethod
    def of(cls, rows: Sequence[Array], dtype: type) -> "Ragged":
        values: Array = np.concatenate([np.empty(0, dtype), *rows], dtype=dtype, casting="unsafe")
        return cls(values, np.cumsum([0, *map(len, rows)]))

    def __getitem__(self, row: int) -> Array:
        return self.values[self.bounds[row] : self.bounds[row + 1]]

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([[0], *(np.diff(part.bounds) for part in parts)])
        return cls(np.concatenate([part.values for part in parts]), np.cumsum(lengths))

    def taken(self, rows: Array) -> "Ragged":
        starts, lengths = self.bounds[rows], np.diff(self.bounds)[rows]
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        values = np.empty(bounds[-1], self.values.dtype)
        for first in range(0, len(rows), _BLOCK):
            last = min(first + _BLOCK, len(rows))
            shifts = np.repeat(starts[first:last] - bounds[first:last], lengths[first:last])
            values[bounds[first] : bounds[last]] = self.values[shifts + np.arange(bounds[first], bounds[last])]
        return Ragged(values, bounds)


@dataclass(frozen=True)
class Pack:
    """A file, or a row group of one, that holds many images."""

    path: str
    stamp: Stamp
    size: int  # bytes, when unpacked
    kind: Literal["plain", "compressed", "column"] = "plain"
    column: str = ""
    group: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", self.stamp and tuple(self.stamp))  # JSON makes it a list


@dataclass(frozen=True)
class Packs:
    """Where each sample's bytes lie. The samples of a pack stand side by side."""

    files: list[Pack]
    bounds: Array  # (packs + 1,): pack i has the samples bounds[i] to bounds[i + 1]
    spans: Array  # (count, 2): the offset and the length or, in a column, the row and 0. LOOSE for a file.

    def numbers(self, indices: Array | int) -> Array:
        return np.searchsorted(self.bounds, indices, side="right") - 1

    def holds(self, index: int) -> bool:
        return bool(self.spans[index, 0] != LOOSE)

    def taken(self, rows: Array) -> "Packs":
        """`rows` do not fall."""
        return Packs(self.files, np.searchsorted(rows, self.bounds), self.spans[rows])

    def span(self, index: int) -> tuple[int, int, int]:
        start, length = self.spans[index].tolist()
        return int(self.numbers(index)), start, length


@dataclass(frozen=True)
class Versions:
    """The stamps that objects in object storage were listed with."""

    keys: Array  # a hash of each URL, sorted
    stamps: Array  # (objects, 2)

    @classmethod
    def of(cls, stamps: dict[str, Stamp]) -> "Versions":
        rows = np.array(sorted((number_of(url), *one) for url, one in stamps.items() if one), np.int64).reshape(-1, 3)
        return cls(rows[:, 0].copy(), rows[:, 1:].copy())

    def get(self, url: str) -> Stamp:
        place = int(np.searchsorted(self.keys, key := number_of(url)))
        return tuple(self.stamps[place].tolist()) if key in self.keys[place : place + 1] else None


@dataclass(frozen=True)
class ObjectTable:
    """Every object of a dataset, grouped by image."""

    bounds: Array  # (images + 1,): image i has the objects bounds[i] to bounds[i + 1]
    columns: dict[
        str, Array
    ]  # `boxes` (xyxy), `labels`, `iscrowd`, `area`; perhaps `difficult`, `keypoints`, `corners`
    outlines: Ragged | None = None  # see `prefetch.workers.targets.mask_shapes`
    has_masks: bool = False  # whether the outlines are delivered
    relative: bool = False  # whether coordinates are shares of the image's size, and not pixels


@dataclass(frozen=True)
class Tiling:
    """Where the samples of a table lie, if they are tiles."""

    whole: "Table"  # of the images
    sizes: Array  # (images, 2) width and height
    images: Array  # (tiles,) the place of each one's image
    rectangles: Array  # (tiles, 4) in that image


@dataclass(frozen=True)
class Clips:
    """Where the samples of a table come from, if they are clips."""

    whole: "Table"  # of the videos
    videos: Array  # (clips,) the place of each one's video
    numbers: Array  # (clips,) which of that video's clips each one is
    length: int  # frames


@dataclass(frozen=True)
class Table:
    count: int
    root: Path | None = None  # where `names` start from, if they are files
    names: Array | None = None
    secret_names: Array | None = None  # as listed, where `names` leave out the passwords and queries of URLs
    ids: Array | None = None
    labels: Array | None = None
    label_rows: Array | None = None  # (count, classes) float32, where an image has several labels
    classes: list[Any] = field(default_factory=list)  # what each label stands for, if the dataset says
    category_ids: list[Any] = field(default_factory=list)
    named_labels: bool = False  # whether labels are our own numbers for `classes`, and not stored in the dataset
    sizes: Array | None = None  # (count, 2) width and height, 0 where unknown
    sizes_bind: bool = False  # whether a picture of another size is an error
    objects: ObjectTable | None = None
    mirrored_keypoints: Array | None = None  # (classes, K): the keypoint that each one becomes in a mirror
    maps: dict[str, Array] = field(default_factory=dict)  # each sample's file in the map's folder; empty if missing
    map_packs: dict[str, Packs] = field(default_factory=dict)  # for maps that lie in tars or tables
    map_surveys: dict[str, Any] = field(default_factory=dict)  # see `prefetch.workers.targets.map_survey`
    extras: dict[str, Array] = field(default_factory=dict)  # a row for each sample
    lookups: dict[str, Array] = field(default_factory=dict)  # a row for each label
    pixels: Array | None = None  # (count, H, W, C), for formats that cannot be read in place
    unwritten: Array | None = None  # (count,) bool: the samples for which an HDF5 file holds nothing, if any
    packs: Packs | None = None  # for images that lie in tars or tables
    tiling: Tiling | None = None
    frame_tables: Ragged | None = None  # of videos. See `prefetch.workers.video.frame_table`.
    clips: Clips | None = None
    versions: Versions | None = None
    commits: dict[str, list[str]] = field(default_factory=dict)  # at which repositories behind hf:// were listed
    parts: tuple["Table", ...] = ()  # those that a mix joins
    gives_samples: bool = False  # whether the user's dataset is known to give `Sample`s
    samples_have_labels: bool = False  # whether the first has one. An empty batch takes its form from that sample.
    sample_map_kinds: dict[str, str] = field(default_factory=dict)  # of the first
    records: Ragged | None = None  # those samples, pickled, if it has listed them
    records_hash: str = ""
    renumbered: Array | None = None  # each of that dataset's own class numbers in the reference stream
    members: Array | None = None  # the samples that the stream uses, if not all
    saved_hash: tuple[str, list[Any]] | None = None  # with what it was made of, so that it counts only for the same

    def used(self) -> Array:
        return np.arange(self.count) if self.members is None else self.members

    @property
    def used_count(self) -> int:
        return self.count if self.members is None else len(self.members)

    @property
    def picture_count(self) -> int:
        """About how many different pictures an epoch decodes. Tiles share their image's, unless that is a TIFF."""
        if self.clip_length:
            return self.used_count * self.clip_length
        if self.parts:
            return min(self.used_count, sum(part.picture_count for part in self.parts))
        is_shared = self.tiling and not self.names_of(np.array([0]))[0].lower().endswith((".tif", ".tiff"))
        return self.tiling.whole.used_count if self.tiling and is_shared else self.used_count

    @property
    def clip_length(self) -> int:
        """How many frames each sample has, or 0 without videos."""
        return max(table.clips.length if table.clips else 0 for table in (self, *self.parts))

    @property
    def clip_shape(self) -> tuple[int, ...]:
        """The T axis, if a batch has one."""
        return (self.clip_length,) if self.clip_length > 1 else ()

    def tiles_of(self, indices: Array) -> Array | None:
        """(N, 4) in their images, with zeros for samples that are no tiles. None if it has no tiles at all."""
        if not any(part.tiling for part in self.parts):
            return None if self.tiling is None else self.tiling.rectangles[indices]
        tilings = [(self.parts[number].tiling, row) for number, row in map(self.locate, indices.tolist())]
        return np.array([one.rectangles[row] if one else [0] * 4 for one, row in tilings], np.int64).reshape(-1, 4)

    def locate(self, index: int) -> tuple[int, int]:
        """In a mix, the number of a sample's part and its place there."""
        for number, part in enumerate(self.parts):
            if index < part.count:
                return number, index
            index -= part.count
        raise IndexError(index)

    def names_of(self, indices: Array) -> list[str]:
        if self.parts:
            return [self.parts[n].names_of(np.array([row]))[0] for n, row in map(self.locate, indices.tolist())]
        return list(map(str, indices.tolist())) if self.names is None else texts(self.names[indices])

    def ids_of(self, indices: Array) -> list[Any]:
        if self.parts:
            return [self.parts[n].ids_of(np.array([row]))[0] for n, row in map(self.locate, indices.tolist())]
        ids = indices if self.ids is None else self.ids[indices]
        if ids.dtype.kind != "S":
            return list(ids.tolist())
        return [public_name(one) if isinstance(one, str) else one for one in map(json.loads, texts(ids))]

    def labels_of(self, indices: Array) -> list[Label | None]:
        if self.label_rows is not None:
            return list(map(tuple, self.label_rows[indices].tolist()))
        return [None] * len(indices) if self.labels is None else list(self.labels[indices].tolist())

    @property
    def _starts_on_the_web(self) -> bool:
        return is_url(self.root) and not can_be_listed(str(self.root))

    @property
    def names_have_secrets(self) -> bool:
        return has_secrets(self.names, self._starts_on_the_web)

    def with_public_names(self) -> "Table":
        if self.names is None or not self.names_have_secrets:
            return self
        start = f"{self.root}/" if self._starts_on_the_web else ""
        listed = [(name, "" if is_url(name) else start) for name in texts(self.names)]
        public = public_names(own_start + name for name, own_start in listed)
        names = text_column(public[own_start + name].removeprefix(own_start) for name, own_start in listed)
        return replace(self, names=names, secret_names=self.names)

    @property
    def listed_names(self) -> Array | None:
        """For requests and hashes only."""
        return self.names if self.secret_names is None else self.secret_names

    def path(self, index: int) -> str:
        """Show it only through `describe`, since it may hold a secret."""
        names = self.listed_names
        assert names is not None
        return on_disk(self.root, names[index].decode(errors="surrogateescape"))

    def version(self, url: str) -> Stamp:
        """The stamp that an object in object storage was listed with, if it was."""
        return self.versions.get(url) if self.versions else None

    def describe(self, index: int) -> str:
        """Of a sample that is a file, or lies in a pack."""
        if self.packs is None or not self.packs.holds(index):
            name = "" if self.secret_names is None else self.names_of(np.array([index]))[0]
            return name if is_url(name) else shown(self.path(index))
        return f"{self.packs.files[self.packs.span(index)[0]].path}: {self.names_of(np.array([index]))[0]}"

    def hashed_parts(self) -> list[Any]:
        arrays = [self.listed_names, self.ids, self.labels, self.members]
        arrays += [*self.extras.values(), *self.lookups.values(), *self.maps.values()]
        arrays += [] if self.label_rows is None else [self.label_rows]
        if self.objects:
            arrays += [self.objects.bounds, *self.objects.columns.values()]
            arrays += [self.objects.outlines.values] if self.objects.outlines else []
        heading = str((self.count, self.classes if self.named_labels else None))
        return ["".join([heading, self.records_hash, *(part.hash() for part in self.parts)]), *arrays]

    def hash(self) -> str:
        """Of the relative names and the annotations: it does not change when the dataset moves."""
        heading, *arrays = self.hashed_parts()
        known, (known_heading, *known_arrays) = self.saved_hash or ("", [None])
        if heading == known_heading and list(map(id, arrays)) == list(map(id, known_arrays)):
            return known
        hashed = hashlib.sha256(heading.encode())
        for array in arrays:
            hashed.update(b"-" if array is None else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return hashed.hexdigest()[:16]
