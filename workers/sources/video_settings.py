"""A source's `video`: which frames of a video make a clip."""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from prefetch.system.arrays import Array
from prefetch.system.settings import Settings
from prefetch.workers.video.frame_table import FrameTable

_ROUNDING = 0.0011  # seconds, since many files count in milliseconds


class Video(Settings, frozen=True):
    """Makes each sample a clip of so many `frames`, which are `stride` frames apart or come at `fps` a second."""

    frames: Annotated[int, Meta(ge=1, le=1024)]
    stride: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    fps: Annotated[float, Meta(ge=0.0001, le=500)] | None = None
    start: Literal["random", "even", "all"] | None = None  # by default `random` in a shuffled stream, and else `even`
    clips: Annotated[int, Meta(ge=1, le=10_000)] = 1  # of each video

    def __post_init__(self) -> None:
        if self.fps and self.stride != 1:
            raise ValueError("give either stride or fps")
        if self.start == "all" and self.clips != 1:
            raise ValueError("start: all gives every clip of a video, so it takes no clips")

    def clips_in_a_row(self, video: FrameTable) -> int:
        """How many `start: all` gives. A bad video has one, which is reported when its turn comes."""
        if self.fps and video.frame_count:
            seconds = video.seconds
            end = seconds[-1] + (seconds[-1] - seconds[-2] if len(seconds) > 1 else 0)
            taken = math.ceil((end - _ROUNDING) * self.fps)
        else:
            taken = math.ceil(video.frame_count / self.stride)
        return max(math.ceil(taken / self.frames), 1)

    def in_a_row(self, video: FrameTable, clip: int) -> Array:
        """The frames of that clip of `start: all`."""
        return self._frames(video, 0, clip * self.frames + np.arange(self.frames))

    def first_frames(self, video: FrameTable, clips: Array) -> Array:
        """Of those clips of `start: all`."""
        return self._frames(video, 0, clips * self.frames)

    def placed(self, video: FrameTable, share: float) -> Array:
        """The frames of the clip that has this share, from 0 to 1, of all possible starts before it."""
        if self.fps:
            latest = video.seconds[-1] - (self.frames - 1) / self.fps
            starts = int(np.searchsorted(video.seconds, latest + _ROUNDING, side="right"))
        else:
            starts = video.frame_count - (self.frames - 1) * self.stride
        return self._frames(video, max(min(int(share * starts), starts - 1), 0), np.arange(self.frames))

    def even_share(self, clip: int) -> float:
        """One clip lies in the middle. Of several, the first starts with the video and the last ends with it."""
        return clip / (self.clips - 1) if self.clips > 1 else 0.5 - 1e-9

    def _frames(self, video: FrameTable, first: int, steps: Array) -> Array:
        if not self.fps:
            return np.asarray(np.minimum(first + steps * self.stride, video.frame_count - 1))
        times: Array = video.seconds[first] + steps / self.fps + _ROUNDING
        return np.searchsorted(video.seconds, times, side="right") - 1
