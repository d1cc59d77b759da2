"""A text file that names the images. It is read in blocks, whose plain lines NumPy splits all at once.

That is what lets a long list start soon. Ten million lines take about 6 s of CPU this way, and 65 s line by line.
One regular expression for a whole block needs 16 s for the splitting alone.
"""

import re
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array
from prefetch.system.settings import AnyPath, OptionalPath, default
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table, text_column, texts
from prefetch.workers.sources.file_names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, clean_path
from prefetch.workers.sources.label_texts import labels_of
from prefetch.workers.sources.text_files import line_blocks, read_text, stripped
from prefetch.workers.sources.videos import MayHoldVideos
from prefetch.workers.storage.packs import local_copy

_LABEL = r'(?:(?P<separator>\s*[\s,;]\s*)(?P<quote>"?)(?P<label>.*?)"?)?'
# Names may hold spaces, so the path is what is quoted, or runs to its image suffix, or to a whole number at the end.
_QUOTED = re.compile(rf'"([^"]+)"{_LABEL}')
_URL_WITH_QUERY = re.compile(rf"(https?://[^\s?]+\?[^\s,;]*(?:[,;][^\s,;=]*=[^\s,;]*)*){_LABEL}")
_WITH_SUFFIX = re.compile(rf"(.+\.(?:{'|'.join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)}|npy)){_LABEL}", re.IGNORECASE)
_ANY_NAME = re.compile(r"(.+?)(?:(?P<separator>[\s,;])(?P<quote>)(?P<label>[-+]?\d+))?")
_LONGEST_LINE, _LONGEST_PLAIN_LINE = 4096, 256
_INDEX_COLUMN = re.compile(r"(?P<number>\d+)\s+(?P<name>\D.*)"), re.compile(r"(?P<name>.*\D)\s+(?P<number>\d*\.?\d+)")

# What each byte is: part of a word, the end of a line, a separator, or something that needs a closer look.
_WORD, _END, _SEPARATOR, _ODD = range(4)
_KINDS = bytes(
    _END
    if byte == 10
    else _SEPARATOR
    if byte in b" \t,;"
    else _WORD
    if 32 < byte < 127 and byte not in b'"\\'
    else _ODD
    for byte in range(256)
)


def _cut(data: Array, starts: Array, stops: Array) -> Array:
    """Those parts of the bytes, as a column of texts. `data` has zeros to spare at its end."""
    width = int((stops - starts).max(initial=1)) or 1
    rows = sliding_window_view(data, width)[starts]
    rows *= np.arange(width, dtype=np.int16) < (stops - starts).astype(np.int16)[:, None]
    return rows.view(f"S{width}")[:, 0]


def _distinct(column: Array) -> tuple[list[str], Array]:
    is_short = column.itemsize <= 8  # numbers sort far faster than texts
    values, codes = np.unique(column.astype("S8").view(np.uint64) if is_short else column, return_inverse=True)
    return texts(values.view("S8") if is_short else values), codes


def _plain_lines(block: bytes) -> tuple[Array, Array, Array, Array]:
    """Where each line ends and whether it is plain, and the names and labels of those that are.

    A plain line is one word, or an image's name, one separator and a word without a dot.
    """
    data = np.frombuffer(block + bytes(_LONGEST_PLAIN_LINE), np.uint8)
    kinds = np.frombuffer(block.translate(_KINDS), np.uint8)
    marks = np.flatnonzero(kinds.view(bool))
    last = np.flatnonzero(kinds[marks] == _END)
    ends, inner = marks[last], np.diff(last, prepend=-1) - 1
    starts = np.concatenate([[0], ends[:-1] + 1])
    starts += 2 * ((data[starts] == ord(".")) & (data[starts + 1] == ord("/")))
    middles = marks[last - (inner == 1)]
    has_label = (inner == 1) & (kinds[middles] == _SEPARATOR) & (middles + 1 < ends) & (middles - starts > 5)
    is_plain = ((inner == 0) | has_label) & (starts < ends) & (ends - starts < _LONGEST_PLAIN_LINE)
    is_plain &= (data[starts] != ord(".")) | (data[starts + 1] != ord("/"))

    rows = np.flatnonzero(is_plain & has_label)
    tails, codes = _distinct(_cut(data, middles[rows] - 5, middles[rows]))
    is_plain[rows] = np.array(["." in t and t.rpartition(".")[2].lower() in IMAGE_SUFFIXES for t in tails], bool)[codes]
    labels = _cut(data, np.minimum(middles + 1, ends)[is_plain], ends[is_plain])
    has_no_dot = np.strings.find(labels, b".") < 0
    is_plain[is_plain] = has_no_dot
    return ends, is_plain, _cut(data, starts[is_plain], middles[is_plain]), labels[has_no_dot]


def _have_an_index_column(labels: list[str]) -> bool:
    """Whether they are like `cat 0` and `dog 1`, or `cat 0.93`. `grade 1` and `grade 2`, or `Audi 2012`, are names."""
    for form in _INDEX_COLUMN:
        matches = [match for label in labels if (match := form.fullmatch(label))]
        if len(matches) == len(labels) and len({match["name"] for match in matches}) > 1:
            return all(float(match["number"]) <= len(labels) for match in matches)
    return False


def _repeats(names: Array) -> tuple[int, int]:
    """How many names have come before, and the row of the first such one."""
    hashes, width = np.empty(len(names), np.uint64), -(-names.itemsize // 8)
    for first in range(0, len(names), 1 << 14):
        words = names[first : first + (1 << 14)].astype(f"S{8 * width}").view(np.uint64).reshape(-1, width)
        hashes[first : first + len(words)] = Draws.keyed(*words.T).keys
    ordered = np.sort(hashes)
    repeated, seen = ordered[1:][ordered[1:] == ordered[:-1]], set()
    for first in range(0, len(names), 1 << 16) if len(repeated) else ():
        block_hashes = hashes[first : first + (1 << 16)]
        nearest = repeated[np.searchsorted(repeated, block_hashes).clip(max=len(repeated) - 1)]
        for row in np.flatnonzero(nearest == block_hashes).tolist():
            if block_hashes[row] in seen:
                return len(repeated), first + row
            seen.add(block_hashes[row])
    return 0, 0


class List(MayHoldVideos, frozen=True, tag="list"):
    """A text file with one image path a line, and perhaps a label after it."""

    path: AnyPath
    root: OptionalPath = default(None)  # where relative paths start; by default the list's folder

    def files(self) -> list[Path]:
        return [self.path, *super().files()]

    def _entry(self, number: int, raw: bytes, scan_log: ScanLog) -> tuple[str, str] | None:
        """The path and the label of any line."""
        try:
            text = stripped(raw.decode())
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            read_text(self.path)  # it names the wrong encoding
        line = text.rstrip(",; \t")  # empty cells
        if not line or line.startswith("# "):
            if text:
                scan_log.count("comments and empty rows, skipped", f"{self.path}, line {number}")
            return None
        if len(line) > _LONGEST_LINE:
            raise ConfigError(f"{self.path}, line {number} is longer than the limit of {_LONGEST_LINE} characters.")
        match = next(
            filter(None, (form.fullmatch(line) for form in (_QUOTED, _URL_WITH_QUERY, _WITH_SUFFIX, _ANY_NAME)))
        )
        label = match["label"] or ""
        if label and not match["quote"] and (mark := match["separator"].strip(" ")) and mark in label:
            raise ConfigError(f"{self.path}, line {number} has more than a path and a label. Remove the other columns.")
        return clean_path(match[1].strip()), label

    def _entries(self, block: bytes, before: int, scan_log: ScanLog) -> tuple[Array, Array, Array]:
        """The number, the path and the label of each line that has a path. `before` lines precede the block."""
        ends, is_plain, names, labels = _plain_lines(block)
        rows = np.flatnonzero(is_plain)
        entries = {
            row: entry
            for row in np.flatnonzero(~is_plain).tolist()
            if (entry := self._entry(before + row + 1, block[ends[row - 1] + 1 if row else 0 : ends[row]], scan_log))
        }
        if entries:
            order = np.argsort(rows := np.concatenate([rows, list(entries)]))
            more_names, more_labels = map(text_column, zip(*entries.values(), strict=True))
            rows, names = rows[order], np.concatenate([names, more_names])[order]
            labels = np.concatenate([labels, more_labels])[order]
        return before + rows + 1, names, labels

    def scan(self, scan_log: ScanLog) -> Table:
        file = local_copy(self.path, scan_log.stamp(self.path), scan_log.recorder.progress)
        most = sum(block.count(b"\n") for block in line_blocks(file.open("rb"), self.path))
        names, lines, codes = np.zeros(most, "S1"), np.empty(most, np.uint32), np.empty(most, np.uint32)
        places: dict[str, int] = {}
        count = before = 0
        for block in line_blocks(file.open("rb"), self.path):
            numbers, block_names, labels = self._entries(block, before, scan_log)
            scan_log.recorder.progress(len(numbers))
            rows = slice(count, count := count + len(numbers))
            if count > most:
                raise ConfigError(f"{self.path} has changed while it was read.")
            if len(numbers) and block_names.itemsize > names.itemsize:
                names, narrower = np.zeros(most, block_names.dtype), names
                names[: rows.start] = narrower[: rows.start]
                del narrower
            distinct, block_codes = _distinct(labels)
            codes[rows] = np.array([places.setdefault(label, len(places)) for label in distinct], int)[block_codes]
            names[rows], lines[rows], before = block_names, numbers, before + block.count(b"\n")

        def place(row: int) -> str:
            return f"{self.path}, line {lines[row]}"

        again, first = _repeats(names[:count])
        if again:
            scan_log.count("lines that name an image again, used", place(first), again)
        columns = labels_of(list(places), codes[:count], place, scan_log, self.class_names)
        if not self.class_names and _have_an_index_column(list(places)):
            raise ConfigError(
                f"{place(0)} has {columns['classes'][columns['labels'][0]]!r} after its path, which looks like two "
                "columns. Remove one, or use a table source and name the column under `label`."
            )
        return Table(count, root=self.root or self.path.parent, names=names[:count], **columns)
