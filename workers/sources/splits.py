"""Cuts a source into parts, such as one for training and one for validation.

Each sample has a place from 0 to 1, and a part holds the places of its range. Except by `class`, a place is the hash of
one key, such as the file's name, so no other sample has a say in it. Checkpoints rely on these keys and draws.
"""

import posixpath
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from unicodedata import normalize

import numpy as np

from prefetch.config.validation import suggestion
from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array, crc32
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.file_names import IMAGE_SUFFIXES, is_image

_ROBOFLOW_COPY = re.compile(rf"(_({'|'.join(IMAGE_SUFFIXES)}))?\.rf\.\w+.*", re.IGNORECASE)


def with_part(table: Table, source: BuiltInSource) -> Table:
    if source.part is None or not table.count:
        return table
    start, end = source.part
    if start >= end:
        raise ConfigError(f"part is {[start, end]}, which holds nothing. Give its start and its end, such as [0, 0.8].")
    if source.part_by == "class":
        places = _places_by_class(table)
    else:
        places = Draws.keyed(Topic.PART, _keys(table, source, source.part_by)).uniform(1)[:, 0]
    members = np.flatnonzero((start <= places) & (places < end))
    if source.part_by == "name":
        _require_enough_names(places, len(members) / table.count, end - start)
    return replace(table, members=members if table.members is None else np.intersect1d(members, table.members, True))


def _keys(table: Table, source: BuiltInSource, part_by: str) -> Array:
    """A number for each sample. Those with the same number stay together."""
    if part_by not in ("name", "folder"):
        return _hashes(_column_values(table, part_by))
    if table.parts:
        # A source that is a part already fills only a range of its usual places, so it gets others.
        pairs = zip(table.parts, source.parts.values(), strict=True)
        return np.concatenate([_keys(part_source, inner, part_by) + bool(inner.part) for part_source, inner in pairs])
    names = source.sample_names(table)
    if part_by == "folder":
        return _hashes(_folders(list(names or ()), source.has_class_folders(table)))
    if names is not None:
        return _hashes(map(_bare_name, names))
    return np.arange(table.count, dtype=np.uint64) if table.pixels is None else _pixel_hashes(table.pixels)


def _hashes(keys: Iterable[str]) -> Array:
    encoded = (normalize("NFC", key).encode(errors="surrogateescape") for key in keys)
    return np.fromiter(map(zlib.crc32, encoded), np.uint64)


def _bare_name(name: str) -> str:
    """Without what changes when a file is moved, converted, signed anew, or augmented by Roboflow."""
    if "?" in name and is_image(unsigned := name.partition("?")[0]):
        name = unsigned
    name = name.rpartition("/")[2]
    if is_image(name):
        name = name.rpartition(".")[0]
    return _ROBOFLOW_COPY.sub("", name) if ".rf." in name else name


def _pixel_hashes(pixels: Array) -> Array:
    """Equal images are counted through, so that a set with many blank ones can still be cut."""
    seen: Counter[int] = Counter()
    hashes = np.empty(len(pixels), np.uint64)
    for row, checksum in enumerate(map(crc32, pixels)):
        hashes[row] = seen[checksum] << 32 | checksum
        seen[checksum] += 1
    return hashes


def _folders(names: list[str], has_class_folders: bool) -> Iterator[str]:
    if not any("/" in name for name in names):
        raise ConfigError("part_by is folder, and no sample lies in a subfolder. Use name, or a column of the extras.")
    for name in names:
        folder = posixpath.dirname(name.partition("?")[0] if "://" in name else name)
        if folder.startswith("/") or "://" in folder:  # what is above it changes when the data moves
            yield posixpath.basename(folder)
        else:  # cat/ann and dog/ann are one group
            yield folder.split("/", 1)[-1] if has_class_folders else folder


def _column_values(table: Table, name: str) -> Iterator[str]:
    """As texts, since one more row can turn a column of whole numbers into floats or texts."""
    if name not in table.extras:
        choices = suggestion(name, ["name", "class", "folder", *table.extras])
        raise ConfigError(f"part_by is {name!r}, which is not among the source's extras. {choices}")
    if table.extras[name].ndim > 1:
        raise ConfigError(f"part_by is {name!r}, which has several values a sample, and needs one.")
    for row, value in enumerate(table.extras[name].tolist()):
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value).removesuffix(".0")
        if text in ("", "nan"):
            raise ConfigError(f"part_by is {name!r}, and {table.names_of(np.array([row]))[0]} has no value there.")
        yield text


def _require_enough_names(places: Array, share: float, wanted_share: float) -> None:
    """Where every folder has the same few file names, they cannot be shared out in proportion."""
    is_far_off = share < wanted_share / 2 or 1 - share < (1 - wanted_share) / 2
    if is_far_off and 4 * (names := len(np.unique(places))) <= len(places):
        raise ConfigError(
            f"its {len(places):,} samples have only {names:,} different file names, so its part would hold {share:.0%} "
            f"of them and not {wanted_share:.0%}. Set part_by to folder, to class, or to a column of the extras."
        )


def _places_by_class(table: Table) -> Array:
    """Each class is shuffled, in one fixed way, and spread evenly from 0 to 1."""
    draws = Draws.keyed(Topic.PART)
    shuffled = draws.child(0).permutation(table.count)  # of all, so that parts with other subsets share nothing either
    strata = _strata(table)[shuffled]
    order = np.argsort(strata, kind="stable")
    _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    # Each class has an offset of its own, so that tiny ones do not all fall into the same part.
    offsets = draws.child(1).uniform(len(counts))[0] * 0.998 + 0.001
    places = np.empty(table.count)
    places[shuffled[order]] = (np.arange(table.count) + np.repeat(offsets - starts, counts)) / np.repeat(counts, counts)
    return places


def _strata(table: Table) -> Array:
    """Each sample's label or, with objects, its rarest class."""
    if table.labels is not None:
        return table.labels
    if table.label_rows is not None:
        return np.asarray(table.label_rows.argmax(axis=1))
    if not table.objects:
        return np.zeros(table.count, np.int64)
    labels = table.objects.columns["labels"]
    by_rarity = np.argsort(np.argsort(np.bincount(labels), kind="stable"))
    strata = np.full(table.count, len(by_rarity))
    np.minimum.at(strata, np.repeat(np.arange(table.count), np.diff(table.objects.bounds)), by_rarity[labels])
    return strata
