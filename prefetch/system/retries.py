"""Waits out the passing faults of a storage server.

The pauses of a request double. Once a server fails several times in a row, all threads take turns to ask it,
so an outage costs it a few requests a minute.

urllib3's `Retry` cannot take its place. It counts for one request alone, does not see that an answer with status 200
holds the wrong bytes, and does not cover the requests that s3fs and huggingface_hub make.
"""

import errno
import math
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from prefetch.errors import ConfigError
from prefetch.system.url_secrets import shown

T = TypeVar("T")

# All are seconds.
PATIENCE = 90.0
BRIEF_PATIENCE = 8.0  # with a fault that is more likely to last
LAST_PATIENCE = 1.0  # with a server that we have just given up on, so that the requests behind that one end soon
_GIVEN_UP_FOR = 30.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 8.0
_LONGEST_RETRY_AFTER = 600.0

_FAILURES_OF_AN_OUTAGE = 8

_jitter = random.SystemRandom()  # the user's generator is left alone
_exiting = threading.Event()
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]  # `atexit` runs only once all threads have ended
_signs_of_life: list[Callable[[], None]] = []


class PassingError(Exception):
    """A request has failed, and may succeed later. With `if_it_lasts`, that is raised after a few seconds of tries."""

    def __init__(self, why: str, retry_after: float = 0, if_it_lasts: Exception | None = None) -> None:
        self.why, self.retry_after, self.if_it_lasts = why, retry_after, if_it_lasts


def while_waiting(show_progress: Callable[[], None]) -> None:
    """Has it called often during each pause, so that a worker that waits is not taken for a hung one."""
    _signs_of_life.append(show_progress)


def _after_a_pause(failing_since: float) -> float:
    now = time.monotonic()
    return now + min(max(now - failing_since, _SHORTEST_PAUSE), _LONGEST_PAUSE) * _jitter.uniform(0.75, 1)


@dataclass
class _Trouble:
    """What one server has done lately. Threads share it without a lock, since a race costs only a request."""

    failures: int = 0  # in a row
    failing_since: float = 0
    next_turn: float = 0
    closed_until: float = 0  # by its Retry-After
    given_up_at: float = -math.inf
    given_up_url: str = ""

    def note_failure(self, retry_after: float) -> None:
        now = time.monotonic()
        if not self.failures:
            self.failing_since, self.next_turn = now, 0
        self.failures += 1
        self.closed_until = max(self.closed_until, now + retry_after)

    def has_used_up_patience(self, url: str) -> bool:
        is_recent = time.monotonic() < self.given_up_at + _GIVEN_UP_FOR
        return is_recent and (self.failures > 0 or url == self.given_up_url)

    def wait_for_turn(self, url: str, earliest: float, deadline: float) -> None:
        while True:
            now = time.monotonic()
            takes_turns = self.failures >= _FAILURES_OF_AN_OUTAGE and not self.has_used_up_patience(url)
            turn = min(self.next_turn, deadline) if takes_turns else 0
            if now >= max(earliest, self.closed_until, turn):
                break
            for show_progress in _signs_of_life:
                show_progress()
            if _exiting.wait(_SHORTEST_PAUSE):
                raise ConnectionError(errno.EINTR, "The program ends", shown(url))
        if takes_turns:
            self.next_turn = _after_a_pause(self.failing_since)


class Retrier:
    def __init__(self) -> None:
        self._troubles: defaultdict[str, _Trouble] = defaultdict(_Trouble)  # only of servers that have failed

    def run(self, url: str, request: Callable[[], T], is_optional: bool = False) -> T:
        """Repeats `request` while it raises PassingError, and in the end raises ConnectionError.

        An optional one gets a single try.
        """
        server = "/".join(url.split("/", 3)[:3])
        began = suspect_since = time.monotonic()
        earliest = 0.0
        while True:
            if trouble := self._troubles.get(server):
                trouble.wait_for_turn(url, earliest, began + PATIENCE)
            try:
                result = request()
            except PassingError as error:
                fault = error
            else:
                if trouble := self._troubles.get(server):
                    trouble.failures = 0
                return result

            trouble, now = self._troubles[server], time.monotonic()
            patience = LAST_PATIENCE if trouble.has_used_up_patience(url) else PATIENCE
            if fault.retry_after > _LONGEST_RETRY_AFTER:
                raise _failure(url, f"{fault.why}, and asks for a pause of {fault.retry_after:,.0f} s")
            if not isinstance(fault.if_it_lasts, FileNotFoundError):  # one dead link says nothing about its server
                trouble.note_failure(fault.retry_after)
            if is_optional:
                raise _failure(url, fault.why)
            if fault.if_it_lasts is None:
                suspect_since = now
            if now - began > patience or now - suspect_since > BRIEF_PATIENCE:
                if fault.if_it_lasts is None or isinstance(fault.if_it_lasts, ConfigError):
                    trouble.given_up_at, trouble.given_up_url = now, url
                raise fault.if_it_lasts or _failure(url, f"{fault.why}, though it was tried for up to {PATIENCE:g} s")
            earliest = _after_a_pause(began)


def _failure(url: str, why: str) -> ConnectionError:
    return ConnectionError(errno.EIO, f"The storage fails ({why})", shown(url))
