"""Takes the timers and meters out of each Python process that has this folder on its path."""

from prefetch.daemon.monitor import Monitor
from prefetch.workers.journal import Journal


def _at(journal: Journal, stage: str, sample: str | None = None, index: int | None = None) -> None:
    if sample is not None:  # what is left serves deadlines and error messages
        journal.sample, journal.index = sample, index
        journal._show(sample)


Journal.at = _at
Monitor.shard_made = Monitor.shard_taken = Monitor.tick = lambda *_: None
