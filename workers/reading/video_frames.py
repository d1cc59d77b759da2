"""The frames of video files, as pictures that are decoded when their pixels are needed."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefetch.system.arrays import Array
from prefetch.workers.pixels.header import Declared
from prefetch.workers.pixels.program import Rectangle
from prefetch.workers.reading.base import Storage
from prefetch.workers.video.containers import av
from prefetch.workers.video.decoder import Converter, Decoder
from prefetch.workers.video.files import VideoFile
from prefetch.workers.video.frame_table import FrameTable

_SHARED_PIXELS = 6_000_000  # twice what the renderer holds for views and partners


@dataclass(frozen=True)
class _Later:
    """The frames that a decoder must not pass over."""

    wanted: frozenset[int]
    current: int
    all_after: float

    def __contains__(self, frame: object) -> bool:
        assert isinstance(frame, int)
        return frame > self.current and (frame in self.wanted or frame > self.all_after)


class VideoFrames:
    """What one reader keeps between clips."""

    def __init__(self, storage: Storage, clip_length: int, goes_on: bool) -> None:
        """With `goes_on`, the next clip of a video is likely to start where one ends."""
        self.storage, self.goes_on, self._clip_length = storage, goes_on, clip_length
        self.converters: list[Converter] = []  # idle ones, since the indexer reads with several threads
        self._parked: list[Decoder] = []  # the one that finished last
        self._shared: OrderedDict[tuple[bytes, int], av.VideoFrame] = OrderedDict()

    def run(self, video: FrameTable, open_file: Callable[[], VideoFile], numbers: Sequence[int]) -> list["Frame"]:
        """Frames that one pass decodes, if they are used in rising order."""
        run = _DecodePass(self, video, open_file, frozenset(numbers), max(numbers))
        return [Frame(run, number, place == len(numbers) - 1) for place, number in enumerate(numbers)]

    def decode_whole(self, video: FrameTable, file: VideoFile) -> None:
        decoder = Decoder(file, video, self.storage.recorder.progress.still_working)
        for number in range(video.frame_count):
            decoder.frame(number, range(number + 1, video.frame_count))
        decoder.close()

    def decoder(self, video: FrameTable, open_file: Callable[[], VideoFile]) -> Decoder:
        parked, self._parked = self._parked, []
        if parked and parked[0].table is video:
            return parked[0]
        with self.storage.recorder.working_on("read"):
            return Decoder(open_file(), video, self.storage.recorder.progress.still_working)

    def park(self, decoder: Decoder) -> None:
        if self.goes_on and self.storage.picture_cache:  # without a picture cache, it is one of the indexer's threads
            self._parked = [decoder]
        else:
            decoder.close()

    def shared(self, video: FrameTable, number: int) -> av.VideoFrame | None:
        return self._shared.get((video.facts.digest, number))

    def share(self, video: FrameTable, number: int, frame: av.VideoFrame) -> None:
        """Holds the frames of a pair of clips, if views, partners or copies will need them again."""
        if self.storage.renders_again:
            self._shared[video.facts.digest, number] = frame
            while len(self._shared) > max(
                2 * self._clip_length, min(_SHARED_PIXELS // frame.width // frame.height, 512)
            ):
                self._shared.popitem(last=False)


@dataclass(eq=False)
class _DecodePass:
    frames: VideoFrames
    video: FrameTable
    open_file: Callable[[], VideoFile]
    wanted: frozenset[int]
    last: int
    decoder: Decoder | None = None

    def pixels(self, number: int) -> Array:
        cache, facts = self.frames.storage.picture_cache, self.video.facts
        if not (cache and cache.is_in_use):
            return self._converted(number)
        how = number, facts.orientation, facts.colorspace, facts.color_range, self.video.frame_count, av.__version__
        key = cache.key(facts.digest, "frame", int(self.video.packets[number]), *how)
        if hit := cache.get(key):
            return hit.pixels
        pixels = self._converted(number)
        if cache.has_room(pixels.size):
            cache.put(key, pixels.copy())
        return pixels

    def _converted(self, number: int) -> Array:
        frames = self.frames
        if (frame := frames.shared(self.video, number)) is None:
            frames.storage.recorder.counts["decodes"] += 1
            self.decoder = self.decoder or frames.decoder(self.video, self.open_file)
            all_after = self.last if frames.goes_on else float("inf")
            frame = self.decoder.frame(number, _Later(self.wanted, number, all_after))
            frames.share(self.video, number, frame)
        try:
            converter = frames.converters.pop()
        except IndexError:
            converter = Converter()
        pixels = converter.rgb(frame, self.video.facts)
        frames.converters.append(converter)
        return pixels

    def finish(self) -> None:
        if self.decoder:
            self.frames.park(self.decoder)
        self.decoder = None


@dataclass(frozen=True, eq=False)
class Frame:
    run: _DecodePass
    number: int
    is_last: bool  # of its run
    most_reduction = 1
    is_deep = False
    declared = Declared()

    @property
    def size(self) -> tuple[int, int]:
        return self.run.video.size

    def pixels(self, reduction: int = 1, needed: Rectangle | None = None) -> Array:
        pixels = self.run.pixels(self.number)
        if self.is_last:
            self.run.finish()
        return pixels
