"""Catches what the decoders' C libraries print. It names no file, and is the only sign of some damage.

They write to descriptor 2, so that is pointed at a pipe for the time of a decode. Any other text that arrives
meanwhile, from another thread, is passed on.
"""

import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

_FROM_A_DECODER = re.compile(
    rb"libpng|JPEG|JFIF|Adobe color|SOS parameters|progression seq|^\[ ?(WARN|ERROR):|imdecode_"
)

_lock = threading.Lock()
_is_muted = False


@cache
def _pipe() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _pipe.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def complaints() -> Iterator[list[str]]:
    """The list is filled when the block ends. Python warnings, such as Pillow's about metadata, are dropped."""
    lines: list[str] = []
    if _is_muted or sys.__stderr__ is None:
        yield lines
        return
    with _lock, warnings.catch_warnings(action="ignore"):
        (reading, writing), saved = _pipe(), os.dup(2)
        try:
            os.dup2(writing, 2)
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            with suppress(OSError):  # there is nothing to read
                for line in os.read(reading, 1 << 16).splitlines(keepends=True):
                    if _FROM_A_DECODER.search(line):
                        lines.append(line.decode(errors="replace").strip())
                    elif line.strip():
                        os.write(2, line)


@contextmanager
def muted() -> Iterator[None]:
    """Drops all complaints, so that many threads can decode at once."""
    global _is_muted
    with complaints():
        _is_muted = True
        try:
            yield
        finally:
            _is_muted = False
