"""The saved index: what a source's scan gave, with the stamps of all that it read.

    | first line, with the format | size of the description, CRC-32 of the rest | description, as JSON | arrays ...

It holds no pickle, and its paths start from the dataset's folder, so other machines can use it.
"""

import json
import mmap
import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.shard.stream_info import Tally
from prefetch.system import object_storage
from prefetch.system.arrays import crc32
from prefetch.system.inputs import Inputs, Stamp, digest, stamps
from prefetch.system.object_storage import is_url
from prefetch.system.paths import path_of
from prefetch.workers.index.bounded_folder import BoundedFolder, write_whole
from prefetch.workers.index.census import BESIDE_THE_DATA, Census
from prefetch.workers.index.table import ObjectTable, Pack, Packs, Ragged, Table

FORMAT = 1  # raise it whenever a scan comes to give another result for the same files

_FIRST_LINE = f"prefetchd index, format {FORMAT}\n".encode().ljust(56, b"\0")
_SIZES = struct.Struct("<II")
_ALIGNMENT = 64
_PIECE = 64 << 20


@dataclass(frozen=True)
class _Scan:
    table: Table
    hash: str
    stamps: dict[str, Stamp]
    tallies: dict[str, Tally]
    notes: list[str]
    began: int  # nanoseconds since 1970


_CLASSES = {cls.__name__: cls for cls in (_Scan, Table, ObjectTable, Ragged, Pack, Packs, Tally)}


def _portable(text: str, base: Path) -> str:
    """JSON with a mark, which no path can hold, in place of the dataset's folder."""
    return re.sub(re.escape(json.dumps(str(base))[1:-1]) + '(?=[/"])', r"\\u0000\\u0001", text)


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
            return {"\0": type(value).__name__} | {field.name: getattr(value, field.name) for field in fields(value)}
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
    scan: _Scan = json.loads(text, object_hook=built)
    scan.stamps.update({path: stamp and (stamp[0], stamp[1]) for path, stamp in scan.stamps.items()})
    return scan


def _contents(file: Path) -> memoryview:
    if is_url(file):
        return memoryview(object_storage.read(str(file)))
    with file.open("rb") as opened:
        return memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))


class SavedIndex:
    def __init__(self, settings: object, base: Path, home: Path, census: Census) -> None:
        """`settings` decide the scan. `base` holds all their paths, and `home` may hold an index for other machines."""
        key = digest(_portable(json.dumps(settings), base))
        self._folder = BoundedFolder.named("index", "PREFETCH_INDEX_GB", 10)
        self._name = f"{digest(key, base)}.v{FORMAT}.index"
        self._beside = home / BESIDE_THE_DATA / f"{key}.v{FORMAT}.index"
        self._base, self._census = base, census

    def table(self, scan: Callable[[Census], Table]) -> Table:
        """The saved one if nothing has changed, and else what `scan` gives."""
        census, own = self._census, self._folder.path / self._name
        if census.stores_beside and not is_url(self._beside):
            self._beside.parent.mkdir(exist_ok=True)  # now, since it changes the stamp of the folder
        with ExitStack() as stack:
            with suppress(OSError):  # the run goes on without a cache folder
                stack.enter_context(
                    self._folder.turn(self._name, census.recorder.progress, lambda: census.recorder.entries)
                )
            result = self._current(own)
            if result is None:
                result = self._current(self._beside)
                census.stored += [self._beside] * bool(result and not census.stores_beside)
                if result is None or is_url(self._beside):
                    self._save(result := result or self._scanned(scan))
            if census.stores_beside:
                self._store_beside(result)
        census.inputs |= Inputs(result.stamps)
        census.notes += result.notes
        census.take_over(result.tallies)
        census.stored += [own] * os.path.exists(own)
        return replace(result.table, saved_hash=(result.hash, result.table.hashed_parts()))

    def _scanned(self, scan: Callable[[Census], Table]) -> _Scan:
        began, own = time.time_ns(), self._census.fresh()
        table = scan(own)
        return _Scan(table, table.hash(), own.inputs.stamps, own.tallies, own.notes, began)

    def _current(self, file: Path) -> _Scan | None:
        try:
            scan = _decoded(_contents(file), self._base)
        except (OSError, ValueError, ConfigError):  # a server may refuse access to what it does not have
            return None
        # On this machine, the time of an inode's change also shows an edit that has kept the file's size and time.
        is_own = file != self._beside
        present = stamps(list(scan.stamps), scan.began if is_own else None)
        for now, (path, then) in zip(present, scan.stamps.items(), strict=True):
            self._census.recorder.progress()
            if now != then:
                # A copy of a folder keeps its time, and has a size of its own.
                if is_own or not (now and then and now[1] == then[1] and os.path.isdir(path)):
                    return None
                scan.stamps[path] = now
        with suppress(OSError):
            if is_own:
                os.utime(file)
        return scan

    def _save(self, scan: _Scan) -> None:
        # A file system that counts whole seconds would not show another edit within the same one.
        times = (stamp[1] for path, stamp in scan.stamps.items() if stamp and not is_url(path))
        if any(when % 10**9 == 0 and abs(scan.began - when) < 3 * 10**9 for when in times):
            return
        try:
            self._folder.store(self._name, _encoded(scan, self._base))
        except OSError as error:
            self._census.count("indexes that could not be saved", f"{self._folder.path}: {error.strerror}")

    def _store_beside(self, scan: _Scan) -> None:
        staged = self._folder.path / f"{self._name}.upload"
        write_whole(staged if is_url(self._beside) else self._beside, _encoded(scan, self._base), lambda size: None)
        if is_url(self._beside):
            object_storage.upload(str(staged), str(self._beside))
            staged.unlink()
        self._census.stored.append(self._beside)
