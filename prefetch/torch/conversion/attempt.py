"""One attempt at one batch: what our answers to the dataset's calls share while it runs."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.recorder import Recorder


@dataclass
class Findings:
    """What is safe for one dataset. The trial fills it in, and the workers inherit it and add to it."""

    speeds_up: bool = True  # whether we answer any call
    defers: bool = True  # whether a `Compose` may give a tensor that is not yet rendered
    repeats_draws: bool = False  # whether the dataset seeds or rewinds the generators itself
    # For each kind of translation that has been compared with its library: how it differs, or "" if it does not.
    differences: dict[object, str] = field(default_factory=dict)


@dataclass
class Attempt:
    findings: Findings
    recorder: Recorder
    picture_cache: PictureCache
    seed: int  # of the batch
    unreadable: set[bytes]  # files that the library is to decode at once, so that it raises where it would have
    translates: bool = True
    is_trial: bool = False

    has_failed: bool = False  # by a fault of ours, which the user's code may have caught
    compose_calls: int = 0
    has_drawn: bool = False  # whether one of our translations has taken the place of the library's draws
    seeded_by_user: set[int] = field(default_factory=set)  # the ids of Albumentations pipelines
    calls_of: Counter[int] = field(default_factory=Counter)  # each of those that has a seed
    marks: set[int] = field(default_factory=set)  # a number from torch's generator, for each call of a Compose
    seeds_after: dict[int, int] = field(default_factory=dict)  # what each state of such a pipeline was replaced by
    step_in_library: Any = None  # that we have just left to its library
    renderers: dict[object, Any] = field(default_factory=dict)  # by their translation and its place
    pending_images: list[weakref.ref[Any]] = field(default_factory=list)
    deferred: list[weakref.ref[Any]] = field(default_factory=list)
    answered: dict[str, None] = field(default_factory=dict)  # for the report: the functions that we have sped up
    defers_a_stack: bool = False  # and whether one has reached the batch, where `offload` would take it
    outcomes: dict[tuple[tuple[str, str], ...], None] = field(default_factory=dict)  # and each Compose's steps

    def note_repeated_draws(self) -> None:
        """Code that seeds or rewinds a generator expects the library's draws, so that image and mask move alike."""
        self.has_failed |= self.has_drawn and not self.findings.repeats_draws
        self.findings.repeats_draws = True

    def timing(self, stage: str, label: str) -> AbstractContextManager[None]:
        """The trial times each library step by itself, and a run only the stages that `status` shows."""
        return self.recorder.working_on(label if self.is_trial else stage)


class _Current(threading.local):
    attempt: Attempt | None = None


_current = _Current()


def current_attempt() -> Attempt | None:
    """None in any other thread, and so in the trainer's."""
    return _current.attempt


@contextmanager
def answering_for(attempt: Attempt | None) -> Iterator[None]:
    """With None, the libraries answer for themselves."""
    earlier, _current.attempt = _current.attempt, attempt
    try:
        yield
    finally:
        _current.attempt = earlier
