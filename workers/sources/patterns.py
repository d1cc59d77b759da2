"""Finds the files that a `path` stands for: a file, a folder, a glob, or braces such as `train-{000..127}.tar`."""

import fnmatch
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice, product, takewhile
from pathlib import Path

from prefetch.errors import ConfigError
from prefetch.system.inputs import Stamp
from prefetch.system.object_storage import can_be_listed, is_url
from prefetch.system.paths import path_of
from prefetch.system.threads import overlapped
from prefetch.workers.index.scan_log import ScanLog

MAX_FILES = 1_000_000
MAX_GLOBS = 10_000  # that braces may make, since each is matched against a whole folder

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILD = re.compile(r"[*?\[]")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation)?(?![a-z])")
_NUMBERED = re.compile(r"(.*)-\d{5}-(of-\d{5})\b")  # as Hugging Face names a split's files


def folder_of(path: Path) -> Path:
    """The folder that holds all the files."""
    fixed = list(takewhile(lambda part: not re.search(r"[*?\[{]", part), path.parts))
    return type(path)(*fixed) if len(fixed) < len(path.parts) else path if path.is_dir() else path.parent


def _word_count(braces: re.Match[str]) -> int:
    low, high, choices = braces.groups()
    if not choices and int(low) > int(high):
        raise ConfigError(f"{braces[0]} counts down, and so names nothing. Write {{{high}..{low}}}.")
    return choices.count(",") + 1 if choices else int(high) - int(low) + 1


def _words(braces: re.Match[str]) -> list[str]:
    low, high, choices = braces.groups()
    return choices.split(",") if choices else [str(n).zfill(len(low)) for n in range(int(low), int(high) + 1)]


def _unbraced(pattern: str) -> Iterator[str]:
    """One after another, so that a missing file ends the search."""
    limit, kind = (MAX_GLOBS, "globs") if _WILD.search(pattern) else (MAX_FILES, "files")
    too_many = ConfigError(f"{pattern:.300} names more than the limit of {limit:,} {kind}.")
    if pattern.count("{") > 100:
        raise ConfigError(f"{pattern:.300} has more than the limit of 100 braces.")

    def expanded(text: str) -> Iterator[str]:
        if not (groups := list(_BRACES.finditer(text))):
            yield text
            return
        if math.prod(map(_word_count, groups)) > limit:
            raise too_many
        ends = [0, *(group.end() for group in groups)]
        before = [text[end : group.start()] for end, group in zip(ends, groups, strict=False)]
        for words in product(*map(_words, groups)):
            yield from expanded("".join(map(operator.add, before, words)) + text[ends[-1] :])  # braces may be nested

    names = expanded(pattern)
    yield from islice(names, limit)
    if next(names, None):
        raise too_many


def _globbed(folder: str, parts: list[str], scan_log: ScanLog) -> Iterator[str]:
    if not scan_log.is_folder(folder or "/"):
        return
    (folders, files), part, rest = scan_log.listing(folder or "/"), parts[0], parts[1:]
    if part == "**":
        below = scan_log.files_under(folder)
        tails = (("/".join(name.split("/")[-len(rest) :]), name) for name in below)
        yield from (f"{folder}/{name}" for tail, name in tails if fnmatch.fnmatchcase(tail, "/".join(rest) or "*"))
        return
    for name in folders if rest else files:
        if name == part or fnmatch.fnmatchcase(name, part):
            yield from _globbed(f"{folder}/{name}", rest, scan_log) if rest else [f"{folder}/{name}"]


def _matches(pattern: str, is_wanted: Callable[[str], bool], scan_log: ScanLog) -> list[str]:
    if not _WILD.search(pattern) or path_of(pattern).is_file():
        return [pattern]
    parts = pattern.replace(os.sep, "/").split("/")
    fixed = len(list(takewhile(lambda part: not _WILD.search(part), parts)))
    folder = pattern[: len("/".join(parts[:fixed]))]
    found = sorted(_globbed(folder + os.sep * folder.endswith(":"), parts[fixed:], scan_log))  # C: alone is no root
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


def files_of(
    path: Path, is_wanted: Callable[[str], bool], kind: str, scan_log: ScanLog, filtered_by: Collection[object] = ()
) -> dict[str, Stamp]:
    """With their stamps. `is_wanted` tells the files of that `kind` among others.

    A folder may hold several splits if they are partitions, such as split=train, by a column in `filtered_by`.
    """
    if not _BRACES.search(str(path)) and not _WILD.search(path.name) and path.is_dir():
        names = list(filter(is_wanted, scan_log.listing(path)[1])) or list(
            filter(is_wanted, scan_log.files_under(path))
        )
        chosen = tuple(f"{column}=" for column in filtered_by)
        _require_one_split(path, ["/".join(p for p in name.split("/") if not p.startswith(chosen)) for name in names])
        files: Iterable[str] = [f"{path}/{name}" for name in names]
    else:
        if _BRACES.search(str(path)) and is_url(path) and can_be_listed(str(path)):
            scan_log.listing(folder_of(path))  # one request tells a thousand stamps
        files = (file for pattern in _unbraced(str(path)) for file in _matches(pattern, is_wanted, scan_log))
    found: dict[str, Stamp] = {}
    for file, stamp in overlapped(lambda file: (file, scan_log.stamp(file)), files):
        if stamp is None:
            raise ConfigError(f"There is no file {file}. Relative paths start from the config's folder.")
        found[file] = stamp
    if not found:
        raise ConfigError(f"There is no {kind} at {path}. Relative paths start from the config's folder.")
    _require_one_save(list(found))
    return found
