"""A worker's signs of life. The daemon tells a slow worker from a stuck one by them, and names a dead one's sample."""

import time
from collections.abc import Callable

_INTERVAL = 0.05  # seconds between two reports of a listing


class Progress:
    def __init__(self, show: Callable[[str], None]) -> None:
        self.entries = 0
        self._show, self._subject, self._shown_at = show, "", 0.0

    def working_on(self, subject: str) -> None:
        self._subject = subject
        self._show(subject)

    def __call__(self, entries: int = 1) -> None:
        """Counts files, folders or lines of a long listing."""
        self.entries += entries
        if (now := time.monotonic()) - self._shown_at > _INTERVAL:
            self._shown_at = now
            self._show(f"{self._subject} ({self.entries:,} entries so far)")

    def still_working(self) -> None:
        """Any thread may call it."""
        self._show(self._subject)
