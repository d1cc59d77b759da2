"""Measures where the time of one shard goes: to which stage, and to which sample."""

import time
from collections import defaultdict

from prefetch.ipc.protocol import Span


class Stopwatch:
    def __init__(self, keeps_spans: bool = False) -> None:
        self.stage, self.sample = "", ""
        self.spans: list[Span] | None = [] if keeps_spans else None  # for a trace
        self._since = 0.0
        self._seconds_by_stage: defaultdict[str, float] = defaultdict(float)
        self._seconds_by_sample: defaultdict[str, float] = defaultdict(float)

    def switch(self, stage: str, sample: str) -> None:
        """From now on, time goes to this stage and sample."""
        now = time.perf_counter()
        if self.stage:
            self._seconds_by_stage[self.stage] += now - self._since
            self._seconds_by_sample[self.sample] += now - self._since
            if self.spans is not None:
                self.spans.append((self.stage, self._since, now, self.sample))
        self.stage, self.sample, self._since = stage, sample, now

    def figures(self) -> dict[str, float]:
        return {f"seconds.{stage}": seconds for stage, seconds in self._seconds_by_stage.items()}

    def slowest(self) -> tuple[float, str]:
        """The seconds of the slowest sample, and its name."""
        timed = ((seconds, sample) for sample, seconds in self._seconds_by_sample.items() if sample)
        seconds, sample = max(timed, default=(0, ""))
        return seconds, sample.encode(errors="backslashreplace").decode()  # messages hold only UTF-8
