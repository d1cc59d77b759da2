"""Tar shards, read where they lie: WebDataset's, or with a subfolder for each class."""

import json
import os
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import is_url
from prefetch.system.settings import AnyPath
from prefetch.system.threads import in_threads
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Pack, Packs, Table, text_column, texts
from prefetch.workers.sources.base import Labelled
from prefetch.workers.sources.cells import MISSING_NUMBER
from prefetch.workers.sources.class_folders import labels_by_folder
from prefetch.workers.sources.file_names import is_image, stem_of
from prefetch.workers.sources.label_texts import coded, labels_of
from prefetch.workers.sources.patterns import files_of
from prefetch.workers.sources.tar_members import member_spans
from prefetch.workers.sources.text_files import decoded_text
from prefetch.workers.storage.packs import decompressor, open_unpacked, opened

MAX_FIELD_BYTES = 1 << 20

_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_AT_ONCE = 4
_CLASS_FIELDS = ("cls", "class")  # WebDataset's


def _key(name: str) -> str:
    """WebDataset's: the name up to the first dot after its folders."""
    folder, slash, rest = name.rpartition("/")
    return folder + slash + rest.partition(".")[0]


def _suffix(name: str) -> str:
    return name[len(_key(name)) + 1 :]


def _is_numbered(name: str) -> bool:
    """As cat.12.jpg is, whose dot starts no field."""
    return stem_of(_suffix(name)).isdecimal()


def _is_named_after_its_folder(name: str) -> bool:
    folder, base_name = os.path.split(_key(name))
    return bool(folder) and os.path.basename(folder).lower().startswith(base_name.lower())


class _Shard(NamedTuple):
    pack: Pack
    names: Array
    spans: Array
    fields: dict[str, list[Any]]  # a value for each image, or None
    maps: dict[str, list[tuple[str, tuple[int, int]]]]  # for each image, the name and the span of its member
    has_companions: bool  # whether most images have files such as key.txt
    scan_log: ScanLog


class Tar(Labelled, frozen=True, tag="tar"):
    """Tar shards. A field is the suffix of a sample's other file, such as `cls`, or a key in one, such as `json.id`."""

    path: AnyPath
    image: str | None = None  # the suffix of the image, where a sample has several
    label: str | None = None  # by default `cls` or `class`, or else the subfolder
    extras: tuple[str, ...] = ()

    def _images(self, names: list[str], keys_of_others: set[str], path: str) -> list[str]:
        if self.image:
            alike = [name for name in names if name.lower().endswith(f".{self.image.lower()}")]
            exact = {name for name in alike if _suffix(name).lower() == self.image.lower()}
            keys_of_exact = set(map(_key, exact))
            # Beside a.png, a.mask.png is another field, and cat.1.png is another sample.
            numbered = {name for name in alike if _is_numbered(name) and _key(name) not in keys_of_exact}
            return [name for name in alike if name in exact or name in numbered] if exact else alike
        images = list(filter(is_image, names))
        # Those that may be fields of one sample, as a.jpg and a.seg.png are, or a.0.jpg and a.1.jpg beside a.cls.
        fields = [
            name
            for name in images
            if not _is_numbered(name) or (_key(name) in keys_of_others and not _is_named_after_its_folder(name))
        ]
        keys, suffixes = Counter(map(_key, fields)), set(map(_suffix, fields))
        is_regular = 1 < len(suffixes) <= 8 and len(keys) > 1 and len(keys) * len(suffixes) == len(fields)
        if twice := [key for key, count in keys.items() if count > 1 and (is_regular or key in keys_of_others)]:
            choices = [_suffix(name) for name in images if _key(name) == twice[0]]
            raise ConfigError(f"{path}: {twice[0]} has several images. Set image to one of {', '.join(choices[:8])}.")
        return images

    def _is_map(self, name: str, endings: tuple[str, ...]) -> bool:
        """Of a member with one of the maps' endings. Where maps are `png`, a.rgb.png may still be the image."""
        return f".{_suffix(name).lower()}" in endings or _suffix(name).lower() != (self.image or "").lower()

    def _shard(self, parent: ScanLog, file: tuple[str, Stamp]) -> _Shard:
        (path, stamp), scan_log = file, parent.fresh()
        assert stamp
        with opened(path, stamp, 512) as raw:
            pack = Pack(path, stamp, stamp[0], "compressed" if decompressor(raw.read(8)) else "plain")
        is_in_place = pack.kind == "plain" and not is_url(path)
        with open(path, "rb") if is_in_place else open_unpacked(pack, scan_log.recorder.progress) as tar:
            spans = member_spans(tar, path, scan_log)
            suffixes = {name: str(one.column) for name, one in self.maps.items() if one.column is not None}
            endings = tuple(f".{suffix.lower()}" for suffix in suffixes.values())
            are_maps = {name for name in spans if name.lower().endswith(endings) and self._is_map(name, endings)}
            others = {name for name in spans if not is_image(name)} | are_maps
            candidates = [name for name in spans if name not in are_maps]
            images = self._images(candidates, {_key(n) for n in others if "." not in _suffix(n)}, path)
            keys = {*map(_key, images), *map(stem_of, images)}
            strangers = sorted(name for name in spans if _key(name) not in keys)
            if strangers:
                scan_log.warn("members that belong to no image, skipped", f"{path}: {strangers[0]}", len(strangers))
            has_companions = 2 * len(others.difference(strangers)) > len(images)
            images = images if has_companions or not any("/" in name for name in images) else sorted(images)
            wanted = dict.fromkeys([*([self.label] if self.label else _CLASS_FIELDS), *self.extras])
            fields = {field: [_field(tar, path, spans, image, field) for image in images] for field in wanted}
            pack = replace(pack, size=tar.seek(0, os.SEEK_END))
        places = np.array([spans[name] for name in images], np.int64).reshape(-1, 2)
        members = {name: [_member(spans, image, suffix) for image in images] for name, suffix in suffixes.items()}
        maps = {name: [(one, spans.get(one, (0, 0))) for one in found] for name, found in members.items()}
        return _Shard(pack, text_column(images), places, fields, maps, has_companions, scan_log)

    def has_class_folders(self, table: Table) -> bool:
        return {name.partition("/")[0] for name in self.sample_names(table) or ()} <= set(table.classes)

    def scan(self, scan_log: ScanLog) -> Table:
        files = files_of(self.path, lambda name: name.lower().endswith(_SUFFIXES), "tar", scan_log)
        shards = list(in_threads(partial(self._shard, scan_log), files.items(), _AT_ONCE))
        for shard in shards:
            scan_log.take_over(shard.scan_log.tallies)
        names, bounds = np.concatenate([one.names for one in shards]), np.cumsum([0, *(len(s.names) for s in shards)])
        packs = Packs([one.pack for one in shards], bounds, np.concatenate([one.spans for one in shards]))
        table = Table(len(names), names=names, packs=packs)
        for name in shards[0].maps:
            members = [member for one in shards for member in one.maps[name]]
            if members and not any(member for member, _ in members):
                raise ConfigError(f"maps.{name}: no image has a {self.maps[name].column}, such as {table.describe(0)}.")
            table.maps[name] = text_column(member for member, _ in members)
            table.map_packs[name] = replace(packs, spans=np.array([span for _, span in members]).reshape(-1, 2))
        fields = {field: [value for one in shards for value in one.fields[field]] for field in shards[0].fields}
        for field in filter(None, (self.label, *self.extras)):
            if None in fields[field]:
                raise ConfigError(f"{table.describe(fields[field].index(None))} has no {field}.")
        label = self.label or max(_CLASS_FIELDS, key=lambda field: len(names) - fields[field].count(None))
        for row, value in enumerate(fields[label]):
            if isinstance(value, list | dict):
                raise ConfigError(
                    f"{table.describe(row)} has several values under {self.label}. Put it among the extras."
                )
        labels = ["" if value is None else str(value) for value in fields[label]]
        columns = labels_of(*coded(labels), table.describe, scan_log, self.class_names)
        if not columns and not any(shard.has_companions for shard in shards):
            columns = _by_subfolder(texts(names), table, self.class_names)
        return replace(table, **columns, extras={field: _column(fields[field]) for field in self.extras})


def _member(spans: dict[str, tuple[int, int]], image: str, suffix: str) -> str:
    """The name of the sample's file with this suffix, or nothing."""
    candidates = (f"{key}.{end}" for end in (suffix, suffix.upper()) for key in (stem_of(image), _key(image), image))
    return next(filter(spans.__contains__, candidates), "")


def _field(tar: IO[bytes], path: str, spans: dict[str, tuple[int, int]], image: str, field: str) -> Any:
    suffix, _, inner = field.partition("json.")
    suffix = f"{suffix}json" if inner else field
    if not (name := _member(spans, image, suffix)):
        return None
    offset, size = spans[name]
    if size > MAX_FIELD_BYTES:
        raise ConfigError(f"{path}: {name} is larger than the limit of {MAX_FIELD_BYTES:,} bytes for a field.")
    tar.seek(offset)
    value: Any = decoded_text(tar.read(size), f"{path}: {name}").strip()
    try:
        value = json.loads(value) if inner else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {name} is not JSON: {error}.") from None
    for key in inner.split(".") if inner else ():
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _column(values: list[Any]) -> Array:
    given = [value for value in values if not (isinstance(value, str) and value in MISSING_NUMBER)]
    if given and not any(not isinstance(value, int | float) or abs(value) >= 2**63 for value in given):
        return np.array([np.nan if isinstance(value, str) else value for value in values])
    return text_column(value if isinstance(value, str) else json.dumps(value) for value in values)


def _by_subfolder(names: list[str], table: Table, class_names: bool) -> dict[str, Any]:
    """Folders that hold all classes, such as `train/`, are no classes."""
    shared = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071 (cut to a whole folder)
    names = [name[len(shared) + bool(shared) :] for name in names]
    loose = [row for row, name in enumerate(names) if "/" not in name]
    if 0 < len(loose) < len(names):
        raise ConfigError(
            f"{table.describe(loose[0])} has no class, and other images lie in subfolders, which are classes."
        )
    if loose or not names:
        return {}
    assert table.packs
    labels = labels_by_folder(names, table.packs.files[0].path, "Pack {} into tars of its own.", class_names)
    return {"names": text_column(names), **labels}
