"""From a source's settings to its table: the scan or its saved result, the samples that are used, and their maps."""

import os
from dataclasses import replace

import numpy as np

from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws, Topic
from prefetch.system.arrays import Array, crc32
from prefetch.system.object_storage import can_be_listed, is_url
from prefetch.system.paths import common_folder, path_of
from prefetch.system.settings import stated
from prefetch.workers.index.census import Census, summary
from prefetch.workers.index.saved import SavedIndex
from prefetch.workers.index.table import Table, Versions, on_disk, texts
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.labels import with_subset
from prefetch.workers.sources.map_files import with_maps
from prefetch.workers.sources.patterns import folder_of

_APPLIED_LATER = ("part", "subset", "relabel", "one_hot", "lookup", "exif")


def scanned(source: BuiltInSource, census: Census) -> Table:
    def scan(census: Census) -> Table:
        for file in source.files():
            census.stamp(file)
        return source.with_local_files(census.stamp, census.recorder).scan(census)

    if source.saves_its_index:
        settings = {key: value for key, value in stated(source).items() if key not in _APPLIED_LATER}
        home = folder_of(path_of(source.origin()))
        base = common_folder([home, *source.paths().values()]) or home
        turns = census.boxes_will_turn and bool(getattr(source, "targets", ()))
        table = SavedIndex([settings, turns], base, home, census).table(scan)
    else:
        table = scan(census)
    for file in source.files():
        census.stamp(file)
    table = with_maps(_with_part(with_subset(table, source, census), source, census), source, census)
    if not table.used_count:
        reasons = f" It found {summary(census.tallies)}." if census.tallies else ""
        raise ConfigError(f"{source.origin()} gives no samples{' in its part' * bool(source.part)}.{reasons}")
    if table.root is None and not table.parts:  # its files hold the pixels
        for file in source.files():
            census.pinned.stamps |= {} if is_url(file) else {str(file): census.stamp(file)}
    return _with_versions(table, source, census)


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


def _with_part(table: Table, source: BuiltInSource, census: Census) -> Table:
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


def _with_versions(table: Table, source: BuiltInSource, census: Census) -> Table:
    """Lists the folders of images in object storage, so that a later change to one is noticed."""
    if table.root is not None and table.names is not None:
        is_far = is_url(table.root) or any(map(is_url, texts(table.names[:: table.count // 1000 + 1])))
        folders = {os.path.dirname(on_disk(table.root, name)) for name in texts(table.names)} if is_far else set()
        census.list_all(sorted(folder for folder in folders if is_url(folder) and can_be_listed(folder)))
    stamps = census.listed_objects() | {str(file): census.stamp(file) for file in source.files() if is_url(file)}
    return replace(table, versions=Versions.of(stamps)) if stamps and not table.parts else table


def overlap_warnings(cuts: dict[tuple[str, int], int], others: dict[tuple[str, int], int]) -> list[str]:
    """`cuts` and `others` are those of two streams' censuses."""
    return [
        f"Two streams take parts of {origin} by different classes, so their parts share samples. "
        "Give both the same label or targets."
        for (origin, samples), order in cuts.items()
        if others.get((origin, samples), order) != order
    ]
