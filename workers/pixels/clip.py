"""A clip: several pictures of one size, which one program treats alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Blend, Memoize, Paste, Picture, Program, Rectangle, Step


@dataclass(frozen=True, eq=False)
class Clip:
    """Where a single picture is wanted, as for statistics, its middle frame stands for it."""

    frames: Sequence[Picture]
    most_reduction = 1

    @property
    def size(self) -> tuple[int, int]:
        return self.frames[0].size

    @property
    def is_deep(self) -> bool:
        return any(frame.is_deep for frame in self.frames)

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        return self.frames[len(self.frames) // 2].pixels(reduction, needed)


def clip_length(draft: Draft) -> int:
    """0 if its samples are no clips."""
    first = draft.pictures[0] if len(draft) else None
    return len(first.frames) if isinstance(first, Clip) else 0


def unrolled(draft: Draft) -> Draft:
    """A draft of clips, with a row for each frame."""
    length = clip_length(draft)
    programs = [_at_frame(draft.program(row), frame) for row in range(len(draft)) for frame in range(length)]
    return replace(
        draft[np.arange(len(draft)).repeat(length)],
        pictures=[program.picture for program in programs],
        steps=[program.steps for program in programs],
    )


def rolled_up(frames: Draft, length: int) -> Draft:
    """The reverse, for frames that have no step pending. All but the pixels comes from each clip's first frame."""
    firsts = np.arange(0, len(frames), length)
    clips = [Clip([frames.picture(row) for row in range(first, first + length)]) for first in firsts.tolist()]
    return replace(frames[firsts], pictures=clips)


def _at_frame(program: Program, frame: int) -> Program:
    """Nothing is memoized, since the reader holds the decoded frames that views and partners share."""

    def moved(step: Step) -> Step:
        return step._replace(other=_at_frame(step.other, frame)) if isinstance(step, Paste | Blend) else step

    assert isinstance(program.picture, Clip)
    steps = tuple(moved(step) for step in program.steps if not isinstance(step, Memoize))
    return program._replace(picture=program.picture.frames[frame], steps=steps)
