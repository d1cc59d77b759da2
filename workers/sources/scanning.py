"""From a source's settings to its table: the scan or its saved result, the samples that are used, and their maps."""

import os
from dataclasses import replace

from prefetch.errors import ConfigError
from prefetch.system import hub
from prefetch.system.inputs import Inputs
from prefetch.system.object_storage import can_be_listed, is_url
from prefetch.system.paths import path_of
from prefetch.system.settings import stated
from prefetch.system.url_secrets import without_secrets
from prefetch.workers.index.saved import SavedIndex
from prefetch.workers.index.scan_log import ScanLog, folder_and_name, summary
from prefetch.workers.index.table import Table, Versions, on_disk, texts
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.keypoint_flip import with_keypoint_flip
from prefetch.workers.sources.labels import with_subset
from prefetch.workers.sources.map_files import with_maps
from prefetch.workers.sources.patterns import folder_of
from prefetch.workers.sources.splits import with_part
from prefetch.workers.sources.tiling import with_tiles
from prefetch.workers.sources.videos import with_clips, with_frame_tables

_MOST_PINNED_LINKS = 8
_APPLIED_LATER = (
    "part",
    "part_by",
    "subset",
    "relabel",
    "one_hot",
    "lookup",
    "exif",
    "alpha",
    "value_range",
    "keypoint_flip",
    "tiles",
)


def scanned(source: BuiltInSource, scan_log: ScanLog) -> Table:
    hub.forget_heads()
    scan_log.pinned.add_links([*source.paths().values(), *(one.path for one in source.maps.values() if one.path)])
    try:
        table = _table_of(source, scan_log)
    except ConfigError as error:
        if (message := without_secrets(error.message)) != error.message:
            raise ConfigError(message) from None
        raise
    _record_links(table, scan_log)
    return replace(table, commits=hub.known_commits())


def _table_of(source: BuiltInSource, scan_log: ScanLog) -> Table:
    def scan(scan_log: ScanLog) -> Table:
        for file in source.files():
            scan_log.stamp(file)
        table = source.with_local_files(scan_log.stamp, scan_log.recorder).scan(scan_log)
        return with_frame_tables(table, source, scan_log)

    if source.saves_its_index:
        settings = {key: value for key, value in stated(source).items() if key not in _APPLIED_LATER}
        if "video" in settings:  # all lengths of clips share the frame tables
            settings["video"] = True
        home = folder_of(path_of(source.origin()))
        fits_rotated_boxes = scan_log.boxes_will_rotate and bool(getattr(source, "targets", ()))
        table = SavedIndex([settings, fits_rotated_boxes], source.paths().values(), home, scan_log).table(scan)
    else:
        table = scan(scan_log)
    table = table.with_public_names()
    for file in source.files():
        scan_log.stamp(file)
    table = with_maps(with_part(with_subset(table, source, scan_log), source), source, scan_log)
    table = with_keypoint_flip(table, source)
    if not table.used_count:
        reasons = f" It found {summary(scan_log.tallies)}." if scan_log.tallies else ""
        raise ConfigError(f"{source.origin()} gives no samples{' in its part' * bool(source.part)}.{reasons}")
    if table.root is None and not table.parts:  # its files hold the pixels
        for file in source.files():
            scan_log.pinned.stamps |= {} if is_url(file) else {str(file): scan_log.stamp(file)}
    table = with_tiles(_with_versions(table, source, scan_log), source, scan_log)
    if not table.used_count:
        raise ConfigError(f"{source.origin()} has no tile with an object.")
    return with_clips(table, source)


def _record_links(table: Table, scan_log: ScanLog) -> None:
    """Those on the way to all that was read. A few are pinned, so that the cache and each shard notice a change too."""
    folders = {os.path.dirname(path) for path in scan_log.inputs.stamps}
    if table.root is not None and table.names is not None:
        folders.add(os.path.dirname(table.path(0)))
    links = Inputs()
    links.add_links(folders)
    if len(links.stamps) <= _MOST_PINNED_LINKS:
        scan_log.pinned |= links
    else:
        scan_log.inputs |= Inputs({key: now for key, now in links.stamps.items() if key not in scan_log.pinned.stamps})


def _with_versions(table: Table, source: BuiltInSource, scan_log: ScanLog) -> Table:
    """Lists the folders of images in object storage, so that a later change to one is noticed."""
    if table.root is not None and table.names is not None:
        is_far = is_url(table.root) or any(map(is_url, texts(table.names[:: table.count // 1000 + 1])))
        folders = {folder_and_name(on_disk(table.root, name))[0] for name in texts(table.names)} if is_far else set()
        scan_log.list_all(sorted(folder for folder in folders if is_url(folder) and can_be_listed(folder)))
    stamps = scan_log.listed_objects() | {str(file): scan_log.stamp(file) for file in source.files() if is_url(file)}
    return replace(table, versions=Versions.of(stamps)) if stamps and not table.parts else table
