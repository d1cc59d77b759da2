"""What a stream's samples depend on beyond its config: files, folders and environment variables.

An index records its inputs as it is built. A Loader joins a running daemon, and a daemon opens a cache, only if their
inputs are still as recorded.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from prefetch.errors import ConfigError
from prefetch.system import hub, object_storage
from prefetch.system.object_storage import Stamp as Stamp
from prefetch.system.threads import overlapped

_LARGEST_HASHED = 32 << 20
LINK = "the link "  # before a path, for the input that is where it leads


def stamp(path: str | Path | None) -> Stamp:
    """A folder in object storage ends with a slash."""
    text = str(path or "")
    try:
        if text.startswith(LINK):
            return 0, object_storage.number_of(os.path.realpath(text.removeprefix(LINK)))
        if object_storage.is_url(text) and text.endswith("/"):
            return object_storage.folder_stamp(object_storage.listing(text[:-1]))
        if object_storage.is_url(text):
            return object_storage.head(text)
        status = os.stat(text)
    except (OSError, ConfigError):  # reading it will tell why
        return None
    return status.st_size, status.st_mtime_ns


def digest(*values: object) -> str:
    plain = msgspec.to_builtins(values, enc_hook=str, str_keys=True)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def _content(path: str) -> str:
    """A hash, so that a file which is only touched counts as unchanged. Large files are known by their stamp."""
    now = stamp(path)
    if now and now[0] <= _LARGEST_HASHED and os.path.isfile(path) and os.access(path, os.R_OK):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return str(now)


class Surroundings(NamedTuple):
    """Where user code runs. A daemon gets those of the Loader that starts it, as they were when it was made."""

    folder: str
    variables: dict[str, str]
    import_path: list[str]

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(os.getcwd(), dict(os.environ), list(map(os.path.abspath, sys.path)))


@dataclass
class Inputs:
    """Caches store the three fields, in this order."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    contents: dict[str, tuple[Stamp, str]] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # a hash of each value, which may be a secret

    def add_stamp(self, path: str | Path) -> None:
        """Call it before reading the file or listing the folder."""
        if str(path) not in self.stamps:
            self.stamps[str(path)] = stamp(path)

    def add_links(self, paths: Iterable[str | Path]) -> None:
        """The symbolic links on the way to these. Pointed elsewhere, one may lead to files with the same stamps."""
        places = {Path(path) for path in paths if os.path.isabs(path)}
        for place in sorted(places.union(*(place.parents for place in places))):
            if os.path.islink(place):
                self.add_stamp(f"{LINK}{place}")

    def add_content(self, path: str | Path) -> None:
        if str(path) not in self.contents:
            self.contents[str(path)] = stamp(path), _content(str(path))

    def add_variables(self, names: Iterable[str], environment: Mapping[str, str]) -> None:
        self.variables |= {name: digest(environment.get(name)) for name in names}

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(other.stamps | self.stamps, other.contents | self.contents, other.variables | self.variables)

    def changes(self, environment: Mapping[str, str]) -> dict[str, object]:
        """The present state of each input that has changed, by its path or by `$NAME`."""
        if any(path.startswith("hf://") for path in self.stamps):
            hub.forget_heads()
        pairs = zip(self.stamps.items(), overlapped(stamp, self.stamps), strict=True)
        changed = {path: now for (path, before), now in pairs if now != before}
        touched = {path: hashed for path, (before, hashed) in self.contents.items() if stamp(path) != before}
        contents = {path: content for path, before in touched.items() if (content := _content(path)) != before}
        values = {name: digest(environment.get(name)) for name in self.variables}
        return {**changed, **contents, **{f"${k}": v for k, v in values.items() if v != self.variables[k]}}
