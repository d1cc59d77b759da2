"""What every child of the daemon does first."""

import ctypes
import io
import os
import signal
import sys

from prefetch.ipc.arena import Arena
from prefetch.ipc.discovery import read_launch
from prefetch.ipc.protocol import Launch

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit()


def begin(arguments: list[str]) -> tuple[Arena, Launch]:
    """The first two arguments are the daemon's process id and the shared memory's descriptor."""
    die_with_parent(int(arguments[0]))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # our group is not the terminal's, and user code may print
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    arena = Arena(int(arguments[1]))
    return arena, read_launch(arena)
