"""The saved index: what a source's scan gave, with the stamps of all that it read.

    | first line, with the format | size of the description, CRC-32 of the rest | description, as JSON | arrays ...

It holds no pickle and no URL with a secret, and its paths start from the dataset's folder, for other machines.

A stamp alone does not show that a file on a disk is the one that was read. A machine's own index also has each file's
inode, and one beside the data has a hash of each file's bytes.
"""

import hashlib
import json
import mmap
import os
import re
import struct
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from prefetch.errors import ConfigError, PrefetchError
from prefetch.shard.stream_info import Tally
from prefetch.system import object_storage
from prefetch.system.arrays import crc32
from prefetch.system.inputs import Inputs, Stamp, digest, stamp
from prefetch.system.object_storage import is_url
from prefetch.system.paths import common_folder, normalized, path_of
from prefetch.system.threads import overlapped
from prefetch.system.url_secrets import holds_secret
from prefetch.workers.index.bounded_folder import BoundedFolder, write_whole
from prefetch.workers.index.scan_log import BESIDE_THE_DATA, ScanLog
from prefetch.workers.index.table import ObjectTable, Pack, Packs, Ragged, Table, has_secrets

T = TypeVar("T")

FORMAT = 2  # raise it whenever a scan comes to give another result for the same files

_FIRST_LINE = f"prefetchd index, format {FORMAT}\n".encode().ljust(56, b"\0")
_SIZES = struct.Struct("<II")
_ALIGNMENT = 64
_PIECE = 64 << 20
_NOT_SAVED = "indexes that could not be saved"


@dataclass(frozen=True)
class _Scan:
    """Saved indexes hold the names of this class and of its fields."""

    table: Table
    hash: str
    stamps: dict[str, Stamp]
    tallies: dict[str, Tally]
    notes: list[str]
    began: int  # nanoseconds since 1970
    inodes: dict[str, int] = field(default_factory=dict)  # of the files and folders on a disk
    contents: dict[str, str] = field(default_factory=dict)  # a hash of each, if it is or was beside the data
    made_in: str = ""  # a hash of the dataset's folder, likewise


_CLASSES = {cls.__name__: cls for cls in (_Scan, Table, ObjectTable, Ragged, Pack, Packs, Tally)}


def _portable(text: str, base: Path) -> str:
    """JSON with a mark, which no path can hold, in place of the dataset's folder."""
    return re.sub(re.escape(json.dumps(str(base))[1:-1]) + '(?=[/"\\\\])', r"\\u0000\\u0001", text)


def _encoded(scan: _Scan, base: Path) -> Iterator[bytes | memoryview]:
    parts: list[bytes | memoryview] = []
    end = 0

    def plain(value: Any) -> Any:
        nonlocal end
        if isinstance(value, np.ndarray):
            data, start = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, end
            parts.extend(
                [*(data[at : at + _PIECE] for at in range(0, len(data), _PIECE)), bytes(-len(data) % _ALIGNMENT)]
            )
            end += len(data) + len(parts[-1])
            return {"\0": "array", "shape": value.shape, "dtype": value.dtype.str, "offset": start}
        if is_dataclass(value):
            return {"\0": type(value).__name__} | {one.name: getattr(value, one.name) for one in fields(value)}
        return {"\0": "path", "text": os.fspath(value)}

    text = _portable(json.dumps(scan, default=plain), base).encode()
    parts.insert(0, text + b" " * (-len(text) % _ALIGNMENT))
    checksum = 0
    for part in parts:
        checksum = crc32(part, checksum)
    yield _FIRST_LINE + _SIZES.pack(len(parts[0]), checksum)
    yield from parts


def _decoded(data: memoryview, base: Path) -> _Scan:
    """Raises ValueError for a damaged file, or one of another format."""
    body = data[len(_FIRST_LINE) + _SIZES.size :]
    if data[: len(_FIRST_LINE)] != _FIRST_LINE or not body:
        raise ValueError("it has another format")
    size, checksum = _SIZES.unpack_from(data, len(_FIRST_LINE))
    if crc32(body) != checksum:
        raise ValueError("it is damaged")

    def built(value: dict[str, Any]) -> Any:
        match value.pop("\0", None):
            case None:
                return value
            case "array":
                count = int(np.prod(value["shape"]))
                return np.frombuffer(body, value["dtype"], count, size + value["offset"]).reshape(value["shape"])
            case "path":
                return path_of(value["text"])
            case name:
                return _CLASSES[name](**value)

    text = bytes(body[:size]).decode().replace(r"\u0000\u0001", json.dumps(str(base))[1:-1])
    try:
        scan: _Scan = json.loads(text, object_hook=built)
        if not isinstance(scan.table, Table):
            raise TypeError
        scan.stamps.update({path: then and (then[0], then[1]) for path, then in scan.stamps.items()})
    except (TypeError, LookupError, AttributeError):
        raise ValueError("it has fields that this release does not know") from None
    return scan


def _mapped(file: Path) -> memoryview:
    if is_url(file):
        return memoryview(object_storage.read_optional(str(file)))
    with file.open("rb") as opened:
        return memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _is_untouched(scan: _Scan, path: str) -> bool:
    """The inode shows another file with the same stamp, and the time of its change an edit that has kept the stamp."""
    then = scan.stamps[path]
    if is_url(path) or then is None:
        return stamp(path) == then
    if (now := _status(path)) is None:
        return False
    is_the_same_file = now.st_ino == scan.inodes.get(path) and now.st_ctime_ns <= scan.began
    return is_the_same_file and (now.st_size, now.st_mtime_ns) == then


def _lies_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith((f"{folder}/", os.path.join(folder, "")))


def _holds_secrets(scan: _Scan) -> bool:
    table = scan.table
    described = json.dumps([table.classes, table.category_ids, scan.notes, list(scan.stamps)], default=str)
    columns = [table.ids, *table.extras.values()]
    return table.names_have_secrets or holds_secret(described.encode()) or any(map(has_secrets, columns))


class SavedIndex:
    def __init__(self, settings: object, named: Collection[Path], home: Path, scan_log: ScanLog) -> None:
        """`settings` decide the scan, and name those paths. `home` may hold an index for other machines."""
        base = common_folder([home, *named]) or home
        key = digest(_portable(json.dumps(settings), base))
        self._folder = BoundedFolder.named("index", "PREFETCH_INDEX_GB", 10)
        self._name = f"{digest(key, base, is_url(base) or os.path.realpath(base))}.v{FORMAT}.index"
        self._beside = home / BESIDE_THE_DATA / f"{key}.v{FORMAT}.index"
        self._named, self._base, self._scan_log = named, base, scan_log

    def table(self, scan: Callable[[ScanLog], Table]) -> Table:
        """The saved one if nothing has changed, and else what `scan` gives."""
        scan_log, local_file = self._scan_log, self._folder.path / self._name
        if scan_log.stores_beside and not is_url(self._beside):
            self._beside.parent.mkdir(exist_ok=True)  # now, since it changes the stamp of the folder
        with ExitStack() as stack:
            with suppress(OSError):  # the run goes on without a cache folder
                stack.enter_context(
                    self._folder.turn(
                        self._name, scan_log.recorder.progress, lambda: scan_log.recorder.progress.entries
                    )
                )
            result = self._local_if_current(local_file)
            if result is None:
                self._put_away_format_1()
                result = self._beside_if_current() or self._scanned(scan)
                self._save(result)
            if scan_log.stores_beside:
                self._store_beside(result)
            elif result.contents:
                scan_log.stored.append(self._beside)
        scan_log.inputs |= Inputs(result.stamps)
        scan_log.notes += result.notes
        scan_log.take_over(result.tallies)
        if os.path.exists(local_file):
            scan_log.stored.append(local_file)
        return replace(result.table, saved_hash=(result.hash, result.table.hashed_parts()))

    def _scanned(self, scan: Callable[[ScanLog], Table]) -> _Scan:
        began, scan_log = time.time_ns(), self._scan_log.fresh()
        table = scan(scan_log)
        stamps = scan_log.inputs.stamps
        return _Scan(table, table.hash(), stamps, scan_log.tallies, scan_log.notes, began, self._inodes(stamps))

    def _for_each(self, function: Callable[[str], T], paths: Iterable[str]) -> Iterator[T]:
        for result in overlapped(function, paths):
            self._scan_log.recorder.progress()
            yield result

    def _inodes(self, stamps: dict[str, Stamp]) -> dict[str, int]:
        paths = [path for path, then in stamps.items() if then and not is_url(path)]
        return {path: now.st_ino for path, now in zip(paths, self._for_each(_status, paths), strict=True) if now}

    def _content_hash(self, path: str) -> str:
        """Of a file's bytes, or of the names in a folder. An object's stamp has its ETag already."""
        if is_url(path):
            return ""
        if os.path.isdir(path):
            return digest(sorted(os.listdir(path)))
        hashed = hashlib.sha256()
        with open(path, "rb") as file:
            while piece := file.read(1 << 20):
                hashed.update(piece)
                self._scan_log.recorder.progress()
        return hashed.hexdigest()[:16]

    def _local_if_current(self, file: Path) -> _Scan | None:
        if (scan := self._opened(file)) is None:
            return None
        if not all(self._for_each(partial(_is_untouched, scan), scan.stamps)):
            return None
        with suppress(OSError):
            os.utime(file)
        return scan

    def _beside_if_current(self) -> _Scan | None:
        """With the stamps and inodes that its files have here."""
        began, scan = time.time_ns(), self._opened(self._beside)
        if scan is None or not self._is_about_this_folder(scan):
            return None

        def is_the_same(path: str) -> bool:
            if _is_untouched(scan, path):
                return True
            if is_url(path) or not scan.stamps[path]:
                return False
            if os.path.isdir(path):  # a copy of a folder has a size of its own
                scan.stamps[path] = stamp(path)
            with suppress(OSError):
                return stamp(path) == scan.stamps[path] and self._content_hash(path) == scan.contents.get(path)
            return False

        if not all(self._for_each(is_the_same, list(scan.stamps))):
            return None
        return replace(scan, began=began, inodes=self._inodes(scan.stamps))

    def _is_about_this_folder(self, scan: _Scan) -> bool:
        """Its samples must lie among what it has read. A copy must not lead back to the original's files."""
        table = scan.table
        read = {normalized(path) for path, then in scan.stamps.items() if then}
        places = {normalized(table.root)} if table.root else set()
        places |= {normalized(pack.path) for pack in table.packs.files} if table.packs else set()
        outside = {path for path in read | places if not _lies_in(path, str(self._base))}
        if outside and (scan.made_in != digest(self._base) or not outside & read):
            return False
        folders = set(map(os.path.dirname, read))
        above = {str(parent) for folder in folders for parent in path_of(folder).parents}
        known = read | folders | above | set(map(normalized, self._named))
        return bool(read) and all(
            place in known or (is_url(place) and os.path.dirname(place) in read) for place in places
        )

    def _opened(self, file: Path) -> _Scan | None:
        try:
            return _decoded(_mapped(file), self._base)
        except (OSError, ValueError, PrefetchError):  # a server may refuse access to what it does not have
            return None

    def _save(self, scan: _Scan) -> None:
        if _holds_secrets(scan):
            self._scan_log.count(_NOT_SAVED, "its URLs have passwords or queries, which may be secrets")
            return
        # A file system that counts whole seconds would not show another edit within the same one.
        times = (then[1] for path, then in scan.stamps.items() if then and not is_url(path))
        if any(when % 10**9 == 0 and abs(scan.began - when) < 3 * 10**9 for when in times):
            return
        try:
            self._folder.store(self._name, _encoded(scan, self._base))
        except OSError as error:
            self._scan_log.count(_NOT_SAVED, f"{self._folder.path}: {error.strerror}")

    def _store_beside(self, scan: _Scan) -> None:
        if _holds_secrets(scan):
            return
        paths = [path for path, then in scan.stamps.items() if then]
        contents = dict(zip(paths, self._for_each(self._content_hash, paths), strict=True))
        if not all(self._for_each(partial(_is_untouched, scan), scan.inodes)):
            raise ConfigError(f"{self._base} has changed while it was indexed. Try again.")
        chunks = _encoded(replace(scan, contents=contents, made_in=digest(self._base)), self._base)
        if is_url(self._beside):
            staged = self._folder.path / f"{self._name}.upload"
            write_whole(staged, chunks, lambda size: None)
            try:
                object_storage.upload(str(staged), str(self._beside))
            finally:
                staged.unlink()
        else:
            write_whole(self._beside, chunks, lambda size: None)
            self._beside.chmod(self._beside.parent.stat().st_mode & 0o666)  # for all who may read its folder
        self._scan_log.stored.append(self._beside)

    def _put_away_format_1(self) -> None:
        """Its files may hold the secrets of URLs, and all users could read them."""
        for file in self._folder.path.glob("*.v1.index"):
            with suppress(OSError):
                file.unlink()
        for file in () if is_url(self._beside) else self._beside.parent.glob("*.v1.index"):
            with suppress(OSError, ValueError):
                if holds_secret(_mapped(file)):
                    file.chmod(0o600)
