"""What every source is: typed settings that can list their samples and read them."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

import msgspec
import numpy as np

from prefetch.config.parts import SourcePart
from prefetch.config.streams import Stream
from prefetch.errors import ConfigError
from prefetch.sampling.draws import Draws
from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array
from prefetch.system.object_storage import Stamp, is_url
from prefetch.system.settings import Chance, Count, Given, Natural, Seed, Settings, default, values_of
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import Table
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.tile_settings import Tiles
from prefetch.workers.storage.files import ReadRows
from prefetch.workers.storage.packs import local_copy
from prefetch.workers.targets.maps import Map

if TYPE_CHECKING:  # it needs OpenCV, as the settings do not
    from prefetch.workers.pixels.levels import ImageForm


class Subset(Settings, frozen=True):
    """Either the labels from the first to the last given, or so many consecutive identities from a seeded start."""

    labels: tuple[int, int] | None = None
    identities: Count | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        if (self.labels is None) == (self.identities is None):
            raise ValueError("give either labels or identities")


class Source(SourcePart):
    """The base of every source. A subclass of your own defines `samples`, or else `__len__` and `__getitem__`."""

    __slots__ = ()

    def samples(self) -> Iterable[Sample]:
        """Every sample, with a path for its image. It runs once a machine, and all workers share the result."""
        raise NotImplementedError(f"{type(self).__name__} defines neither samples nor __len__ and __getitem__")


class BuiltInSource(Settings, Source, frozen=True, tag_field="type", kw_only=True):
    """A source with typed settings, which a config names by its `type`. It lists its samples straight into arrays."""

    needs_local_files: ClassVar[bool] = False  # whether a URL has to be downloaded first

    exif: Literal["apply", "ignore"] = "apply"
    maps: dict[str, Map] = {}  # noqa: RUF012 (msgspec copies it)
    part: tuple[Chance, Chance] | None = None  # from which share of the samples to which
    part_by: str = "name"  # or `class`, `folder`, or a column among the extras
    alpha: Literal["white", "black", "ignore"] = "white"  # what is put behind transparent pixels
    value_range: tuple[float, float] | None = None  # the stored numbers of black and white
    keypoint_flip: tuple[Natural, ...] | None = None  # for each keypoint, the one that takes its place in a mirror
    tiles: Given[Tiles | None, Tiles | Mapping[str, Any] | None] = default(None)

    @property
    def saves_its_index(self) -> bool:
        """If so, `scan` has to tell the scan log of all that its result depends on."""
        return not self.needs_local_files

    def image_form(self, outer: "ImageForm") -> "ImageForm":
        """Adds its own settings to the form of its stream, or of the mix that holds it."""
        if self.value_range and not -math.inf < self.value_range[0] < self.value_range[1] < math.inf:
            raise ConfigError(f"value_range is {list(self.value_range)}. Give [black, white], with black the lower.")
        return dataclasses.replace(outer, value_range=self.value_range or outer.value_range, background=self.alpha)

    def paths(self) -> dict[str, Path]:
        """By their keys."""
        return {key: value for key, value, _ in values_of(self) if isinstance(value, Path)}

    def with_local_files(self, stamp_of: Callable[[str], Stamp], recorder: Recorder) -> Self:
        urls = {key: path for key, path in self.paths().items() if self.needs_local_files and is_url(path)}
        copies = {key: local_copy(url, stamp_of(str(url)), recorder.progress) for key, url in urls.items()}
        return msgspec.structs.replace(self, **copies) if copies else self

    @property
    def all_maps(self) -> dict[str, Map]:
        return self.maps

    @property
    def parts(self) -> dict[str, "BuiltInSource"]:
        """The sources that it joins, if it is a mix."""
        return {}

    def sample_names(self, table: Table) -> Iterable[str] | None:
        """What `part` knows the samples by, if not only by their numbers."""
        if table.names is not None:
            return (name.decode(errors="surrogateescape") for name in table.names)
        return None if table.ids is None else map(str, table.ids_of(np.arange(table.count)))

    def has_class_folders(self, table: Table) -> bool:
        """Whether the first folder in each name is the sample's class."""
        return False

    def scan(self, scan_log: ScanLog) -> Table:
        """Lists the samples. It runs once a machine. Raises ConfigError."""
        raise NotImplementedError

    def row_reader(self, table: Table) -> ReadRows | None:
        """None where each sample is the file `table.path(index)`, or lies in `table.packs`."""
        pixels = table.pixels
        return None if pixels is None else lambda indices: pixels.take(indices, axis=0)

    def origin(self) -> str:
        """What messages call the source."""
        return str(getattr(self, "path", None) or self.files()[0])

    def keys(self, indices: list[Any]) -> Array:
        """The samples that a task names itself, in place of the plan."""
        return np.array(indices, np.int64)

    def draws(self, keys: Array, draws: Draws) -> Draws:
        """The random numbers of those samples, from those of their places in the task."""
        return draws

    @property
    def leaves_out_images_without_maps(self) -> bool:
        return False

    def map_folder(self, name: str) -> Path:
        if not (folder := self.maps[name].path):
            raise ConfigError(f"maps.{name} needs the key path.")
        return folder


def source_of(stream: Stream) -> BuiltInSource:
    """A loaded config holds only built-in types, since the user's own have become `python` ones."""
    return cast(BuiltInSource, stream.source)


class Labelled(BuiltInSource, frozen=True, kw_only=True):
    """A source that may have one label an image."""

    relabel: Literal["none", "from_zero", "contiguous"] = "none"
    class_names: bool = False  # whether each distinct label in a text is the name of one class, however it looks
    one_hot: bool = False
    subset: Subset | None = None
    lookup: Given[dict[str, Path], Mapping[str, str | os.PathLike[str]]] = default({})

    def files(self) -> list[Path]:
        return list(self.lookup.values())
