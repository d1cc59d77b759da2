"""Finds videos, gives each its frame table, and turns a table of videos into a table of their clips."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.object_storage import can_be_listed, is_url
from prefetch.system.resources import usable_cores
from prefetch.system.settings import Given, default
from prefetch.system.threads import in_threads
from prefetch.workers.faults import BadSampleError, is_bad_sample
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Clips, Ragged, Table
from prefetch.workers.sources.base import BuiltInSource, Labelled
from prefetch.workers.sources.file_names import ByStem, clean_path, found_under, is_image, is_video
from prefetch.workers.sources.video_settings import Video
from prefetch.workers.storage.packs import PackedFile, PackReader
from prefetch.workers.video.files import SMALL, VideoFile
from prefetch.workers.video.frame_table import Facts, FrameTable

MAX_CLIPS = 50_000_000

_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)\.\w+")
_THREADS_FOR_URLS = 16


class MayHoldVideos(Labelled, frozen=True, kw_only=True):
    """A source whose files may be videos."""

    video: Given[Video | None, Video | Mapping[str, Any] | None] = default(None)


def video_of(source: BuiltInSource) -> Video | None:
    return source.video if isinstance(source, MayHoldVideos) else None


def are_numbered(frames: list[str]) -> bool:
    """Whether these file names differ only in a number."""
    matches = list(map(_NUMBERED.fullmatch, frames))
    return all(matches) and len({match.group(1, 3) for match in matches if match}) == 1


def videos_among(names: list[str]) -> list[str]:
    """The video files and the folders of frames, sorted. Images beside a video are its thumbnails."""
    videos, images = list(filter(is_video, names)), defaultdict(list)
    for name in filter(is_image, names):
        images[posixpath.dirname(name) or "."].append(posixpath.basename(name))
    if not videos:
        return sorted(images)
    taken = {str(parent) for folder in set(map(posixpath.dirname, videos)) for parent in Path(folder, "_").parents}
    folders = [folder for folder, frames in images.items() if len(frames) > 1 and are_numbered(frames)]
    return sorted([*videos, *(folder for folder in folders if str(Path(folder)) not in taken)])


def videos_under(folder: Path, scan_log: ScanLog) -> list[str]:
    found = scan_log.files_under(folder)
    videos = videos_among(found)
    known = set(videos)
    for name in found:
        if name not in known and not (is_image(name) and (posixpath.dirname(name) or ".") in known):
            (scan_log.count if is_image(name) else scan_log.warn)(
                f"{'images' if is_image(name) else 'files'} that are no videos of a known kind, skipped",
                f"{folder}/{name}",
            )
    return videos


def video_files(cells: list[str], root: Path, scan_log: ScanLog) -> list[str]:
    """The video that each cell of a table names, by its path or by an id that lacks the suffix."""
    names = list(map(clean_path, cells))
    if all(is_video(name) or "://" in name or os.path.isabs(name) for name in names):
        return found_under(root, names, scan_log)
    present = ByStem(videos_among(scan_log.files_under(root)))
    return [name if is_video(name) else present.get(name) or name for name in names]


def path_of_video(table: Table, index: int) -> str:
    return table.path(index).removesuffix("/.")  # the source's own folder may hold the frames


def with_frame_tables(table: Table, source: BuiltInSource, scan_log: ScanLog) -> Table:
    """It is part of the scan, so that the saved index holds them."""
    if not video_of(source) or not table.count:
        return table
    if table.objects or source.maps or source.tiles:
        raise ConfigError("video does not go with boxes, maps or tiles.")
    progress = scan_log.recorder.progress
    packs = table.packs and PackReader(table.packs, progress, downloads=False)
    found = {
        index: _folder_of_frames(path, scan_log)
        for index in range(table.count)
        if not (packs and packs.holds(index)) and _is_folder(path := path_of_video(table, index), scan_log)
    }
    packed = {index: video.to_bytes() for index, video in found.items()}
    files = [index for index in range(table.count) if index not in found]
    problems = {index: video.facts.problem for index, video in found.items()}

    def probed(index: int) -> tuple[Array, str]:
        from prefetch.workers.video.probing import probe

        try:
            if packs and packs.holds(index):
                stamp, file = None, VideoFile.in_memory(PackedFile(packs, index).read())
            else:
                stamp = scan_log.stamp(table.path(index))
                file = VideoFile.at(table.path(index), stamp)
                file = VideoFile.in_memory(file.read(0, file.size)) if file.size <= SMALL else file
            video = probe(file, stamp, progress.still_working)
        except (BadSampleError, OSError) as error:
            if not is_bad_sample(error, from_user_code=False):
                raise
            video = FrameTable(
                Facts(f"it cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error))
            )
        return video.to_bytes(), video.facts.problem

    with ExitStack() as stack:
        if files:
            from prefetch.workers.video.probing import hearing_errors  # it needs PyAV, as folders of frames do not

            stack.enter_context(hearing_errors())
        if packs:
            stack.callback(packs.end_shard)
        threads = max(usable_cores(), _THREADS_FOR_URLS * any(is_url(table.describe(index)) for index in files[:1]))
        for done, (index, result) in enumerate(zip(files, in_threads(probed, files, threads), strict=True), 1):
            packed[index], problems[index] = result
            progress.working_on(f"{source.origin()}: the frames of {done:,} of {len(files):,} videos")
    for index in sorted(index for index, problem in problems.items() if problem):
        scan_log.count("videos that cannot be loaded", table.describe(index))
    return replace(table, frame_tables=Ragged.of([packed[index] for index in range(table.count)], np.uint8))


def _is_folder(path: str, scan_log: ScanLog) -> bool:
    if is_url(path):
        return not is_video(path) and can_be_listed(path) and scan_log.is_folder(path)
    return os.path.isdir(path)


def _folder_of_frames(path: str, scan_log: ScanLog) -> FrameTable:
    frames = list(filter(is_image, scan_log.listing(path)[1]))
    if not frames or not are_numbered(frames):
        return FrameTable(Facts("it is a folder, but not one of images whose names differ only in a number"))
    numbers = {frame: int(match[2]) for frame in frames if (match := _NUMBERED.fullmatch(frame))}
    if (gaps := np.diff(sorted(numbers.values()))).size and gaps.min() != gaps.max():
        scan_log.warn("folders of frames with a gap in their numbers, used", path)
    return FrameTable(Facts(files=[os.fsencode(frame) for frame in sorted(frames, key=numbers.__getitem__)]))


def with_clips(table: Table, source: BuiltInSource) -> Table:
    """It comes after `part`, so that the clips of a video stay together."""
    settings, tables = video_of(source), table.frame_tables
    if not settings or not tables:
        return table
    used = table.used()
    counts = np.full(len(used), settings.clips)
    if settings.start == "all":
        counts = np.array([settings.clips_in_a_row(_timed(tables[index], settings)) for index in used.tolist()])
    else:
        _timed(tables[int(used[0])], settings)
    if counts.sum() > MAX_CLIPS:
        raise ConfigError(f"it has {counts.sum():,} clips, past the limit of {MAX_CLIPS:,}. Raise stride, or use part.")
    videos = used.repeat(counts)
    numbers = np.arange(len(videos)) - (counts.cumsum() - counts).repeat(counts)
    by_video = ("names", "secret_names", "labels", "label_rows")
    return replace(
        table,
        count=len(videos),
        clips=Clips(table, videos, numbers, settings.frames),
        frame_tables=None,
        ids=videos if table.ids is None else table.ids[videos],
        extras={name: column[videos] for name, column in table.extras.items()},
        packs=table.packs and table.packs.taken(videos),
        members=None,
        saved_hash=None,
        **{name: column[videos] for name in by_video if (column := getattr(table, name)) is not None},
    )


def _timed(packed: Array, settings: Video) -> FrameTable:
    video = FrameTable.from_bytes(packed)
    require_times(video, settings)
    return video


def require_times(video: FrameTable, settings: Video) -> None:
    if settings.fps and video.facts.files:
        raise ConfigError("video.fps needs the times of the frames, which a folder of frames lacks. Use video.stride.")
