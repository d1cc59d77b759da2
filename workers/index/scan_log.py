"""The record that a source keeps while it lists its samples: what it read, and what it left out and why."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from prefetch.errors import ConfigError
from prefetch.shard.stream_info import Tally
from prefetch.system import object_storage
from prefetch.system.inputs import Inputs, Stamp, stamp
from prefetch.system.object_storage import can_be_listed, is_url
from prefetch.system.paths import path_of
from prefetch.system.threads import overlapped
from prefetch.system.url_secrets import without_secrets
from prefetch.workers.recorder import Recorder

BESIDE_THE_DATA = ".prefetchd"  # the folder of an index that is stored there

_LARGEST_ANNOTATION = 64 << 20
_STRAY = ("__MACOSX", "@eaDir", "__pycache__", "thumbs.db", "Thumbs.db", "desktop.ini", "Desktop.ini")


def is_stray(name: str) -> bool:
    return (name.startswith(".") and name != "..") or name in _STRAY


def folded(name: str) -> str:
    """Equal for names that differ only as they may between Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name).lower()


def require_folder(folder: Path) -> Path:
    if not is_url(folder) and not folder.is_dir():
        raise ConfigError(f"There is no folder {folder}. Relative paths start from the config's folder.")
    return folder


def summary(tallies: dict[str, Tally]) -> str:
    return "; ".join(f"{what}: {tally.count:,} (first: {tally.first})" for what, tally in tallies.items())


class _Listing(NamedTuple):
    stamp: Stamp  # of the folder
    folders: list[str]
    files: list[str]
    hidden: list[str]
    links: set[str]  # those of the folders
    objects: dict[str, Stamp]  # in object storage, each file's stamp


def _key(folder: str | Path) -> str:
    """Under which a folder is an input."""
    return f"{folder}/" if is_url(folder) else str(folder)


def folder_and_name(path: str | Path) -> tuple[str, str]:
    """In object storage two slashes are not the same as one."""
    return str(path).rpartition("/")[::2] if is_url(path) else os.path.split(path)


class ScanLog:
    def __init__(self, recorder: Recorder, boxes_will_rotate: bool = False, stores_beside: bool = False) -> None:
        self.recorder = recorder
        self.boxes_will_rotate = boxes_will_rotate  # so that outlines are worth reading, to fit the boxes to
        self.stores_beside = stores_beside  # whether the index is also to be stored beside the data
        self.stored: list[Path] = []  # the saved indexes that serve the stream
        self.inputs = Inputs()  # a change to these calls for a new index
        self.pinned = Inputs()  # a change to these spoils the index that is in use
        self.tallies: dict[str, Tally] = {}
        self.notes: list[str] = []  # warnings that are no count
        self._listings: dict[str, _Listing] = {}

    def fresh(self) -> "ScanLog":
        """An empty record for the same stream."""
        return ScanLog(self.recorder, self.boxes_will_rotate)

    def count(self, what: str, example: object, number: int = 1) -> None:
        """Counts something that is normal, for `prefetchd check` to list. `what` is in the plural."""
        tally = self.tallies.get(what) or Tally(0, without_secrets(str(example)), is_warning=False)
        self.tallies[what] = replace(tally, count=tally.count + number)

    def warn(self, what: str, example: object, number: int = 1) -> None:
        """Counts something that the user may not expect, for the Loader to warn of too."""
        self.count(what, example, number)
        self.tallies[what] = replace(self.tallies[what], is_warning=True)

    def take_over(self, tallies: dict[str, Tally]) -> None:
        for what, tally in tallies.items():
            (self.warn if tally.is_warning else self.count)(what, tally.first, tally.count)

    def _list(self, folder: str) -> _Listing:
        links, objects = set(), {}
        if is_url(folder):
            objects = object_storage.listing(folder)
            before, kinds = object_storage.folder_stamp(objects), {name: one is None for name, one in objects.items()}
        else:
            before, kinds = stamp(folder), {}
            with os.scandir(folder) as entries:
                for entry in entries:
                    self.recorder.progress()
                    kinds[entry.name] = entry.is_dir()
                    if not kinds[entry.name] and entry.is_symlink() and not entry.is_file():
                        self.inputs.stamps[entry.path] = None  # it may lead to a folder once that is mounted
                    links.update([entry.name] if kinds[entry.name] and entry.is_symlink() else [])
        self.recorder.progress()
        kinds.pop(BESIDE_THE_DATA, None)
        hidden = [name for name in kinds if is_stray(name)]
        shown = sorted(kinds.keys() - hidden)
        return _Listing(
            before, [n for n in shown if kinds[n]], [n for n in shown if not kinds[n]], hidden, links, objects
        )

    def list_all(self, folders: Iterable[str]) -> None:
        new = [folder for folder in folders if folder not in self._listings]
        for folder, found in zip(new, overlapped(self._list, new), strict=True):
            self._listings[folder] = found
            self.inputs.stamps.setdefault(_key(folder), found.stamp)
            for name in found.hidden:
                self.count("hidden or system files, skipped", f"{folder}/{name}")

    def listing(self, folder: str | Path) -> tuple[list[str], list[str]]:
        """The sorted names of a folder's subfolders and of its files, without hidden and system files."""
        self.list_all([str(folder)])
        return self._listings[str(folder)].folders, self._listings[str(folder)].files

    def files_under(self, folder: str | Path) -> list[str]:
        """Relative paths, sorted, so that their order does not depend on the file system."""
        names, top = [], str(require_folder(path_of(folder)))
        level: list[tuple[str, str, tuple[str, ...]]] = [(top, "", (os.path.realpath(top) + "/",))]
        while level:  # each folder with its relative name, and the real paths down to it
            self.list_all(at for at, _, _ in level)
            below = []
            for at, prefix, above in level:
                found = self._listings[at]
                names += [prefix + name for name in found.files]
                for name in found.folders:
                    target = os.path.realpath(f"{at}/{name}") + "/" if name in found.links else f"{above[-1]}{name}/"
                    if any(parent.startswith(target) for parent in above):
                        self.count("links to a folder above, not followed", f"{at}/{name}")
                    else:
                        below.append((f"{at}/{name}", f"{prefix}{name}/", (*above, target)))
            level = below
        for name in names:
            if name.startswith("/"):  # it would pass for a path on a disk
                raise ConfigError(f"{top}/{name} has two slashes right after {top}. Rename the objects that do.")
        return sorted(names)

    def is_folder(self, folder: str | Path) -> bool:
        """If it is none, the index becomes stale when it appears."""
        if is_url(folder):
            return any(self.listing(folder))
        if not os.path.isdir(folder):
            self.inputs.add_stamp(folder)
        return os.path.isdir(folder)

    def exists(self, path: str | Path) -> bool:
        """The index becomes stale when the file changes or, if there is none, when its folder does."""
        folder, name = folder_and_name(path)
        if is_url(path) and can_be_listed(folder):
            return any(name in names for names in self.listing(folder))
        if is_url(path):
            return object_storage.head(str(path)) is not None
        is_there = os.path.exists(path)
        self.inputs.add_stamp(path if is_there else folder)
        return is_there

    def subfolder(self, parent: str | Path, *names: str) -> Path | None:
        """The first of these subfolders that exists, in any case of letters."""
        spellings = (
            one for name in names for one in dict.fromkeys((name, name.lower(), name.capitalize(), name.upper()))
        )
        return next((path_of(parent) / one for one in spellings if self.is_folder(f"{parent}/{one}")), None)

    def listed_objects(self) -> dict[str, Stamp]:
        return {f"{at}/{name}": one for at, found in self._listings.items() for name, one in found.objects.items()}

    def stamp(self, file: str | Path) -> Stamp:
        """Makes the file an input. Call it before reading. An object that was listed costs no request."""
        folder, name = folder_and_name(file)
        if folder in self._listings and (listed := self._listings[folder].objects.get(name)):
            return listed
        if str(file) not in self.inputs.stamps:
            self.inputs.stamps[str(file)] = object_storage.head(str(file)) if is_url(file) else stamp(file)
        return self.inputs.stamps[str(file)]

    def read_all(self, files: Iterable[str]) -> Iterator[bytes]:
        """Many small files, each of which becomes an input."""

        def read(file: str) -> bytes:
            self.recorder.progress()
            before = self.stamp(file)
            if before and before[0] > _LARGEST_ANNOTATION:
                raise ConfigError(f"{file} is larger than the limit of 64 MB for one image's annotation.")
            if is_url(file):
                return object_storage.read(file, before)
            with open(file, "rb", buffering=0) as opened:
                return opened.readall()

        return overlapped(read, files)
