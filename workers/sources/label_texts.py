"""Labels as text files give them: whole numbers, or names of classes."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.index.census import Census

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?")
_NUMBER_FIRST, _NUMBER_LAST = re.compile(r"[-+]?[\d.]+(\s.*)?"), re.compile(r".*\s[-+]?[\d.]+")


def coded(texts: Sequence[str]) -> tuple[list[str], Array]:
    """The distinct texts, and each text's place among them."""
    places: dict[str, int] = {}
    codes = np.array([places.setdefault(text, len(places)) for text in texts], np.int64)
    return list(places), codes


def named_labels(distinct: Sequence[str], codes: Array) -> dict[str, Any]:
    """The columns of a Table. Classes are numbered in sorted order."""
    numbers = {name: number for number, name in enumerate(sorted(set(distinct)))}
    labels = np.array([numbers[name] for name in distinct], np.int64)[codes]
    return {"labels": labels, "classes": list(numbers), "named_labels": True}


def labels_of(distinct: Sequence[str], codes: Array, place: Callable[[int], str], census: Census) -> dict[str, Any]:
    """The same, where they may be numbers. `place` says where a row stands in its file."""

    def rows_of(*labels: str) -> Array:
        wanted = set(labels)
        return np.flatnonzero(np.array([label in wanted for label in distinct])[codes])

    if not any(distinct):
        return {}
    if "" in distinct:
        raise ConfigError(
            f"{place(rows_of('')[0])} has no label, and other lines have one. Label all or none, and remove any "
            "header line."
        )
    numbers = {label: int(match[1]) for label in distinct if (match := _WHOLE_NUMBER.fullmatch(label))}
    others = [label for label in distinct if label not in numbers]
    if not others:
        return {"labels": np.array([numbers[label] for label in distinct], np.int64)[codes]}
    if numbers and not any(map(str.isalpha, "".join(others))):
        row = rows_of(*others)[0]
        raise ConfigError(f"{place(row)}: the label {distinct[codes[row]]!r} is not one whole number.")
    odd = [label for label in others if numbers or _NUMBER_FIRST.fullmatch(label)]
    if not odd and all(map(_NUMBER_LAST.fullmatch, distinct)):
        odd = list(distinct)
    if odd:
        kind = "are no numbers, among numbers" if numbers else "are fractions or look like several columns"
        rows = rows_of(*odd)
        first = f"{distinct[codes[rows[0]]]!r} in {place(rows[0])}"
        census.warn(f"labels that {kind}, so all labels are taken as class names", first, len(rows))
    return named_labels(distinct, codes)
