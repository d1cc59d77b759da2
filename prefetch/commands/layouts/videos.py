"""Videos, which lie in subfolders or are listed just as images are."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

from prefetch.commands.layouts import classes, tables
from prefetch.commands.layouts.evidence import Download, Finding
from prefetch.workers.sources.file_names import is_video
from prefetch.workers.sources.videos import videos_among

_CLIP = {"frames": 16, "stride": 4}


class _Videos(Download):
    """The same folder, with its videos in place of its images."""

    def __init__(self, download: Download, videos: list[str]) -> None:
        self.folder, self.files, self.images = download.folder, download.files, videos

    def images_named(self, reference: str) -> list[str]:
        name = posixpath.basename(reference.replace("\\", "/"))
        found = super().images_named(posixpath.splitext(name)[0] if is_video(name) else name)
        return [video for video in found if not is_video(name) or posixpath.basename(video) == name]


def are_mostly_videos(download: Download) -> bool:
    """Each may have a thumbnail. Folders of frames look like any images, so only a preset can say that they are."""
    return len(download.images) <= sum(map(is_video, download.files)) > 0


def videos(download: Download) -> Iterator[Finding]:
    """The likeliest first."""
    found = _Videos(download, videos_among(download.files))
    for layout in (tables.tables, classes.lists, classes.class_folders) if found.images else ():
        for finding in layout(found):
            if finding.preset == "classification":
                yield replace(
                    finding,
                    preset="kinetics",
                    sources={name: source | {"video": _CLIP} for name, source in finding.sources.items()},
                    evidence=_about_videos(
                        finding.evidence if "images" in finding.evidence else f"videos, with {finding.evidence}"
                    ),
                    doubt=_about_videos(finding.doubt),
                )


def _about_videos(text: str) -> str:
    return (
        text.replace(" images ", " videos ")
        .replace("images without", "videos without")
        .replace("init classification", "init kinetics")
    )
