"""The daemon's child processes: it starts them, watches them, and replaces the dead, the stuck and the leaking."""

import importlib
import itertools
import logging
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil

from prefetch.config.sections import START_PATIENCE, Runtime
from prefetch.daemon.events import Lost, Retiring, WorkerId
from prefetch.errors import DaemonError
from prefetch.ipc.arena import Arena
from prefetch.ipc.progress import ProgressSlot
from prefetch.system.children import python_command
from prefetch.system.forking import Fork, open_descriptors

log = logging.getLogger(__name__)

INDEXER_SEAT = 0

_STOPPED_PATIENCE = 2.0  # seconds
_REAP_PATIENCE = 1.0  # a killed process that hangs in the kernel never runs its own code again
_FALSE_STARTS = 10


class Spawner:
    """Starts children as new programs or, if the daemon is a fork of its trainer, as forks of that.

    Until the daemon has threads, any child is a fork, which saves the time of its imports.
    """

    def __init__(self, arena: Arena, inherited: set[int] | None) -> None:
        """`inherited` are the trainer's descriptors, which forks keep."""
        self.arena, self._inherited = arena, inherited

    def __call__(self, module: str, *arguments: object) -> subprocess.Popen[bytes] | Fork:
        # A group of its own keeps Ctrl-C away, and lets us end what the user's code has started.
        fd, words = self.arena.fileno(), list(map(str, (os.getpid(), self.arena.fileno(), *arguments)))
        if self._inherited is None and psutil.Process().num_threads() > 1:
            return subprocess.Popen(
                python_command(module, *words), stdin=subprocess.DEVNULL, pass_fds=[fd], process_group=0
            )
        kept = {1, 2} if self._inherited is None else self._inherited
        return Fork(lambda: importlib.import_module(module).main(words), open_descriptors() - kept - {fd})


class Child:
    """A worker, or the indexer."""

    def __init__(self, spawn: Spawner, seat: int, now: float, module: str, *arguments: object) -> None:
        self.seat, self.progress_slot = seat, ProgressSlot(spawn.arena, seat)
        self.progress_slot.show("")
        self.joined = self.retiring = False
        self.settled_memory: int | None = None
        self._progress, self._progress_at = -1, now
        self._killed: tuple[str, float] | None = None
        self._popen = spawn(module, seat, *arguments)
        self.process = psutil.Process(self._popen.pid)

    @property
    def succeeded(self) -> bool:
        return self._popen.returncode == 0

    def private_memory(self) -> int:
        with suppress(psutil.Error):
            memory = self.process.memory_info()
            return int(memory.rss - memory.shared)
        return 0

    def kill(self, cause: str = "", now: float = 0.0) -> None:
        self._killed = self._killed or (cause, now)
        if self._popen.returncode is None:  # its id is still ours
            with suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            self._popen.wait(_REAP_PATIENCE)

    def ending(self, now: float, is_busy: bool, timeout: float) -> str | None:
        """How it ended, once it can write no more. Kills it if it is stuck."""
        if os.waitid(os.P_PID, self._popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            self.kill()
            code = self._popen.wait()
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            return (self._killed and self._killed[0]) or how
        if self._killed:
            return self._killed[0] if now - self._killed[1] > _REAP_PATIENCE else None
        progress, timeout = self.progress_slot.read()[0], timeout if self.joined else max(timeout, START_PATIENCE)
        if progress != self._progress or not is_busy:
            self._progress, self._progress_at = progress, now
        elif now - self._progress_at > timeout:
            self.kill(f"made no progress for {timeout:g} s, the limit that runtime.timeout sets", now)
        elif now - self._progress_at > _STOPPED_PATIENCE and self.process.status() == psutil.STATUS_STOPPED:
            self.kill("was stopped", now)
        return None


class LocalWorkers:
    def __init__(self, spawn: Spawner, endpoint: str, runtime: Runtime, size: int) -> None:
        self.size = size
        self.restarts = 0
        self.children: dict[WorkerId, Child] = {}
        self._spawn, self._endpoint, self._runtime = spawn, endpoint, runtime
        self._serial = itertools.count()
        self._false_starts = 0

    def join(self, worker: WorkerId) -> bool:
        """Whether the worker is still wanted."""
        child = self.children.get(worker)
        if child is None or child.retiring or child.joined:
            return False
        child.joined, self._false_starts = True, 0
        return True

    def dismiss(self, worker: WorkerId, now: float) -> None:
        self.children[worker].kill("was dismissed", now)

    def tend(self, now: float, is_busy: Callable[[WorkerId], bool]) -> Iterator[Lost | Retiring]:
        for worker, child in list(self.children.items()):
            busy = not child.joined or is_busy(worker)
            if cause := child.ending(now, busy, self._runtime.timeout):
                del self.children[worker]
                yield self._mourn(worker, child, cause)
            elif child.joined and busy and not child.retiring and self._leaks(child):
                log.warning("Worker %d has grown by more than runtime.max_leak_mb. Recycling it.", child.process.pid)
                self.restarts += 1
                child.retiring = True
                yield Retiring(worker)

        active = [(worker, child) for worker, child in self.children.items() if not child.retiring]
        for worker, child in active[self.size :]:
            child.retiring = True
            if child.joined:
                yield Retiring(worker)
            else:
                self.dismiss(worker, now)
        self.fill(now)

    def fill(self, now: float) -> None:
        """Starts the workers that are missing."""
        for _ in range(self.size - sum(not child.retiring for child in self.children.values())):
            seats = {child.seat for child in self.children.values()}
            seat = next(seat for seat in itertools.count(INDEXER_SEAT + 1) if seat not in seats)
            name = f"worker-{next(self._serial)}"
            self.children[name.encode()] = Child(
                self._spawn, seat, now, "prefetch.workers.process.local", self._endpoint, name
            )

    def note_shard(self, worker: WorkerId) -> None:
        child = self.children[worker]
        if child.settled_memory is None:
            child.settled_memory = child.private_memory()

    def _leaks(self, child: Child) -> bool:
        settled = child.settled_memory
        return settled is not None and child.private_memory() - settled > self._runtime.max_leak_mb << 20

    def _mourn(self, worker: WorkerId, child: Child, cause: str) -> Lost:
        sample = child.progress_slot.read()[1]
        if not child.retiring:
            log.warning("Worker %d %s%s. Replacing it.", child.process.pid, cause, sample and f", at {sample!r}")
            self.restarts += 1
            self._false_starts += not child.joined
            if self._false_starts >= _FALSE_STARTS + self.size:
                raise DaemonError(f"Workers cannot start: the last one {cause}.")
        return Lost(worker, sample, cause)

    def close(self) -> None:
        for child in self.children.values():
            child.kill()
        for child in self.children.values():
            child.reap()
