"""Tar shards, read where they lie: WebDataset's, or with a subfolder for each class."""

import json
import os
import tarfile
from collections import Counter
from collections.abc import Iterator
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
from prefetch.workers.index.census import Census, is_stray
from prefetch.workers.index.table import Pack, Packs, Table, text_column, texts
from prefetch.workers.sources.base import Labelled, clean_path, is_image, read_text, stem_of
from prefetch.workers.sources.label_texts import coded, labels_of, named_labels
from prefetch.workers.sources.patterns import files_of
from prefetch.workers.storage.packs import decompressor, open_unpacked, opened

MAX_FIELD_BYTES = 1 << 20

_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_AT_ONCE = 4


def _key(name: str) -> str:
    """WebDataset's: the name up to the first dot after its folders."""
    folder, slash, rest = name.rpartition("/")
    return folder + slash + rest.partition(".")[0]


def _suffix(name: str) -> str:
    return name[len(_key(name)) + 1 :]


class _Shard(NamedTuple):
    pack: Pack
    names: Array
    spans: Array
    fields: dict[str, list[Any]]  # a value for each image, or None
    has_companions: bool  # whether most images have files such as key.txt
    census: Census


def _members(file: IO[bytes], path: str, census: Census) -> Iterator[tuple[str, int, int]]:
    """The name, the offset and the size of each file."""
    size, spans = file.seek(0, os.SEEK_END), dict[str, tuple[int, int]]()
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps them all
                if member.size < 0:  # older releases of tarfile would go round in a circle
                    raise tarfile.ReadError("a member has a negative size")
                census.recorder.progress()
                name = clean_path(member.name)
                span = (member.offset_data, member.size) if member.isfile() and not member.issparse() else None
                if span := span or (spans.get(clean_path(member.linkname)) if member.islnk() else None):
                    spans[name] = span
                    yield name, *span
                elif not member.isdir():
                    census.warn("members that are symbolic links or special files, skipped", f"{path}: {name}")
            file.seek(end := archive.offset)
    except tarfile.TarError as error:
        raise ConfigError(f"{path} is no tar, or is cut short ({error}). It may be plain, gzip, bzip2 or xz.") from None
    # At a damaged header, and at a cut between two members, tarfile stops without a word.
    if end >= size or any(file.read(tarfile.BLOCKSIZE)):
        raise ConfigError(f"{path} is cut short or damaged after {end:,} bytes. Make or download it again.")
    while rest := file.read(1 << 20):
        if rest.strip(b"\0"):
            raise ConfigError(
                f"{path} goes on after its end mark, as tars that were joined with cat do. Name the parts."
            )


class Tar(Labelled, frozen=True, tag="tar"):
    """Tar shards. A field is the suffix of a sample's other file, such as `cls`, or a key in one, such as `json.id`."""

    path: AnyPath
    image: str | None = None  # the suffix of the image, where a sample has several
    label: str | None = None  # by default `cls`, or else the subfolder
    extras: tuple[str, ...] = ()

    def _images(self, names: list[str], keys_of_others: set[str], path: str) -> list[str]:
        if self.image:
            alike = [name for name in names if name.lower().endswith(f".{self.image.lower()}")]
            return [name for name in alike if _suffix(name).lower() == self.image.lower()] or alike  # not a.mask.png
        images = list(filter(is_image, names))
        keys, suffixes = Counter(map(_key, images)), set(map(_suffix, images))
        is_regular = 1 < len(suffixes) <= 8 and len(keys) > 1 and len(keys) * len(suffixes) == len(images)
        if twice := [key for key, count in keys.items() if count > 1 and (is_regular or key in keys_of_others)]:
            own = [_suffix(name) for name in images if _key(name) == twice[0]]
            raise ConfigError(f"{path}: {twice[0]} has several images. Set image to one of {', '.join(own[:8])}.")
        return images

    def _shard(self, parent: Census, file: tuple[str, Stamp]) -> _Shard:
        (path, stamp), census = file, parent.fresh()
        assert stamp
        with opened(path, stamp, 512) as raw:
            pack = Pack(path, stamp, stamp[0], "compressed" if decompressor(raw.read(8)) else "plain")
        is_in_place = pack.kind == "plain" and not is_url(path)
        with open(path, "rb") if is_in_place else open_unpacked(pack, census.recorder.progress) as tar:
            spans: dict[str, list[int]] = {}
            for name, *span in _members(tar, path, census):
                if any(map(is_stray, name.split("/"))):
                    census.count("hidden or system files, skipped", f"{path}: {name}")
                    continue
                if name in spans:
                    census.warn("members that come again in their tar, of which the last is used", f"{path}: {name}")
                spans[name] = span
            others = {name for name in spans if not is_image(name)}
            images = self._images(list(spans), {_key(n) for n in others if "." not in _suffix(n)}, path)
            keys = {*map(_key, images), *map(stem_of, images)}
            strangers = sorted(name for name in spans if _key(name) not in keys)
            if strangers:
                census.warn("members that belong to no image, skipped", f"{path}: {strangers[0]}", len(strangers))
            has_companions = 2 * len(others.difference(strangers)) > len(images)
            images = images if has_companions or not any("/" in name for name in images) else sorted(images)
            wanted = dict.fromkeys([self.label or "cls", *self.extras])
            fields = {field: [_field(tar, path, spans, image, field) for image in images] for field in wanted}
            pack = replace(pack, size=tar.seek(0, os.SEEK_END))
        places = np.array([spans[name] for name in images], np.int64).reshape(-1, 2)
        return _Shard(pack, text_column(images), places, fields, has_companions, census)

    def has_class_folders(self, table: Table) -> bool:
        return {name.partition("/")[0] for name in self.sample_names(table) or ()} <= set(table.classes)

    def scan(self, census: Census) -> Table:
        files = files_of(self.path, lambda name: name.lower().endswith(_SUFFIXES), "tar", census)
        shards = list(in_threads(partial(self._shard, census), files.items(), _AT_ONCE))
        for shard in shards:
            census.take_over(shard.census.tallies)
        names, bounds = np.concatenate([one.names for one in shards]), np.cumsum([0, *(len(s.names) for s in shards)])
        packs = Packs([one.pack for one in shards], bounds, np.concatenate([one.spans for one in shards]))
        table = Table(len(names), names=names, packs=packs)
        fields = {field: [value for one in shards for value in one.fields[field]] for field in shards[0].fields}
        for field in filter(None, (self.label, *self.extras)):
            if None in fields[field]:
                raise ConfigError(f"{table.describe(fields[field].index(None))} has no {field}.")
        for row, value in enumerate(fields[self.label or "cls"]):
            if isinstance(value, list | dict):
                raise ConfigError(
                    f"{table.describe(row)} has several values under {self.label}. Put it among the extras."
                )
        labels = ["" if value is None else str(value) for value in fields[self.label or "cls"]]
        columns = labels_of(*coded(labels), table.describe, census)
        if not columns and not any(shard.has_companions for shard in shards):
            columns = _by_subfolder(texts(names), table)
        return replace(table, **columns, extras={field: _column(fields[field]) for field in self.extras})


def _field(tar: IO[bytes], path: str, spans: dict[str, list[int]], image: str, field: str) -> Any:
    suffix, _, inner = field.partition("json.")
    suffix = f"{suffix}json" if inner else field
    name = next((name for key in (stem_of(image), _key(image)) if (name := f"{key}.{suffix}") in spans), None)
    if name is None:
        return None
    offset, size = spans[name]
    if size > MAX_FIELD_BYTES:
        raise ConfigError(f"{path}: {name} is larger than the limit of {MAX_FIELD_BYTES:,} bytes for a field.")
    tar.seek(offset)
    value: Any = read_text(f"{path}: {name}", tar.read(size)).strip()
    try:
        value = json.loads(value) if inner else value
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {name} is not JSON: {error}.") from None
    for key in inner.split(".") if inner else ():
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _column(values: list[Any]) -> Array:
    if all(isinstance(value, int | float) and abs(value) < 2**63 for value in values):
        return np.array(values)
    return text_column(value if isinstance(value, str) else json.dumps(value) for value in values)


def _by_subfolder(names: list[str], table: Table) -> dict[str, Any]:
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
    return {"names": text_column(names), **named_labels(*coded([name.partition("/")[0] for name in names]))}
