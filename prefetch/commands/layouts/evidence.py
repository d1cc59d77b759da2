"""What a layout is recognised from, and what is said about it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.file_names import image_test, is_image, stem_of

T = TypeVar("T")

Sources = dict[str, dict[str, Any]]  # by the name of the stream

_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|eval|test)(?:val|ing|id|idation|uation)?(?:set|annot)?(?![a-z])")
_SPLITS = ("train", "val", "dev", "eval", "test")  # after the first, in the order of their use for validation


@dataclass(frozen=True)
class Finding:
    """One way to read a folder."""

    preset: str
    sources: Sources
    evidence: str  # it reads on from "Found"
    key_file: str  # the one that shows it. The nearer that is to the top, the more likely the finding is meant.
    remarks: list[str] = field(default_factory=list)  # choices that were made, with the other candidates
    unusable_transforms: tuple[str, ...] = ()
    doubt: str = ""  # why no config can be written, with the candidates


class Download:
    """A folder as it was downloaded. Names are relative to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = [name for name in ScanLog(Recorder()).files_under(folder) if not self._is_a_config(name)]

    def _is_a_config(self, name: str) -> bool:
        """One of ours. It is still empty while the shell waits for what `init` prints."""
        return name.endswith((".yaml", ".yml")) and (not (text := self.start_of(name)) or "streams:" in text)

    @cached_property
    def images(self) -> list[str]:
        return list(filter(image_test(self.files), self.files))

    @cached_property
    def images_by_folder(self) -> dict[str, list[str]]:
        return grouped(self.images, posixpath.dirname)

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        return grouped(self.images, bare_stem)

    def ending_in(self, *suffixes: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(suffixes)]

    def start_of(self, name: str, size: int = 1 << 16) -> str:
        with (self.folder / name).open("rb") as file:
            return file.read(size).decode("utf-8-sig", errors="replace")

    def images_named(self, reference: str) -> list[str]:
        """The images that an annotation may mean by a path, or by an id without a suffix."""
        name = posixpath.basename(reference.replace("\\", "/"))
        if not is_image(name):
            return self._images_by_stem.get(name, [])
        return [image for image in self._images_by_stem.get(stem_of(name), []) if posixpath.basename(image) == name]

    def root_of(self, references: Sequence[str], annotation: str) -> str | None:
        """The folder from which most of an annotation file's references lead to an image."""
        votes: dict[str, set[str]] = defaultdict(set)
        for reference in references:
            folders = reference.replace("\\", "/").split("/")[:-1]
            for image in self.images_named(reference):
                above, rest = image.split("/")[:-1], list(folders)
                while above and rest and above[-1] == rest[-1]:
                    del above[-1], rest[-1]
                votes["/".join(above)].add(reference)

        def merit(root: str) -> tuple[int, bool, bool, int]:
            shared = posixpath.commonpath([root, posixpath.dirname(annotation)])
            return len(votes[root]), split_of(root) == split_of(annotation), not sounds_like_maps(root), len(shared)

        best = max(sorted(votes), key=merit, default=None)
        return best if best is not None and 2 * len(votes[best]) >= len(set(references)) else None


def bare_stem(name: str) -> str:
    return stem_of(posixpath.basename(name))


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def spread(items: Sequence[T], count: int) -> list[T]:
    """So many, or all, from the start to the end."""
    return [items[place * len(items) // count] for place in range(count)] if len(items) > count else list(items)


def words_of(name: str) -> str:
    """In lower case, with a space where `TrainImages` starts a word."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def split_of(name: str) -> str:
    """The last split that a path names, or nothing."""
    return str(["", *_SPLIT.findall(words_of(name).replace("t10k", "test"))][-1])


def sounds_like_maps(name: str) -> bool:
    pattern = r"mask|label|annot|segm|depth|dispar|trimap|matte|truth|(?<![a-z])(gt|seg|ann|target)s?(?![a-z])"
    return bool(re.search(pattern, words_of(name)))


def by_stream(items: Iterable[T], name_of: Callable[[T], str]) -> dict[str, list[T]]:
    """Those for `train`, and for `val` if there are any. Without a split for training, the first other one serves."""
    splits = grouped(items, lambda item: split_of(name_of(item)))
    named = [splits[split] for split in _SPLITS if split in splits]
    in_order = named if "train" in splits or "" not in splits else [splits[""], *named]
    return dict(zip(("train", "val"), in_order, strict=False))


def listed(names: Iterable[object], most: int = 6) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)


def pattern_for(download: Download, names: Sequence[str]) -> Path:
    """A source's `path` for just these files."""
    if len(names) == 1:
        return download.folder / names[0]
    globs = sorted({re.sub(r"(?<=-)[0-9a-f]{16}(?=\.)|\d+", "*", name) for name in names})
    is_exact = len(globs) == 1 and sum(Path(name).match(globs[0]) for name in download.files) == len(names)
    return download.folder / (globs[0] if is_exact else "{" + ",".join(names) + "}")
