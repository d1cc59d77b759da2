"""Reads clips, from video files and from folders of frames."""

import os
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.system import hub
from prefetch.system.arrays import Array
from prefetch.system.inputs import stamp
from prefetch.system.object_storage import is_url
from prefetch.workers.faults import BadSampleError, SampleRef
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.clip import Clip
from prefetch.workers.pixels.decode import Encoded, read_header
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Picture
from prefetch.workers.reading.base import ENCODED_CACHE, Reader, Storage
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.videos import path_of_video, require_times, video_of
from prefetch.workers.storage.files import LooseFile, StoredFile
from prefetch.workers.storage.packs import PackedFile
from prefetch.workers.storage.read_ahead import NeededFile
from prefetch.workers.video.files import CHANGED, SMALL, VideoFile
from prefetch.workers.video.frame_table import FrameTable

if TYPE_CHECKING:
    from prefetch.workers.reading.video_frames import VideoFrames

_START = 1 << 34  # the child of a sample's draws that places its clip


class ClipReader(Reader):
    def __init__(self, source: BuiltInSource, table: Table, storage: Storage) -> None:
        super().__init__(table, storage)
        hub.adopt(table.commits)
        settings, clips = video_of(source), table.clips
        assert settings and clips and clips.whole.frame_tables
        packed = clips.whole.frame_tables
        self._source, self._settings, self._clips, self._videos = source, settings, clips, clips.whole
        self._start = settings.start or ("random" if storage.is_for_training else "even")
        self._form = source.image_form(storage.form)
        self._packs = storage.pack_reader(self._videos.packs) if self._videos.packs else None
        self._frame_table = lru_cache(8)(lambda video: FrameTable.from_bytes(packed[video]))

    def read(self, indices: Array, seeds: Array) -> Draft:
        self.read_ahead(indices)
        shares = Draws(seeds.astype(np.uint64)).child(_START).uniform(1)[:, 0].tolist()
        samples = list(map(self.sample, indices.tolist()))
        numbers, pictures = [], []
        # Clips that follow one another are decoded in one pass.
        passes = self._clips.videos[indices] if self._start == "all" else np.arange(len(indices))
        for _, group in groupby(range(len(indices)), passes.__getitem__):
            rows = list(group)
            with self.recorder.working_on("read", samples[rows[0]]):
                numbers += [self._frames_of(samples[row].index, shares[row]) for row in rows]
                pictures += self._pictures(int(self._clips.videos[indices[rows[0]]]), numbers[-len(rows) :])
        return Draft.of(
            indices,
            pictures,
            locations=[sample.location for sample in samples],
            names=self.table.names_of(indices),
            ids=self.table.ids_of(indices),
            labels=self.table.labels_of(indices),
            frames=numbers,
        )

    def sample(self, index: int) -> SampleRef:
        return SampleRef(index, self._videos.describe(int(self._clips.videos[index])).removesuffix("/."))

    def files(self, index: int) -> list[NeededFile]:
        """Which frames of a folder are needed depends on the sample's draws, so those are read ahead only later."""
        video = int(self._clips.videos[index])
        if self._start == "all" or not (file := self._whole_file(video)):
            return []
        cache = self.storage.cache(ENCODED_CACHE)
        is_cached = cache and cache.has(index - int(self._clips.numbers[index]))  # under its first clip
        return [NeededFile(file, needs_stamp=False, needs_data=not is_cached)]

    def size(self, index: int) -> tuple[int, int]:
        video = int(self._clips.videos[index])
        if not self._usable(video).facts.files:
            return self._usable(video).size
        with self._frame_file(video, 0).open() as file:
            return read_header(file, self._source.exif == "apply").size

    def verify(self, index: int) -> None:
        """A video's first clip stands for all its frames."""
        if self._clips.numbers[index]:
            return
        video = int(self._clips.videos[index])
        with self.recorder.working_on("decode", self.sample(index)):
            table = self._usable(video)
            if not table.facts.files:
                self._video_frames.decode_whole(table, self._open(video))
            for number in range(len(table.facts.files)):
                self._stored_frames(video, [0, number])[1].pixels()
                self.recorder.progress.still_working()

    @cached_property
    def _video_frames(self) -> "VideoFrames":
        from prefetch.workers.reading.video_frames import VideoFrames  # it needs PyAV, as folders of frames do not

        return VideoFrames(self.storage, self._settings.frames, goes_on=self._start == "all")

    def _usable(self, video: int) -> FrameTable:
        table = self._frame_table(video)
        if table.facts.problem:
            raise BadSampleError(table.facts.problem)
        return table

    def _frames_of(self, index: int, random_share: float) -> Array:
        settings, clip = self._settings, int(self._clips.numbers[index])
        table = self._usable(int(self._clips.videos[index]))
        require_times(table, settings)
        if self._start == "all":
            return settings.in_a_row(table, clip)
        return settings.placed(table, random_share if self._start == "random" else settings.even_share(clip))

    def _pictures(self, video: int, clips: list[Array]) -> list[Picture]:
        table, numbers, length = self._usable(video), np.concatenate(clips).tolist(), self._settings.frames
        if table.facts.files:
            frames = self._stored_frames(video, numbers)
        else:
            self._require_unchanged(video)
            file = self._open(video) if self.storage.cache(ENCODED_CACHE) else None  # so that reading fills the cache
            run = self._video_frames.run(table, (lambda: file) if file else partial(self._open, video), numbers)
            frames = list(map(self._form.picture, run))
        return frames if length == 1 else [Clip(frames[at : at + length]) for at in range(0, len(frames), length)]

    # Video files

    def _require_unchanged(self, video: int) -> None:
        """A cache may hold its frames. In object storage, each request checks the stamp."""
        indexed = self._frame_table(video).facts.stamp
        if indexed and not is_url(path := self._videos.path(video)) and (now := stamp(path)) != indexed:
            raise BadSampleError(CHANGED if now else "it cannot be read (No such file or directory)")

    def _whole_file(self, video: int) -> StoredFile | None:
        """None unless it is read whole."""
        if self._packs and self._packs.holds(video):
            return PackedFile(self._packs, video)
        indexed, path = self._frame_table(video).facts.stamp, self._videos.path(video)
        return LooseFile(path, indexed if is_url(path) else None) if indexed and indexed[0] <= SMALL else None

    def _open(self, video: int) -> VideoFile:
        facts = self._frame_table(video).facts
        if not (file := self._whole_file(video)):
            return VideoFile.at(self._videos.path(video), facts.stamp)
        cache, first_clip = self.storage.cache(ENCODED_CACHE), int(np.searchsorted(self._clips.videos, video))
        if cache and (hit := cache.get(first_clip, 0, (facts.stamp, facts.digest))):
            return VideoFile.in_memory(hit[0].data)
        data = self.storage.ahead.read(file)
        self._require_unchanged(video)
        if cache:
            cache.put(first_clip, 0, (facts.stamp, facts.digest), np.frombuffer(data, np.uint8))
        return VideoFile.in_memory(data)

    # Folders of frames

    def _frame_file(self, video: int, number: int) -> LooseFile:
        path = f"{path_of_video(self._videos, video)}/{os.fsdecode(self._frame_table(video).facts.files[number])}"
        return LooseFile(path, self.table.version(path))

    def _stored_frames(self, video: int, numbers: list[int]) -> list[Picture]:
        files, ahead = {number: self._frame_file(video, number) for number in numbers}, self.storage.ahead
        ahead.start(NeededFile(file, needs_stamp=False, needs_data=True) for file in files.values())
        is_upright, frames = self._source.exif == "apply", dict[int, Picture]()
        for number, file in files.items():
            try:
                image = Encoded.of(
                    ahead.read(file), is_upright, self.recorder, self._form.alpha, self.storage.picture_cache
                )
            except BadSampleError as error:
                raise BadSampleError(f"its frame {os.path.basename(file.path)} cannot be used: {error}") from None
            frames[number] = self._form.picture(image)
            if image.size != frames[numbers[0]].size:
                raise BadSampleError(f"its frame {os.path.basename(file.path)} has another size than those before it")
        return [frames[number] for number in numbers]
