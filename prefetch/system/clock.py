"""The time that deadlines use."""

import time

_LONGEST_GAP = 1.0


class WakingClock:
    """Seconds for which this process has been running. Read it often: a long gap is taken for a suspension."""

    def __init__(self) -> None:
        self._read_at, self._seconds = time.monotonic(), 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, _LONGEST_GAP)
        self._read_at = now
        return self._seconds
