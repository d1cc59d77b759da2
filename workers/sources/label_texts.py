"""Labels as text files give them: whole numbers, or names of classes."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.index.scan_log import ScanLog

# What pandas, R, databases and spreadsheets write for a value that is missing. "None" is often a class.
MISSING = frozenset(
    ["nan", "NaN", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "\\N", "#N/A", "#DIV/0!", "#NUM!", "#REF!", "#VALUE!"]
)

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,18})(\.0*)?")
_NUMBERS = re.compile(r"(?>[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]\d+)?([\s,;|]+|$))+")
_LIST = re.compile(r"\[.*\]|.+\|.+")
_NAMES_FOR_A_CHANCE = 20
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")


def coded(texts: Sequence[str]) -> tuple[list[str], Array]:
    """The distinct texts, and each text's place among them."""
    places: dict[str, int] = {}
    codes = np.array([places.setdefault(text, len(places)) for text in texts], np.int64)
    return list(places), codes


def plain_spelling(name: str) -> str:
    """Equal for names that look the same, whatever their kinds of space and of accent."""
    return " ".join(normalize("NFC", _INVISIBLE.sub("", name)).split())


def merged_spellings(names: Iterable[str]) -> dict[str, str]:
    """The class of each name: the name itself or, where it is spelt in several ways, its plain spelling."""
    plain = {name: plain_spelling(name) for name in names}
    counts = Counter(plain.values())
    return {name: spelling if counts[spelling] > 1 else name for name, spelling in plain.items()}


def named_labels(distinct: Sequence[str], codes: Array) -> dict[str, Any]:
    """The columns of a Table. Classes are numbered in sorted order."""
    class_of = merged_spellings(distinct)
    numbers = {name: number for number, name in enumerate(sorted(set(class_of.values())))}
    labels = np.array([numbers[class_of[name]] for name in distinct], np.int64)[codes]
    return {"labels": labels, "classes": list(numbers), "named_labels": True}


def labels_of(
    distinct: Sequence[str], codes: Array, place: Callable[[int], str], scan_log: ScanLog, are_names: bool = False
) -> dict[str, Any]:
    """The same, where they may be numbers unless they `are_names`. `place` says where a row stands in its file."""

    def rows_of(labels: Iterable[str]) -> Array:
        wanted = set(labels)
        return np.flatnonzero(np.array([label in wanted for label in distinct])[codes])

    def refusal(labels: Iterable[str], problem: str) -> ConfigError:
        row = rows_of(labels)[0]
        return ConfigError(
            f"{place(row)}: the label {distinct[codes[row]]!r:.80} {problem}. "
            "If every label is the name of one class, set class_names: true."
        )

    if not any(distinct):
        return {}
    if "" in distinct:
        raise ConfigError(
            f"{place(rows_of([''])[0])} has no label, and other lines have one. Label all or none, and remove any "
            "header line."
        )
    if are_names:
        return named_labels(distinct, codes)
    numbers = {label: int(match[1]) for label in distinct if (match := _WHOLE_NUMBER.fullmatch(label))}
    names = [label for label in distinct if label not in numbers]
    if not names:
        return {"labels": np.array([numbers[label] for label in distinct], np.int64)[codes]}
    if missing := MISSING.intersection(names):
        raise refusal(
            missing,
            "stands for a missing value. Label that sample or leave it out, in a table with `where`",
        )
    if all(map(_NUMBERS.fullmatch, names)):
        raise refusal(
            names, "is not one whole number. For measurements or several labels, give a table's `label` as a list"
        )
    if compounds := _compounds(names):
        raise refusal(
            compounds,
            "looks like several labels. Give each class a column of 0 and 1, and list those under a table's `label`",
        )
    if numbers:
        # Digits and letters, or playing cards, have many of both kinds. A few names among numbers are slips.
        named_rows = rows_of(names)
        if len(names) <= min(2, len(numbers)) or 10 * len(named_rows) < len(codes):
            raise refusal(
                names,
                "is no whole number, and the others are. Correct it or leave it out, in a table with `where`",
            )
        scan_log.warn(
            "labels that are numbers among names, taken as class names", place(rows_of(numbers)[0]), len(numbers)
        )
    return named_labels(distinct, codes)


def _compounds(names: list[str]) -> list[str]:
    """The names that are lists, or are made of others, as `rust scab` is of `rust` and `scab`."""
    if lists := list(filter(_LIST.fullmatch, names)):
        return lists
    known = set(map(plain_spelling, names))
    for separator in ",;/+& ":
        spellings = {name: plain_spelling(name) for name in names if separator in plain_spelling(name)}
        pieces = {name: [piece.strip() for piece in spelling.split(separator)] for name, spelling in spellings.items()}
        compounds = [name for name in pieces if known.issuperset(pieces[name])]
        # Among hundreds of names of several words, a `baseball bat` beside `baseball` and `bat` is chance.
        if compounds and _NAMES_FOR_A_CHANCE * len(compounds) >= len(pieces):
            return compounds
        # Tags come again in many combinations. So do the words of `red apple` and `green apple`, but in fewer.
        uses = Counter(piece for name in pieces for piece in pieces[name])
        share_a_piece = [name for name in pieces if any(uses[piece] > 1 for piece in pieces[name])]
        if 2 * len(share_a_piece) > len(names) and (separator in ",;" or 2 * len(uses) < len(names)):
            return share_a_piece
    return []
