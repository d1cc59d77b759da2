"""The index of one stream. It holds flat arrays only, so every worker maps the same copy."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from prefetch.system.arrays import Array


def text_column(texts: Iterable[str]) -> Array:
    return np.array([text.encode(errors="surrogateescape") for text in texts], dtype=np.bytes_)


def texts(column: Array) -> list[str]:
    return [text.decode(errors="surrogateescape") for text in column.tolist()]


def on_disk(root: Path | None, name: str) -> str:
    """macOS writes an accent as a letter of its own (NFD), and most annotation tools do not (NFC)."""
    start = "" if name.startswith("/") else f"{root}/"
    forms = () if name.isascii() else (name, normalize("NFD", name), normalize("NFC", name))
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


@dataclass(frozen=True)
class ObjectTable:
    """Every object of a dataset, grouped by image."""

    bounds: Array  # (images + 1,): image i has the objects bounds[i] to bounds[i + 1]
    columns: dict[str, Array]  # `boxes` (xyxy), `labels`, `iscrowd`, `area`, and perhaps `difficult` and `keypoints`
    outlines: Ragged | None = None  # see `prefetch.workers.targets.mask_shapes`
    has_masks: bool = False  # whether the outlines are delivered
    relative: bool = False  # whether coordinates are shares of the image's size, and not pixels


@dataclass(frozen=True)
class Table:
    count: int
    root: Path | None = None  # where `names` start from, if they are files
    names: Array | None = None
    ids: Array | None = None
    labels: Array | None = None
    classes: list[Any] = field(default_factory=list)  # what each label stands for, if the dataset says
    category_ids: list[Any] = field(default_factory=list)
    named_labels: bool = False  # whether labels are our own numbers for `classes`, and not stored in the dataset
    sizes: Array | None = None  # (count, 2) width and height, 0 where unknown
    sizes_bind: bool = False  # whether a picture of another size is an error
    objects: ObjectTable | None = None
    mirrored_keypoints: Array | None = None  # (classes, K): the keypoint that each one becomes in a mirror
    maps: dict[str, Array] = field(default_factory=dict)  # each sample's file in the map's folder; empty if missing
    extras: dict[str, Array] = field(default_factory=dict)  # a row for each sample
    lookups: dict[str, Array] = field(default_factory=dict)  # a row for each label
    pixels: Array | None = None  # (count, H, W, C), for formats that cannot be read in place
    gives_samples: bool = False  # whether the user's dataset is known to give `Sample`s
    records: Ragged | None = None  # those samples, pickled, if it has listed them
    records_hash: str = ""
    renumbered: Array | None = None  # each of that dataset's own class numbers in the reference stream
    members: Array | None = None  # the samples that the stream uses, if not all

    def used(self) -> Array:
        return np.arange(self.count) if self.members is None else self.members

    def names_of(self, indices: Array) -> list[str]:
        return list(map(str, indices.tolist())) if self.names is None else texts(self.names[indices])

    def ids_of(self, indices: Array) -> list[Any]:
        ids = indices if self.ids is None else self.ids[indices]
        return list(map(json.loads, texts(ids))) if ids.dtype.kind == "S" else list(ids.tolist())

    def path(self, index: int) -> str:
        assert self.names is not None
        return on_disk(self.root, self.names[index].decode(errors="surrogateescape"))

    def hash(self) -> str:
        """Of the relative names and the annotations: it does not change when the dataset moves."""
        arrays = [self.names, self.ids, self.labels, self.members, *self.extras.values(), *self.lookups.values()]
        arrays += self.maps.values()
        if self.objects:
            arrays += [self.objects.bounds, *self.objects.columns.values()]
            arrays += [self.objects.outlines.values] if self.objects.outlines else []
        hashed = hashlib.sha256(str((self.count, self.classes if self.named_labels else None)).encode())
        hashed.update(self.records_hash.encode())
        for array in arrays:
            hashed.update(b"-" if array is None else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return hashed.hexdigest()[:16]
