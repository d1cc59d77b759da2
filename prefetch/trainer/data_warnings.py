"""Shows in the trainer what the workers have noticed about the data, and keeps the error budget."""

import warnings

from prefetch.errors import DataWarning, SampleError
from prefetch.shard.contents import Shard
from prefetch.system.terminal import printable

_MOST_NOTES = 100


class DataWarnings:
    """The warnings of one stream. Each is given once, however many epochs and workers meet its cause."""

    def __init__(self) -> None:
        self._notes: set[str] = set()
        self._bad_samples: set[str] = set()

    def warn(self, note: str, stacklevel: int = 4) -> None:
        if note not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.add(note)
            warnings.warn(printable(note), DataWarning, stacklevel=stacklevel)

    def report(self, shard: Shard, error_budget: int) -> None:
        """Warns of a shard's notes and bad samples. Raises SampleError at the first bad sample beyond the budget."""
        for note in shard.notes:
            self.warn(note, stacklevel=5)
        for name, reason in shard.bad_samples.items():
            if name in self._bad_samples:
                continue
            if len(self._bad_samples) >= error_budget:
                raise SampleError(
                    f"{name}: {reason}. That is more bad samples than the error_budget of {error_budget}."
                )
            self._bad_samples.add(name)
            warnings.warn(printable(f"{name}: {reason}. Another sample stands in for it."), DataWarning, stacklevel=4)
