"""What a worker has to say beside its result: where it is, warnings, counts and timings."""

import time
from collections import defaultdict
from collections.abc import Callable


class Recorder:
    def __init__(self, show: Callable[[str], None] = lambda sample: None) -> None:
        self._show = show
        self._stage, self._since = "", 0.0
        self.entries, self._shown_at = 0, 0.0
        self.spans: list[tuple[str, float, float, str]] | None = None  # kept only for a trace
        self.begin()

    def begin(self) -> None:
        """Starts the record of a new shard."""
        self.sample = ""
        self.index: int | None = None  # the sample's place in the source
        self.notes: list[str] = []
        self.counts: defaultdict[str, float] = defaultdict(int)
        self.seconds_by_sample: defaultdict[str, float] = defaultdict(float)
        self._stage = ""

    def at(self, stage: str, sample: str | None = None, index: int | None = None) -> None:
        """From now on, time goes to `stage` and errors are put down to `sample` (by default the current one)."""
        now = time.perf_counter()
        if self._stage:
            self.counts[f"seconds.{self._stage}"] += now - self._since
            self.seconds_by_sample[self.sample] += now - self._since
            if self.spans is not None:
                self.spans.append((self._stage, self._since, now, self.sample))
        self._stage, self._since = stage, now
        if sample is not None:
            self.sample, self.index = sample, index
            self._show(sample)

    def progress(self, entries: int = 1) -> None:
        """Counts files, folders or lines of a long listing, as a sign of life."""
        self.entries += entries
        if (now := time.monotonic()) - self._shown_at > 0.05:
            self._shown_at = now
            self._show(f"{self.sample} ({self.entries:,} entries so far)")

    def still_waiting(self) -> None:
        """A sign of life during a pause that storage calls for. Any thread may call it."""
        self._show(self.sample)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def slowest(self) -> tuple[float, str]:
        timed = ((seconds, sample) for sample, seconds in self.seconds_by_sample.items() if sample)
        seconds, sample = max(timed, default=(0, ""))
        return seconds, sample.encode(errors="backslashreplace").decode()  # messages hold only UTF-8
