"""Tracks which slots of shared memory the trainer's arrays still use.

A lease ends when the last view is gone, in this process and in every child that was forked while it lived.
"""

import os
import select
import weakref
from collections import deque
from collections.abc import Callable

from prefetch.system.arrays import Array
from prefetch.system.posix import register_at_fork


class Leases:
    def __init__(self, on_fork: Callable[[], object]) -> None:
        """`on_fork` runs in each forked child. The leases keep it, and what it refers to, alive."""
        self.on_fork = on_fork
        self._live: set[int] = set()
        self._ended: deque[int] = deque()  # appended to by finalizers, on any thread
        self._inherited: list[tuple[_Fork, set[int]]] = []
        _all.add(self)
        _forget_ended_forks()

    def __len__(self) -> int:
        return len(self._live) - len(self._ended)

    def start(self, ticket: int, memory: Array) -> None:
        """`memory` must be fresh from `np.frombuffer`, so that every view of it keeps it alive."""
        self._live.add(ticket)
        weakref.finalize(memory, self._end, ticket).atexit = False

    def _end(self, ticket: int) -> None:
        self._ended.append(ticket)

    def ended(self) -> list[int]:
        """Each ticket once."""
        tickets = [self._ended.popleft() for _ in range(len(self._ended))]
        self._live.difference_update(tickets)
        if not self._inherited:
            return tickets
        waiting = {ticket for _, held in self._inherited for ticket in held} - self._live
        self._inherited = [(fork, held) for fork, held in self._inherited if fork.is_alive()]
        return list(waiting.union(tickets).difference(*(held for _, held in self._inherited)))

    def lend(self, fork: "_Fork") -> None:
        self._inherited.append((fork, self._live.difference(self._ended)))


class _Fork:
    """A pipe whose writing end only the child keeps."""

    def __init__(self) -> None:
        self._reading, self.writing = os.pipe()
        weakref.finalize(self, os.close, self._reading)

    def is_alive(self) -> bool:
        poller = select.poll()  # one cannot be shared between threads
        poller.register(self._reading, select.POLLIN)
        return not poller.poll(0)


_all: weakref.WeakSet[Leases] = weakref.WeakSet()
_forking: list[_Fork] = []
_lent: list[tuple[_Fork, list[Leases]]] = []  # keeps those alive that only a child still uses


def _forget_ended_forks() -> None:
    _lent[:] = [(fork, holders) for fork, holders in _lent if fork.is_alive()]


def _before_fork() -> None:
    _forget_ended_forks()
    if holders := [leases for leases in _all if len(leases)]:
        _forking.append(_Fork())
        _lent.append((_forking[-1], holders))
        for leases in holders:
            leases.lend(_forking[-1])


def _in_parent() -> None:
    while _forking:
        os.close(_forking.pop().writing)


def _in_child() -> None:
    _forking.clear()
    for leases in _all:
        leases.on_fork()


register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
