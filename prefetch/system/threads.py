"""Runs many small jobs that may each wait for storage."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = 64
SLOW = 0.001  # seconds; a read from the page cache takes a twentieth of this, and a hand-over to a thread a tenth
_SPELL = 2048  # items, after which it looks again whether threads are needed


def in_threads(function: Callable[[Item], Result], items: Iterable[Item], count: int = THREADS) -> Iterator[Result]:
    """Like `map`, with few results held at a time."""
    threads = ThreadPoolExecutor(count, "storage")
    started: deque[Future[Result]] = deque()
    try:
        for item in items:
            started.append(threads.submit(function, item))
            if len(started) > 2 * count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def overlapped(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. Once three calls in a row have been slow the next go to threads, which only pay on slow storage."""
    rest, slow = iter(items), 0
    for item in rest:
        start = time.perf_counter()
        result = function(item)
        slow = (slow + 1) * (time.perf_counter() - start > SLOW / 4)
        yield result
        if slow == 3:
            yield from in_threads(function, islice(rest, _SPELL))
            slow = 0


def one_ahead(
    function: Callable[[Item], Result],
    items: Iterator[Item],
    is_worth_it: Callable[[Item], bool] = lambda item: True,
    waited: Callable[[float], None] | None = None,
) -> Generator[Result, None, None]:
    """Like `map`, but a thread works on the next item while the caller uses a result. Errors come in their turn.

    `waited` is told the seconds for which the caller had to wait for that thread.
    """
    with ThreadPoolExecutor(1, "prefetchd") as thread:  # it starts only when needed
        ahead: list[Future[Result]] = []
        while True:
            try:
                taken = [next(items)]  # in a list, since a name would hold on to it while the caller works
            except Exception as error:
                if ahead:
                    yield ahead.pop().result()
                if isinstance(error, StopIteration):
                    return
                raise
            if not ahead and not is_worth_it(taken[0]):
                yield function(taken.pop())
                continue
            ahead.append(thread.submit(function, taken.pop()))
            if len(ahead) > 1:
                start = time.perf_counter()
                if ahead[0].exception() is None and waited:
                    waited(time.perf_counter() - start)
                yield ahead.pop(0).result()
