"""Finds the steps with which a worker best begins, in a stream of every frame of videos. See `daemon/runs.py`."""

import numpy as np

from prefetch.config.streams import Stream
from prefetch.sampling.orders import Sequential
from prefetch.workers.index.table import Table
from prefetch.workers.sources.base import source_of
from prefetch.workers.sources.videos import video_of
from prefetch.workers.video.frame_table import FrameTable


def cheap_starts(stream: Stream, table: Table) -> frozenset[int]:
    """The steps that are no further from a keyframe than the step before. It is empty if all start with one."""
    settings, clips = video_of(source_of(stream)), table.clips
    if not (settings and settings.start == "all" and isinstance(stream.order, Sequential) and clips and table.count):
        return frozenset()
    assert clips.whole.frame_tables
    videos, first_steps = np.unique(clips.videos[:: stream.batch_size], return_index=True)
    distances = []  # from its keyframe to each step, in frames
    for number, its_clips in zip(videos, np.split(clips.numbers[:: stream.batch_size], first_steps[1:]), strict=True):
        video = FrameTable.from_bytes(clips.whole.frame_tables[int(number)])
        if len(video.times):
            distances += video.since_keyframe(settings.first_frames(video, its_clips)).tolist()
        else:  # a folder of frames, or a bad video
            distances += [0] * len(its_clips)
    return frozenset(np.flatnonzero(np.diff(distances, prepend=np.inf) <= 0).tolist() if any(distances) else ())
