"""Images in a folder, with a subfolder for each class."""

import re
from typing import Any, Literal

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.object_storage import is_url
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table, text_column
from prefetch.workers.sources.class_folders import labels_by_folder
from prefetch.workers.sources.file_names import images_under
from prefetch.workers.sources.videos import MayHoldVideos, videos_under

_IDENTITY_AND_CAMERA = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)


class Folder(MayHoldVideos, frozen=True, tag="folder"):
    """A subfolder for each class, or no subfolders and no labels."""

    path: AnyPath
    labels: Literal["subfolders", "none"] = "subfolders"  # with `none`, subfolders are no classes
    reid_names: bool = False  # take the identity and camera from names like 0002_c1s1_000451_03.jpg

    def __post_init__(self) -> None:
        if self.reid_names and self.labels == "none":
            raise ValueError("reid_names gives labels, so it does not go with labels: none")

    @property
    def saves_its_index(self) -> bool:
        return not is_url(self.path)  # there, to check the index would cost as much as the listing

    def has_class_folders(self, table: Table) -> bool:
        return self.labels == "subfolders" and not self.reid_names

    def scan(self, scan_log: ScanLog) -> Table:
        names = (videos_under if self.video else images_under)(self.path, scan_log)
        loose = [name for name in names if "/" not in name or self.labels == "none"]
        columns: dict[str, Any] = {}
        if self.reid_names:
            columns = self._identities(names)
        elif not loose:
            columns = labels_by_folder(names, self.path, "Add one to `path`, as in .../{}.", self.class_names)
            for folder in sorted(set(scan_log.listing(self.path)[0]) - {name.partition("/")[0] for name in names}):
                scan_log.warn("subfolders without an image, which are no classes", self.path / folder)
        elif len(loose) < len(names):
            raise ConfigError(
                f"{self.path} has images in subfolders, which are classes, and also {loose[0]}, which has no class. "
                "Move it, or use a list source. For images without classes, set labels: none."
            )
        return Table(len(names), root=self.path, names=text_column(names), **columns)

    def _identities(self, names: list[str]) -> dict[str, Any]:
        rows = []
        for name in names:
            match = _IDENTITY_AND_CAMERA.match(name.rpartition("/")[2])
            if not match:
                raise ConfigError(f"{self.path / name} is not named like 0002_c1s1_000451_03.jpg, as reid_names needs.")
            rows.append((int(match[1]), int(match[2])))
        identities, cameras = np.array(rows, np.int64).reshape(-1, 2).T.copy()
        return {"labels": identities, "extras": {"pid": identities, "cid": cameras}}
