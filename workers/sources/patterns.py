"""Finds the files that a `path` stands for: a file, a folder, a glob, or braces such as `train-{000..127}.tar`."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path

from prefetch.errors import ConfigError
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import can_be_listed, is_url
from prefetch.system.paths import path_of
from prefetch.system.threads import overlapped
from prefetch.workers.index.census import Census

MAX_FILES = 1_000_000

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILD = re.compile(r"[*?\[]")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation)?(?![a-z])")
_NUMBERED = re.compile(r"(.*)-\d{5}-(of-\d{5})\b")  # as Hugging Face names a split's files


def folder_of(path: Path) -> Path:
    """The folder that holds all the files."""
    fixed = list(takewhile(lambda part: not re.search(r"[*?\[{]", part), path.parts))
    return type(path)(*fixed) if len(fixed) < len(path.parts) else path if path.is_dir() else path.parent


def _unbraced(pattern: str) -> Iterator[str]:
    if not (match := _BRACES.search(pattern)):
        yield pattern
        return
    low, high, choices = match.groups()
    words = choices.split(",") if choices else (str(n).zfill(len(low)) for n in range(int(low), int(high) + 1))
    for word in words:
        yield from _unbraced(pattern[: match.start()] + word + pattern[match.end() :])


def _globbed(folder: str, parts: list[str], census: Census) -> Iterator[str]:
    if not census.is_folder(folder or "/"):
        return
    (folders, files), part, rest = census.listing(folder or "/"), parts[0], parts[1:]
    if part == "**":
        below = census.files_under(folder)
        tails = (("/".join(name.split("/")[-len(rest) :]), name) for name in below)
        yield from (f"{folder}/{name}" for tail, name in tails if fnmatch.fnmatchcase(tail, "/".join(rest) or "*"))
        return
    for name in folders if rest else files:
        if name == part or fnmatch.fnmatchcase(name, part):
            yield from _globbed(f"{folder}/{name}", rest, census) if rest else [f"{folder}/{name}"]


def _matches(pattern: str, is_wanted: Callable[[str], bool], census: Census) -> list[str]:
    if not _WILD.search(pattern) or path_of(pattern).is_file():
        return [pattern]
    parts = pattern.split("/")
    fixed = len(list(takewhile(lambda part: not _WILD.search(part), parts)))
    found = sorted(_globbed("/".join(parts[:fixed]), parts[fixed:], census))
    return list(filter(is_wanted, found)) or found


def _require_one_split(path: Path, names: list[str]) -> None:
    for pattern in (_SPLIT, _NUMBERED):
        if len(splits := {match[1]: name for name in names if (match := pattern.search(name.lower()))}) > 1:
            first, second, *_ = splits.values()
            raise ConfigError(f"{path} holds several splits, such as {first} and {second}. Name one, as in train*.")


def _require_one_save(files: list[str]) -> None:
    """Saving again with another number of files leaves the old ones in place."""
    firsts: dict[str, re.Match[str]] = {}
    for match in filter(None, map(_NUMBERED.search, files)):
        if (first := firsts.setdefault(match[1], match))[2] != match[2]:
            raise ConfigError(f"{first.string} and {match.string} are from two saves. Name one, as in *{first[2]}*.")


def files_of(path: Path, is_wanted: Callable[[str], bool], kind: str, census: Census) -> dict[str, Stamp]:
    """With their stamps. `is_wanted` tells the files of that `kind` among others."""
    if not _BRACES.search(str(path)) and not _WILD.search(path.name) and path.is_dir():
        names = list(filter(is_wanted, census.listing(path)[1])) or list(filter(is_wanted, census.files_under(path)))
        _require_one_split(path, names)
        files = [f"{path}/{name}" for name in names]
    else:
        patterns = list(islice(_unbraced(str(path)), MAX_FILES + 1))
        if len(patterns) > MAX_FILES:
            raise ConfigError(f"{path} names more than the limit of {MAX_FILES:,} files.")
        if len(patterns) > 1 and is_url(path) and can_be_listed(str(path)):
            census.listing(folder_of(path))  # one request tells a thousand stamps
        files = [file for pattern in patterns for file in _matches(pattern, is_wanted, census)]
    if not files:
        raise ConfigError(f"There is no {kind} at {path}. Relative paths start from the config's folder.")
    _require_one_save(files)
    found: dict[str, Stamp] = {}
    for file, stamp in zip(files, overlapped(census.stamp, files), strict=True):
        if stamp is None:
            raise ConfigError(f"There is no file {file}. Relative paths start from the config's folder.")
        found[file] = stamp
    return found
