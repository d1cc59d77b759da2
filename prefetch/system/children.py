"""How our child processes are started."""

import os
import sys

from prefetch.system.inputs import Surroundings

# Keeping freed memory spares a page fault for every 4 kB of every temporary array.
_TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SAME_HASHES = {"PYTHONHASHSEED": "0"}  # or a user's list(set(names)) would number the classes anew in each worker
WORKER_ENVIRONMENT = _TUNING | _SAME_HASHES | _ONE_THREAD


def python_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment(here: Surroundings) -> dict[str, str]:
    """Children import what this process would."""
    return WORKER_ENVIRONMENT | here.variables | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(here.import_path)}
