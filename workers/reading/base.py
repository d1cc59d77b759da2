"""What every reader does, and what all readers of a stream share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from prefetch.system.arrays import Array
from prefetch.workers.faults import SampleRef
from prefetch.workers.index.table import Packs, Table
from prefetch.workers.pixels.draft import Draft, Pictures
from prefetch.workers.pixels.levels import ImageForm
from prefetch.workers.pixels.picture_cache import PictureCache
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.packs import PackReader
from prefetch.workers.storage.read_ahead import NeededFile, ReadAhead
from prefetch.workers.targets.map_survey import Survey

MAIN_CACHE = ""  # the purpose of the cache file that holds results of the user's code, or else decoded images
ENCODED_CACHE = "files"


def no_cache(purpose: str) -> None:
    return None


@dataclass(frozen=True)
class Storage:
    """One stream's access to its files and caches, and the form that its images are read in."""

    recorder: Recorder
    cache: Callable[[str], CacheFile | None] = no_cache  # opens the stream's cache file for a purpose, if it has one
    downloads_packs: bool = False  # whether a plain tar in object storage is fetched whole
    picture_cache: PictureCache | None = None
    form: ImageForm = ImageForm()  # noqa: RUF009 (it is frozen)
    is_for_training: bool = False  # if so, clips start at random by default
    renders_again: bool = False  # whether views, partners or copies use a sample's pixels several times
    ahead: ReadAhead = field(default_factory=ReadAhead)
    _pack_readers: list[PackReader] = field(default_factory=list)

    def pack_reader(self, packs: Packs) -> PackReader:
        self._pack_readers.append(PackReader(packs, self.recorder.progress, self.downloads_packs))
        return self._pack_readers[-1]

    def for_part(self, name: str) -> "Storage":
        """Each source of a mix has cache files of its own."""
        return replace(self, cache=lambda purpose: self.cache(f"{name}/{purpose}"))

    def end_shard(self) -> None:
        self.ahead.end_shard()
        for reader in self._pack_readers:
            reader.end_shard()


class Reader:
    """Turns places in a source into drafts. What goes wrong with a sample is raised as a `SampleFailure`."""

    def __init__(self, table: Table, storage: Storage) -> None:
        self.table, self.storage, self.recorder = table, storage, storage.recorder

    def read(self, indices: Array, seeds: Array) -> Draft:
        """`seeds` are for the user's code."""
        raise NotImplementedError

    def sample(self, index: int) -> SampleRef:
        raise NotImplementedError

    def files(self, index: int) -> list[NeededFile]:
        """Those that `read` will use, as far as the index knows them."""
        return []

    def read_ahead(self, indices: Array) -> None:
        self.storage.ahead.start(file for index in dict.fromkeys(indices.tolist()) for file in self.files(index))

    # For the indexer and for caches

    @property
    def source_reader(self) -> "Reader":
        """The one that gives samples before any transform."""
        return self

    def images(self, indices: Array) -> Pictures:
        return self.read(indices, indices).pictures

    def size(self, index: int) -> tuple[int, int]:
        """The image's width and height, from its header. Any thread may call it."""
        raise NotImplementedError

    def verify(self, index: int) -> None:
        """For `check`: decodes what reading the sample would leave out."""

    def survey_maps(self) -> dict[str, Survey]:
        """What a few of the source's maps show about all of them."""
        raise NotImplementedError

    def result(self, index: int, seed: int) -> Any:
        """What a cache would hold of the work of the user's code, made afresh."""
        return None

    def stamp(self, index: int) -> object:
        """What changes when the sample's files do."""
        stamps = tuple(self.storage.ahead.stamp(needed.file) for needed in self.files(index))
        return stamps[0] if len(stamps) == 1 else stamps or None

    def was_read_right(self, index: int) -> bool:
        """Whether the image in a cache of format 1 is what would be decoded now."""
        return False
