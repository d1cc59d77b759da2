"""Sees which files, folders and environment variables the user's code reads through Python.

What a library reads while it is being imported does not count. What a child process reads cannot be seen, nor what C
code reads, apart from `cv2.imread`.

Our own processes listen to Python's audit events. An audit hook can never be removed, so the trainer's process gets
none. There the functions that raise those events are wrapped, and only while the user's code is being watched. That
misses a direct `io.FileIO`, and a function such as `open` that was put into an object or a closure beforehand.
"""

import importlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any, Literal

from prefetch.system.inputs import Inputs, Stamp, stamp
from prefetch.system.posix import register_at_fork
from prefetch.system.wrapping import wrapped

_Use = Literal["read", "written", "stamped", "absent"]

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
    thread: int = field(default_factory=threading.get_ident)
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


_traces: list[Trace] = []
_variable_sets: list[set[str]] = []
_wrappers = ExitStack()  # in a trainer, the first trace to begin fills it, and the last one to end closes it
_lock = threading.RLock()
register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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


def _current_traces() -> list[Trace]:
    """This thread's innermost. A thread that has none may be working for any that has one."""
    innermost = {trace.thread: trace for trace in _traces.copy()}
    thread = threading.get_ident()
    return [innermost[thread]] if thread in innermost else list(innermost.values())


def _note(use: _Use, name: Any) -> None:
    """Only the hook and the wrappers call it."""
    traces = _current_traces()
    for trace in traces:
        trace.progress()
    caller: FrameType | None = sys._getframe()
    while caller and caller.f_globals.get("__name__") in (__name__, wrapped.__module__):
        caller = caller.f_back
    if not traces or not isinstance(name, str | bytes | os.PathLike | None) or not _is_for_the_user(caller):
        return
    path = os.path.abspath(os.fsdecode(name or "."))
    if is_installed(f"{path}/"):
        return
    for trace in traces:
        if use == "stamped":
            trace.stamps.setdefault(path, stamp(path))
        else:
            {"read": trace.read, "written": trace.written, "absent": trace.absent}[use].add(path)


def _use_of(flags: int) -> _Use:
    if flags & (os.O_RDWR | os.O_CREAT) == os.O_RDWR:
        return "stamped"
    return "written" if flags & (os.O_WRONLY | os.O_RDWR) else "read"


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _traces:
        return
    if event == "open":
        _note(_use_of(arguments[2]), arguments[0])
    elif event in ("os.listdir", "os.scandir"):
        _note("stamped", arguments[0])
    elif event == "os.rename":
        _note("written", arguments[1])


def _open(original: Any, *arguments: Any, **options: Any) -> Any:
    given = dict(zip(("file", "mode"), arguments, strict=False)) | options
    letters = set(given.get("mode", "r"))
    use: _Use = "written" if letters & set("wax") else "stamped" if "+" in letters else "read"
    _note(use, given.get("file", given.get("path")))  # NumPy calls it `path`
    return original(*arguments, **options)


def _os_open(original: Any, path: Any, flags: int, *arguments: Any, **options: Any) -> Any:
    _note(_use_of(flags), path)
    return original(path, flags, *arguments, **options)


def _list(original: Any, path: Any = None) -> Any:
    _note("stamped", path)
    return original(path)


def _rename(original: Any, src: Any, dst: Any, **options: Any) -> Any:
    _note("written", dst)
    return original(src, dst, **options)


def _stat(original: Any, path: Any, **options: Any) -> Any:
    try:
        return original(path, **options)
    except FileNotFoundError:
        _note("absent", path)
        raise


def _imread(original: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
    _note("read", filename)
    return original(filename, *arguments, **options)


_Arounds = dict[str, Callable[..., Any]]
_WITHOUT_AUDIT_EVENT: _Arounds = {"os:stat": _stat, "cv2:imread": _imread}
_WITH_AUDIT_EVENT: _Arounds = {
    "builtins:open": _open,
    "os:open": _os_open,
    "os:listdir": _list,
    "os:scandir": _list,
    "os:rename": _rename,
    "os:replace": _rename,
    # These keep one of the above elsewhere than in a global: `np.loadtxt` and, from Python 3.13, `Path.glob`.
    "numpy.lib._datasource:open": _open,
    "glob:_StringGlobber.scandir": _list,
}


@cache
def _listens_for_good() -> bool:
    """Begins to, if this process is one of our own programs."""
    program = getattr(sys.modules["__main__"], "__spec__", None)
    if not (program and program.name.startswith("prefetch.")):
        return False
    sys.addaudithook(_audit)
    importlib.import_module("cv2")
    _wrappers.enter_context(wrapped(_WITHOUT_AUDIT_EVENT))
    return True


@contextmanager
def variables_read(names: set[str]) -> Iterator[None]:
    """Adds the name of each environment variable that is read to `names`."""
    with _lock:
        _variable_sets.append(names)
        os.environ.__class__ = _Environ
    try:
        yield
    finally:
        with _lock:
            _variable_sets[:] = [other for other in _variable_sets if other is not names]
            if not _variable_sets:
                os.environ.__class__ = os._Environ


@contextmanager
def traced(progress: Callable[[], None]) -> Iterator[Trace]:
    """`progress` is called at each file and folder."""
    trace = Trace(progress)
    with _lock:
        if not _traces and not _listens_for_good():
            _wrappers.enter_context(wrapped(_WITHOUT_AUDIT_EVENT | _WITH_AUDIT_EVENT))
        _traces.append(trace)
    try:
        with variables_read(trace.variables):
            yield trace
    finally:
        with _lock:
            _traces.remove(trace)
            if not _traces and not _listens_for_good():
                _wrappers.close()
