"""Gives the labels of every stream one meaning, the reference stream's."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array
from prefetch.system.inputs import stamp
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import BuiltInSource, Labelled
from prefetch.workers.sources.label_texts import plain_spelling
from prefetch.workers.sources.npz import load_numpy
from prefetch.workers.storage.packs import local_copy

_MOST_CLASSES = 1 << 22  # above this, stored labels are taken for ids and not for class numbers
_ON_ITS_OWN = "To number each stream by itself, set reference: null"


def _used(table: Table) -> Array:
    """The distinct labels of the samples that the stream uses."""
    if table.gives_samples:
        return np.arange(len(table.classes))
    if table.labels is None:
        return np.unique(table.objects.columns["labels"]) if table.objects else np.empty(0, np.int64)
    labels = table.labels if table.members is None else table.labels[table.members]
    if not len(labels) or labels.min() < 0 or labels.max() >= _MOST_CLASSES:
        return np.unique(labels)
    is_used = np.zeros(_MOST_CLASSES, bool)  # far quicker than sorting
    is_used[labels] = True
    return np.flatnonzero(is_used)


def with_subset(table: Table, source: BuiltInSource, scan_log: ScanLog) -> Table:
    if not isinstance(source, Labelled):
        return table
    if table.labels is None and (source.subset or source.one_hot or source.lookup or source.relabel != "none"):
        raise ConfigError("subset, relabel, one_hot and lookup need labels, and the source has none.")
    if source.subset is None or table.labels is None:
        return table
    bounds, wanted = source.subset.labels, source.subset.identities or 0
    if bounds is None:
        identities = _used(table)
        if wanted > len(identities):
            raise ConfigError(f"subset.identities is {wanted}, and the source has only {len(identities)}.")
        first = Draws.keyed(source.subset.seed, Topic.SUBSET).integers(len(identities) - wanted + 1).item()
        bounds = identities[first], identities[first + wanted - 1]
    inside = (bounds[0] <= table.labels) & (table.labels <= bounds[1])
    if len(outside := np.flatnonzero(~inside)):
        scan_log.count("samples outside the subset, left out", table.names_of(outside[:1])[0], len(outside))
    return replace(table, members=np.flatnonzero(inside))


def numbered(table: Table, reference: Table, source: BuiltInSource) -> Table:
    """`reference` has its subset, and is not yet numbered itself."""
    if table.named_labels and reference.named_labels:
        table, reference = renamed(table, reference), renamed(reference, reference)
    if table.label_rows is not None and reference.label_rows is not None and table.classes != reference.classes:
        raise ConfigError(f"its label columns are not those of the reference stream, in that order. {_ON_ITS_OWN}.")
    if not isinstance(source, Labelled) or table.labels is None:
        return table
    alike = reference.labels is not None and reference.named_labels == table.named_labels
    table = _relabelled(table, reference if alike else table, source)
    return replace(table, lookups={name: _lookup(table, source, name) for name in source.lookup})


def _told_apart(classes: list[Any]) -> list[tuple[Any, int]]:
    """Some exports give two classes one name."""
    seen: Counter[Any] = Counter()
    keys = []
    for name in (plain_spelling(str(name)) for name in classes):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def renamed(table: Table, reference: Table) -> Table:
    known = {key: number for number, key in enumerate(_told_apart(reference.classes))}
    numbers = np.array([known.get(key, -1) for key in _told_apart(table.classes)], np.int64)
    if strangers := [table.classes[label] for label in (_used(table) if -1 in numbers else ()) if numbers[label] < 0]:
        if len(table.classes) == 1 and table.root and table.labels is not None and (table.root / strangers[0]).is_dir():
            raise ConfigError(
                f"all its images lie in one subfolder, {strangers[0]!r}, which is no class of the reference stream. "
                "Sort them into a subfolder for each class or, if a file has their labels, use a list source with a "
                "path and a label on each line. For images without classes, set labels: none."
            )
        is_a_folder = table.root and table.labels is not None and (table.root / str(strangers[0])).is_dir()
        hint = " If its subfolders are no classes, set labels: none." if is_a_folder else ""
        raise ConfigError(f"it has the class {strangers[0]!r}, which the reference stream lacks. {_ON_ITS_OWN}.{hint}")
    shared = np.flatnonzero(numbers >= 0)
    category_ids = list(reference.category_ids or range(len(known)))
    for shared_name in shared if table.category_ids else ():
        category_ids[numbers[shared_name]] = table.category_ids[shared_name]

    objects, mirrors = table.objects, table.mirrored_keypoints
    is_same = np.array_equal(numbers, np.arange(len(known)))
    if objects and not is_same:
        if mirrors is not None:
            mirrors = mirrors[np.argmax(numbers == np.arange(len(known))[:, None], axis=1)]
        columns = objects.columns | {"labels": numbers[objects.columns["labels"]]}
        objects = replace(objects, columns=columns)
    if table.gives_samples:
        table = replace(table, renumbered=numbers if table.renumbered is None else numbers[table.renumbered])
    labels = table.labels if table.labels is None or is_same else numbers[table.labels]
    return replace(
        table,
        parts=tuple(renamed(part, reference) if part.classes else part for part in table.parts),
        labels=labels,
        objects=objects,
        mirrored_keypoints=mirrors,
        classes=reference.classes,
        category_ids=category_ids,
    )


def _relabelled(table: Table, reference: Table, source: Labelled) -> Table:
    assert table.labels is not None
    known = _used(reference)
    used = known if table is reference else _used(table)
    if source.relabel != "contiguous":
        first = known[0] if source.relabel == "from_zero" else 0
        stop = max(known[-1] + 1, len(table.classes))
        if first <= known[0] and int(stop) - int(first) <= _MOST_CLASSES:
            known = np.arange(first, stop)
        elif source.one_hot or source.relabel == "from_zero":
            raise ConfigError(f"its labels run from {known[0]} to {known[-1]}. Set relabel: contiguous.")
    strangers = np.setdiff1d(used, known)
    if len(strangers) and (source.one_hot or source.relabel != "none"):
        raise ConfigError(f"it has the label {strangers[0]}, which the reference stream lacks. {_ON_ITS_OWN}.")
    stored = known.tolist()
    return replace(
        table,
        labels=table.labels if source.relabel == "none" else np.searchsorted(known, table.labels),
        classes=[table.classes[value] if 0 <= value < len(table.classes) else value for value in stored],
        category_ids=stored,
    )


def _lookup(table: Table, source: Labelled, name: str) -> Array:
    rows, used = load_numpy(local_copy(file := source.lookup[name], stamp(file), lambda: None)), _used(table)
    if not isinstance(rows, np.ndarray) or not rows.ndim:
        raise ConfigError(f"{source.lookup[name]} must be an .npy file with a row for each label.")
    if used[0] < 0 or used[-1] >= len(rows):
        raise ConfigError(
            f"{source.lookup[name]} has {len(rows)} rows, and the labels run from {used[0]} to {used[-1]}. "
            "Row n belongs to label n, after any relabel."
        )
    return np.array(rows)
