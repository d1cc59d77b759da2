"""Cuts a source into parts, such as one for training and one for validation."""

from dataclasses import replace

import numpy as np

from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array, crc32
from prefetch.workers.index.census import Census
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import BuiltInSource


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


def with_part(table: Table, source: BuiltInSource, census: Census) -> Table:
    """Each class is shuffled, in one fixed way, and spread evenly from 0 to 1. Checkpoints rely on these draws."""
    if (part := source.part) is None:
        return table
    if part[0] >= part[1]:
        raise ConfigError(f"part is {list(part)}, which holds nothing. Give its start and its end, such as [0, 0.8].")
    draws = Draws.keyed(Topic.PART)
    shuffled = draws.child(0).permutation(table.count)  # of all, so that parts with other filters share nothing either
    strata = _strata(table)[shuffled]
    order = np.argsort(strata, kind="stable")
    samples = table.count if table.names is None else crc32(table.names)
    census.cuts[source.origin(), samples] = crc32(order)
    _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    # Each class has an offset of its own, so that tiny ones do not all fall into the same part.
    offsets = draws.child(1).uniform(len(counts))[0] * 0.998 + 0.001
    places = (np.arange(table.count) + np.repeat(offsets - starts, counts)) / np.repeat(counts, counts)
    members = np.sort(shuffled[order][(part[0] <= places) & (places < part[1])])
    return replace(table, members=members if table.members is None else np.intersect1d(members, table.members, True))


def overlap_warnings(cuts: dict[tuple[str, int], int], others: dict[tuple[str, int], int]) -> list[str]:
    """`cuts` and `others` are those of two streams' censuses."""
    return [
        f"Two streams take parts of {origin} by different classes, so their parts share samples. "
        "Give both the same label or targets."
        for (origin, samples), order in cuts.items()
        if others.get((origin, samples), order) != order
    ]
