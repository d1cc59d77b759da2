"""Labels from the subfolders that images lie in, on disk or in a tar."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from prefetch.errors import ConfigError
from prefetch.workers.sources.label_texts import coded, named_labels

_SPLIT = re.compile(r"(?<![a-z])(train(val)?|val|test|dev|eval|holdout)(?:ing|id|idation|uation)?(?:set)?(?![a-z])")


def labels_by_folder(names: Sequence[str], origin: object, remedy: str, are_classes: bool) -> dict[str, Any]:
    """The columns of a Table. `remedy` says how to choose one split, and has {} for its folder."""
    if not are_classes and (splits := _split_folders({name.rpartition("/")[0] + "/" for name in names})):
        raise ConfigError(
            f"{origin} has the subfolder{'s' * (len(splits) > 1)} {' and '.join(splits)}, and a split is no class. "
            + remedy.format(splits[0])
            + " If they are classes, set class_names: true."
        )
    return named_labels(*coded([name.partition("/")[0] for name in names]))


def _split_folders(folders: set[str]) -> list[str]:
    """Those that are splits, the one for training first. A `train` beside a `bus`, or a `test tube`, is a class."""
    shared = os.path.commonprefix(list(folders)).rpartition("/")[0]  # noqa: RUF071 (cut to a whole folder)
    if len(folders) > 1 and _SPLIT.fullmatch(shared.lower()):  # train/cat and train/dog
        return [shared]
    start = len(shared) + bool(shared)
    subfolders: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        top, _, rest = folder[start:].partition("/")
        subfolders[top] |= {rest.partition("/")[0]} - {""}
    words = {top: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", top).lower() for top in subfolders}  # of TrainImages too
    splits = sorted(
        (top for top in words if _SPLIT.search(words[top])), key=lambda top: ("train" not in words[top], top)
    )
    families: dict[str, list[str]] = defaultdict(list)  # seg_train and seg_test are one
    for top in splits:
        families[_SPLIT.sub("", words[top])].append(top)
    for family in [*families.values(), splits]:
        have_classes = any(subfolders[top] for top in family)
        is_most = 2 * len(family) > len(subfolders)
        is_sure = (is_most or have_classes) if family is not splits else (is_most and have_classes)
        if len(family) > 1 and is_sure:
            return [os.path.join(shared, top) for top in family]
    return []
