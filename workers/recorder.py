"""What a worker reports beside its result: progress, timings, counts and warnings."""

from collections import defaultdict
from collections.abc import Callable

from prefetch.workers.faults import SampleFailure, SampleRef, is_explained
from prefetch.workers.progress import Progress
from prefetch.workers.timing import Stopwatch


class Recorder:
    def __init__(self, show_progress: Callable[[str], None] = lambda text: None) -> None:
        self.progress = Progress(show_progress)
        self.begin_shard()

    def begin_shard(self, is_traced: bool = False) -> None:
        self.stopwatch = Stopwatch(keeps_spans=is_traced)
        self.counts: defaultdict[str, float] = defaultdict(int)
        self.warnings: list[str] = []
        self.times_warned = 0

    def working_on(self, stage: str, sample: SampleRef | None = None) -> "_Work":
        """For a `with` block. Its time goes to `stage`, and an exception leaves it as a failure of `sample`."""
        return _Work(self, stage, sample)

    @property
    def location(self) -> str:
        """Of the sample that is being worked on."""
        return self.stopwatch.sample

    def warn(self, text: str) -> None:
        self.times_warned += 1
        if text not in self.warnings:
            self.warnings.append(text)

    def figures(self) -> dict[str, float]:
        return self.counts | self.stopwatch.figures()


class _Work:
    """It is a class because a generator would cost several times as much, and it runs for every sample."""

    __slots__ = ("_outer", "_recorder", "_sample", "_stage")

    def __init__(self, recorder: Recorder, stage: str, sample: SampleRef | None) -> None:
        self._recorder, self._stage, self._sample = recorder, stage, sample

    def __enter__(self) -> None:
        stopwatch = self._recorder.stopwatch
        self._outer = stopwatch.stage, stopwatch.sample
        stopwatch.switch(self._stage, self._sample.location if self._sample else stopwatch.sample)
        self._recorder.progress.working_on(stopwatch.sample)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._recorder.stopwatch.switch(*self._outer)
        self._recorder.progress.working_on(self._outer[1])
        if self._sample and isinstance(error, Exception) and not is_explained(error):
            raise SampleFailure(self._sample, error) from error
