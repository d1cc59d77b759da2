"""A table's column as what a source needs: texts, numbers, or a filter. A CSV's cells arrive as they were typed."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.workers.index.table import text_column
from prefetch.workers.sources.label_texts import MISSING
from prefetch.workers.storage.arrow import pyarrow

MISSING_NUMBER = MISSING | {"", "None", "none", "na", "-", "?"}  # among numbers, these can be no names

_TRUTH = {"true": 1.0, "false": 0.0}
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"[-+]?\d+,\d+"), re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_PLAIN = r"(0|[1-9]\d{0,17})([.,]\d*)?|[.,]\d+"  # 007 is a name
_GROUPED = r"[1-9]\d{0,2}((\.\d{3})+,\d+|(,\d{3})+(\.\d+)?|([\s']\d{3})+([.,]\d+)?)"
_ACCOUNTING = r"\(\d+[.,]\d+\)|\d+[.,]\d+-"  # negative numbers, which are refused and not taken for texts
_NUMBER = re.compile(rf"[-+]?(({_PLAIN}|{_GROUPED})([eE][-+]\d+)?|inf)|(?i:nan)|{_ACCOUNTING}")


def _plain_digits(text: str) -> str:
    """With the ASCII forms of full-width digits and of the typographic minus."""
    return text if text.isascii() else normalize("NFKC", text).replace("\u2212", "-")


def _meaning(value: object) -> object:
    """Equal for 1, "1.0" and "TRUE", and for "Train" and "train"."""
    text = str(value).strip().casefold()
    if "_" in text:  # Python would read 1_2 as 12
        return text
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return _TRUTH[text] if text in _TRUTH else float(text)
    return text


@dataclass(frozen=True)
class Cells:
    name: str
    values: Any  # a pyarrow array
    place: Callable[[int], str]  # where a row stands in its file

    @property
    def _is_text(self) -> bool:
        return str(self.values.type) in ("string", "large_string", "string_view", "null")

    @property
    def are_lists(self) -> bool:
        return hasattr(self.values.type, "value_field")

    def coded(self) -> tuple[list[str], Array]:
        """The distinct texts, and each row's place among them. An empty cell is ""."""
        if self.values.type.num_fields:
            raise ConfigError(f"the column {self.name!r} holds {self.values.type}, and needs one value a row.")
        encoded = self.values.cast(pyarrow().large_string()).fill_null("").dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)

    def matches(self, wanted: Sequence[object]) -> Array:
        meanings, (distinct, codes) = set(map(_meaning, wanted)), self.coded()
        return np.asarray(np.array([_meaning(text) in meanings for text in distinct], bool)[codes])

    def numbers(self) -> Array:
        """float64, with NaN for a cell that is empty or says n/a."""
        if not self._is_text:
            return np.asarray(self.values.cast(pyarrow().float64(), safe=False).to_numpy(zero_copy_only=False))
        (distinct, codes), numbers = self.coded(), []
        commas = list(filter(_DECIMAL_COMMA.fullmatch, distinct))
        has_decimal_commas = not all(map(_THOUSANDS.fullmatch, commas)) and not any("." in text for text in distinct)
        for code, text in enumerate(distinct):
            spelling = text.replace(",", ".") if has_decimal_commas else text
            number = np.nan if text in MISSING_NUMBER else _meaning(_plain_digits(spelling))
            if isinstance(number, str):
                where = self.place(int(np.argmax(codes == code)))
                raise ConfigError(f"{where}: {self.name} is {text!r:.60}. Write numbers like 1234.5.")
            numbers.append(number)
        return np.asarray(np.array(numbers, np.float64)[codes])

    def taken(self, rows: Array) -> "Cells":
        return Cells(self.name, self.values.take(rows), lambda row: self.place(rows[row]))

    def flattened(self) -> tuple["Cells", Array]:
        """The items of all lists, and the row of each."""
        lengths = pyarrow("compute").list_value_length(self.values).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(lengths)), lengths)
        return Cells(self.name, self.values.flatten(), lambda item: self.place(rows[item])), rows

    def as_lists(self) -> "Cells":
        """A CSV holds lists as text, such as `[[1, 2, 3, 4]]`, or for a single one `[1, 2, 3, 4]` or `1 2 3 4`."""
        if not self._is_text:
            return self
        lists = []
        for row, text in enumerate(self.values.to_pylist()):
            text = (text or "").strip().replace("(", "[").replace(")", "]")
            try:
                lists.append(json.loads(text) if "[" in text else list(map(float, text.replace(",", " ").split())))
            except (ValueError, RecursionError):
                raise ConfigError(f"{self.place(row)}: {self.name} is {text!r:.60}, and no list of numbers.") from None
        nested = [
            cell if isinstance(cell, list) and all(isinstance(item, list) for item in cell) else [cell]
            for cell in lists
        ]
        return Cells(self.name, pyarrow().array(nested), self.place)

    def extra(self) -> Array:
        """Numbers if all are, or are missing, and else texts."""
        if self.are_lists:
            items, rows = self.flattened()
            if len(set(np.bincount(rows, minlength=len(self.values)).tolist())) > 1:
                raise ConfigError(f"the column {self.name!r} holds lists of different lengths, which extras cannot.")
            flat = items.extra()
            return flat.reshape(len(self.values), -1, *flat.shape[1:])
        if not self._is_text and (plain := self.values.to_numpy(zero_copy_only=False)).dtype.kind in "biuf":
            return np.array(plain)
        distinct, codes = self.coded()
        if all(re.fullmatch(r"-?(0|[1-9]\d{0,17})", text) for text in distinct):
            return np.asarray(np.array(list(map(int, distinct)), np.int64)[codes])
        others = [text for text in distinct if not _NUMBER.fullmatch(_plain_digits(text))]
        if len(others) < len(distinct) and MISSING_NUMBER.issuperset(others):
            return self.numbers()
        return np.asarray(text_column(distinct)[codes])
