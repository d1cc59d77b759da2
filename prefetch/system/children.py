"""How our child processes are started."""

import ctypes
import os
import sys

from prefetch.system.inputs import Surroundings

# Keeping freed memory spares a page fault for every 4 kB of every temporary array.
# Each of glibc's settings has a variable, a number for `mallopt`, and our value.
_MALLOC_SETTINGS = [("MALLOC_MMAP_MAX_", -4, 0), ("MALLOC_TRIM_THRESHOLD_", -1, 1 << 30)]
_KEEP_FREED_MEMORY = {variable: str(value) for variable, _, value in _MALLOC_SETTINGS}
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SAME_HASHES = {"PYTHONHASHSEED": "0"}  # or a user's list(set(names)) would number the classes anew in each worker
WORKER_ENVIRONMENT = _KEEP_FREED_MEMORY | _SAME_HASHES | _ONE_THREAD


def keep_freed_memory() -> None:
    """For a fork, in which glibc has already read the environment."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for _, number, value in _MALLOC_SETTINGS:
            mallopt(number, value)


def python_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment(here: Surroundings) -> dict[str, str]:
    """Children import what this process would."""
    return WORKER_ENVIRONMENT | here.variables | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(here.import_path)}
