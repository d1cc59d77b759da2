"""Catches what the decoders' C libraries print. It names no file, and is the only sign of some damage.

They write to descriptor 2, so that is pointed at a pipe for the time of a decode. Any other text that arrives
meanwhile, from another thread, is passed on. Threads may decode at the same time. If a complaint could be either's,
each decodes again by itself. So does one whose complaint may have found the pipe full.
"""

import errno
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TypeVar

from prefetch.system.posix import register_at_fork

T = TypeVar("T")

_FROM_A_DECODER = re.compile(
    rb"^(?!.*DataWarning).*(libpng|Corrupt JPEG|JPEG file|JFIF|Adobe color|SOS parameters|progression seq|imdecode_)"
    rb"|^\[ ?(WARN|ERROR):\d+@"
)
_PROBE = b"\0prefetchd\0" * 40  # longer than a complaint, and short enough for a pipe to take it whole or not at all
_FULL = "so much is written to standard error that a decoder's complaint could be lost"
_TRIES = 10


class _Listeners:
    def __init__(self) -> None:
        self.lists: dict[int, list[str]] = {}  # of the blocks under way
        self.changed = threading.Condition()
        self.door = threading.Lock()  # whoever wants to be alone keeps it shut
        self._pipe: tuple[int, int] | None = None
        self._saved = 2

    def add(self, lines: list[str]) -> None:
        with self.changed:
            if not self.lists:
                if self._pipe is None:
                    self._pipe = os.pipe()
                    for end in self._pipe:
                        os.set_blocking(end, False)
                self._saved = os.dup(2)
                self._drain()  # a child process may have inherited the pipe, and filled it
                os.dup2(self._pipe[1], 2)
            self.lists[id(lines)] = lines

    def remove(self, lines: list[str]) -> None:
        with self.changed:
            if len(self.lists) == 1:
                os.dup2(self._saved, 2)
            self._drain()
            del self.lists[id(lines)]
            if not self.lists:
                os.close(self._saved)
                self.changed.notify_all()

    def _drain(self) -> None:
        assert self._pipe
        has_room, text = False, b""
        with suppress(OSError):
            has_room = os.write(self._pipe[1], _PROBE) == len(_PROBE)
        with suppress(OSError):
            text = os.read(self._pipe[0], 1 << 16)
        heard, others, follows = [] if has_room else [_FULL], b"", False
        for line in text.replace(_PROBE, b"").splitlines(keepends=True):
            if is_complaint := bool(_FROM_A_DECODER.search(line)):
                heard.append(line.decode(errors="replace").strip())
            elif line.strip() or not follows:  # OpenCV ends with an empty line
                others += line
            follows = is_complaint
        for own in self.lists.values():
            own += heard
        if others:
            with suppress(OSError):
                os.write(self._saved, others)

    def after_fork(self) -> None:
        if self.lists:
            os.dup2(self._saved, 2)
        self.__init__()  # type: ignore[misc]


_listeners = _Listeners()
register_at_fork(after_in_child=_listeners.after_fork)


@contextmanager
def complaints(alone: bool = False) -> Iterator[list[str]]:
    """The list is filled when the block ends. The main thread also drops Python warnings, such as Pillow's."""
    lines: list[str] = []
    if sys.__stderr__ is None:
        yield lines
        return
    with _listeners.door if alone else nullcontext():
        with nullcontext() if alone else _listeners.door, _listeners.changed:
            _listeners.changed.wait_for(lambda: not (alone and _listeners.lists))
            _listeners.add(lines)
        try:
            is_main = threading.current_thread() is threading.main_thread()  # the filters belong to all threads
            with warnings.catch_warnings(action="ignore") if is_main else nullcontext():
                yield lines
        finally:
            _listeners.remove(lines)


def _heard(decode: Callable[[], T], alone: bool) -> tuple[T, list[str]]:
    for _ in range(_TRIES):
        with complaints(alone) as lines:
            result = decode()
        if _FULL not in lines:
            return result, lines
    raise BlockingIOError(errno.EAGAIN, _FULL)


def with_complaints(decode: Callable[[], T]) -> tuple[T, list[str]]:
    """The result, and the complaints about just that."""
    result, lines = _heard(decode, alone=False)
    if lines and threading.active_count() > 1:
        result, again = _heard(decode, alone=True)
        # Another thread may have printed the same words, but hardly both times. OpenCV's lines hold a time.
        lines = [line for line in again if line in lines or line.startswith("[")]
    return result, lines
