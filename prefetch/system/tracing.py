"""Sees which files, folders and environment variables the user's code reads through Python.

What a library reads while it is being imported does not count. What a child process reads cannot be seen, nor what C
code reads, apart from `cv2.imread`.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

from prefetch.system.inputs import Inputs, Stamp, stamp

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/zoneinfo/", "<frozen ")
_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_OUR_READERS = ("prefetch.workers.storage", "prefetch.workers.index", "prefetch.system.inputs")


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, a library or the system, and so is not the user's own."""
    is_system = path.startswith(_SYSTEM) and not path.startswith(("/dev/shm/", "/proc/self/cwd/"))
    return is_system or path.startswith(_LIBRARY) or "-packages/" in path


@dataclass(eq=False)
class Trace:
    progress: Callable[[], None]
    variables: set[str] = field(default_factory=set)
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of folders, and of files that are open for both uses
    absent: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)

    def inputs(self, environment: dict[str, str]) -> Inputs:
        """A file that the code writes itself, such as a log, is no input."""
        inputs = Inputs(self.stamps | {path: None for path in self.absent if stamp(path) is None})
        for path in sorted(self.read - self.written):
            self.progress()
            inputs.add_content(path)
        inputs.add_variables(self.variables, environment)
        return inputs


_stat = os.stat
_traces: list[Trace] = []
_variable_sets: list[set[str]] = []


def _is_for_the_user(frame: FrameType | None) -> bool:
    """False in our own readers, in the import system's own work, and while a library's module is being run."""
    if frame and "importlib" in frame.f_code.co_filename:
        return False
    if frame and frame.f_globals.get("__name__", "").startswith(_OUR_READERS):
        return False
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_back is None or "importlib" not in frame.f_back.f_code.co_filename:
        return True  # no import is under way
    return not is_installed(frame.f_code.co_filename)


class _Environ(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> Any:
        if _variable_sets and any(name not in seen for seen in _variable_sets) and _is_for_the_user(sys._getframe(1)):
            for seen in _variable_sets:
                seen.add(name)
        return super().__getitem__(name)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _traces or event not in ("open", "os.listdir", "os.scandir", "os.rename"):
        return
    trace, name = _traces[-1], arguments[event == "os.rename"]
    trace.progress()
    if isinstance(name, int) or not _is_for_the_user(sys._getframe().f_back):
        return
    path = os.path.abspath(os.fsdecode(name or "."))
    if is_installed(f"{path}/"):
        return
    if event in ("os.listdir", "os.scandir") or (
        event == "open" and arguments[2] & (os.O_RDWR | os.O_CREAT) == os.O_RDWR
    ):
        trace.stamps.setdefault(path, stamp(path))
    elif event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        trace.written.add(path)
    else:
        trace.read.add(path)


def _heard_stat(path: Any, **options: Any) -> os.stat_result:
    """Stands in for `os.stat`, which has no audit event, to see the files that code looks for in vain."""
    try:
        return _stat(path, **options)
    except FileNotFoundError:
        if _traces and not is_installed(name := os.path.abspath(os.fsdecode(path))):
            _traces[-1].absent.update([name] if _is_for_the_user(sys._getframe(1)) else [])
        raise


@contextmanager
def _imread_heard() -> Iterator[None]:
    """OpenCV opens the file in C, which raises no audit event."""
    cv2: Any = sys.modules.get("cv2")
    if cv2 is None:
        yield
        return
    original = cv2.imread

    def imread(filename: Any, *arguments: Any, **options: Any) -> Any:
        if _traces:  # a module that has imported this function keeps it
            _traces[-1].read.add(os.path.abspath(os.fsdecode(filename)))
        return original(filename, *arguments, **options)

    cv2.imread = imread
    try:
        yield
    finally:
        cv2.imread = original


@cache
def _listen() -> None:
    sys.addaudithook(_hear)  # it cannot be removed


@contextmanager
def variables_read(names: set[str]) -> Iterator[None]:
    """Adds the name of each environment variable that is read to `names`."""
    kind, os.environ.__class__ = type(os.environ), _Environ
    _variable_sets.append(names)
    try:
        yield
    finally:
        _variable_sets[:] = [other for other in _variable_sets if other is not names]
        os.environ.__class__ = kind


@contextmanager
def traced(progress: Callable[[], None]) -> Iterator[Trace]:
    """`progress` is called at each file and folder."""
    _listen()
    trace = Trace(progress)
    _traces.append(trace)
    stat, os.stat = os.stat, _heard_stat
    try:
        with variables_read(trace.variables), _imread_heard():
            yield trace
    finally:
        os.stat = stat
        _traces.remove(trace)
