"""Takes the timers and meters out of each Python process that has this folder on its path."""

from prefetch.daemon.monitor import Monitor
from prefetch.workers.recorder import Recorder


def _at(recorder: Recorder, stage: str, sample: str | None = None, index: int | None = None) -> None:
    if sample is not None:  # what is left serves deadlines and error messages
        recorder.sample, recorder.index = sample, index
        recorder._show(sample)


Recorder.at = _at
Monitor.shard_made = Monitor.shard_taken = Monitor.tick = lambda *_: None
