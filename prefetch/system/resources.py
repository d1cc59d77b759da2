"""How many cores and how much memory this process may really use. Both obey cgroups, version 1 and 2."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def own_cgroups(root: Path = Path("/")) -> str:
    """The kernel's list of this process's cgroups."""
    with suppress(OSError):
        return (root / "proc/self/cgroup").read_text()
    return ""


def _cgroup_folders(controller: str, root: Path, cgroups: str | None = None) -> Iterator[Path]:
    """A process's cgroup and its ancestors: a limit on any of them binds."""
    for line in (own_cgroups(root) if cgroups is None else cgroups).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            cgroup = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (cgroup, *cgroup.parents))


def _words(*files: Path) -> list[str]:
    return [word for file in files for word in file.read_text().split()]


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, _words(*(folder / name for name in names)))
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory(root: Path = Path("/"), cgroups: str | None = None) -> int:
    """Bytes that this process, or one in `cgroups`, can still take. File cache that the kernel would give up counts."""
    available = int(psutil.virtual_memory().available)
    for folder in _cgroup_folders("memory", root, cgroups):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):
                limit, usage = map(int, _words(folder / limit_file, folder / usage_file))
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                available = min(available, limit - usage + cache)
    return max(available, 0)


def give_back_free_memory() -> None:
    """Our processes tell glibc to keep what they free."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class RunQueue:
    """The time that this thread has spent waiting for a core. It stays 0 where the kernel does not tell."""

    def __init__(self) -> None:
        self._file = None
        with suppress(OSError):
            self._file = open("/proc/thread-self/schedstat", "rb", buffering=0)  # noqa: SIM115 (a worker keeps it)

    def seconds(self) -> float:
        return int(os.pread(self._file.fileno(), 100, 0).split()[1]) / 1e9 if self._file else 0.0
