"""The record that a source keeps while it lists its samples: what it read, and what it left out and why."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from prefetch.errors import ConfigError
from prefetch.shard.stream_info import Tally
from prefetch.system.inputs import Inputs
from prefetch.workers.recorder import Recorder

_STRAY = ("__MACOSX", "@eaDir", "__pycache__", "thumbs.db", "Thumbs.db", "desktop.ini", "Desktop.ini")


def folded(name: str) -> str:
    """Equal for names that differ only as they may between Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name).lower()


def require_folder(folder: Path) -> Path:
    if not folder.is_dir():
        raise ConfigError(f"There is no folder {folder}. Relative paths start from the config's folder.")
    return folder


def summary(tallies: dict[str, Tally]) -> str:
    return "; ".join(f"{what}: {tally.count:,} (first: {tally.first})" for what, tally in tallies.items())


class Census:
    def __init__(self, recorder: Recorder, boxes_will_turn: bool = False) -> None:
        self.recorder = recorder
        self.boxes_will_turn = boxes_will_turn  # so that outlines are worth reading, to fit the boxes to
        self.inputs = Inputs()  # a change to these calls for a new index
        self.pinned = Inputs()  # a change to these spoils the index that is in use
        self.tallies: dict[str, Tally] = {}
        self.notes: list[str] = []  # warnings that are no count
        self._listings: dict[str, tuple[list[str], list[str]]] = {}

    def count(self, what: str, example: object, number: int = 1) -> None:
        """Counts something that is normal, for `prefetchd check` to list. `what` is in the plural."""
        tally = self.tallies.get(what) or Tally(0, str(example), is_warning=False)
        self.tallies[what] = replace(tally, count=tally.count + number)

    def warn(self, what: str, example: object, number: int = 1) -> None:
        """Counts something that the user may not expect, for the Loader to warn of too."""
        self.count(what, example, number)
        self.tallies[what] = replace(self.tallies[what], is_warning=True)

    def listing(self, folder: str | Path) -> tuple[list[str], list[str]]:
        """The sorted names of a folder's subfolders and of its files, without hidden and system files."""
        if str(folder) not in self._listings:
            self.inputs.add_stamp(folder)
            folders: list[str] = []
            files: list[str] = []
            with os.scandir(folder) as entries:
                for entry in entries:
                    self.recorder.progress()
                    if entry.name.startswith(".") or entry.name in _STRAY:
                        self.count("hidden or system files, skipped", entry.path)
                    else:
                        (folders if entry.is_dir() else files).append(entry.name)
            self._listings[str(folder)] = sorted(folders), sorted(files)
        return self._listings[str(folder)]

    def files_under(self, folder: str | Path) -> list[str]:
        """Relative paths, sorted, so that their order does not depend on the file system."""
        return sorted(self._walk(str(require_folder(Path(folder))), "", ()))

    def _walk(self, folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        folders, files = self.listing(folder)
        yield from (prefix + name for name in files)
        above = (*above, os.path.realpath(folder) + "/") if folders else above
        for name in folders:
            target = os.path.realpath(f"{folder}/{name}") + "/"
            if any(parent.startswith(target) for parent in above):
                self.count("links to a folder above, not followed", f"{folder}/{name}")
            else:
                yield from self._walk(f"{folder}/{name}", f"{prefix}{name}/", above)

    def subfolder(self, parent: str | Path, *names: str) -> Path | None:
        """The first of these subfolders that exists, in any case of letters."""
        for name in names:
            for spelling in (name, name.lower(), name.capitalize(), name.upper()):
                if os.path.isdir(f"{parent}/{spelling}"):
                    return Path(parent, spelling)
                self.inputs.add_stamp(f"{parent}/{spelling}")  # in case it appears
        return None
