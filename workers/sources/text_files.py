"""Reads UTF-8 text files. A line's length is checked as it is read, so a huge one never fills the memory."""

import io
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from prefetch.errors import ConfigError
from prefetch.system.inputs import Stamp
from prefetch.workers.storage.packs import opened

MAX_LINE_BYTES = 64 << 20  # a cell of a table may hold a whole mask

_BLOCK = 1 << 20


def line_blocks(file: IO[bytes], path: Path | str) -> Iterator[bytes]:
    """Whole lines, each ending in a line feed. It closes the file. `path` is for messages."""
    with io.TextIOWrapper(file, "latin-1") as letters:  # one letter a byte, and every system's line ends as line feeds
        line_number = 0
        block = letters.read(_BLOCK).removeprefix(BOM_UTF8.decode("latin-1"))
        while block:
            rest_of_line = letters.readline(MAX_LINE_BYTES)
            line_number += block.count("\n") + 1
            if len(rest_of_line) == MAX_LINE_BYTES:
                raise ConfigError(f"{path}, line {line_number} is longer than the limit of {MAX_LINE_BYTES:,} bytes.")
            yield (block + rest_of_line).removesuffix("\n").encode("latin-1") + b"\n"
            block = letters.read(_BLOCK)


def decoded_text(data: bytes, path: Path | str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is UTF-16 or no text. Save it as UTF-8.")
    return text


def read_text(path: Path | str, expected: Stamp = None) -> str:
    """`expected` is the stamp that an object in object storage was listed with."""
    return decoded_text(b"".join(line_blocks(opened(str(path), expected), path)), path)


def stripped(line: str) -> str:
    """Ctrl-Z, the end mark of DOS, counts as a blank."""
    return line.strip().strip("\ufeff\x1a").strip()


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    return [(number, line) for number, line in enumerate(map(stripped, text.split("\n")), 1) if line]


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, stripped."""
    return [line for _, line in numbered_lines(read_text(path))]
