"""Runs a function in a fork of this process, which so inherits every object without pickling."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil


def open_descriptors() -> set[int]:
    return {fd for fd in map(int, os.listdir("/proc/self/fd")) if os.path.lexists(f"/proc/self/fd/{fd}")}


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _renew_multiprocessing() -> None:
    """As `multiprocessing` does in its own forks. Queues and managers' proxies then work in this one."""
    if util := sys.modules.get("multiprocessing.util"):
        util._finalizer_registry.clear()
        util._run_after_forkers()


class Fork:
    """It leads a process group of its own, and has the `pid`, `returncode` and `wait` of a Popen."""

    def __init__(self, run: Callable[[], object], without: Iterable[int] = ()) -> None:
        """`without` are descriptors that it must not hold open."""
        _flush()
        self.returncode: int | None = None
        self.pid = os.fork()
        with suppress(OSError):  # on both sides, so that it holds whichever runs first
            os.setpgid(self.pid, 0)
        if self.pid:
            self._process = psutil.Process(self.pid)
            return
        try:
            signal.set_wakeup_fd(-1)
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.signal(number, signal.SIG_DFL)
            nothing = os.open(os.devnull, os.O_RDWR)
            for fd in without:  # not closed, since the objects that own them may still close them
                os.dup2(nothing, fd, inheritable=fd <= 2)
            _renew_multiprocessing()
            run()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        _flush()
        os._exit(0)

    def wait(self, timeout: float | None = None) -> int:
        """Raises psutil.TimeoutExpired."""
        self.returncode = int(self._process.wait(timeout) or 0)
        return self.returncode
