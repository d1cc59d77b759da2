"""Reads a built-in source, all of whose samples the index describes."""

import numpy as np

from prefetch.system import hub
from prefetch.system.arrays import Array
from prefetch.system.object_storage import is_url
from prefetch.workers.faults import BadSampleError, SampleRef
from prefetch.workers.index.table import Table, on_disk, texts
from prefetch.workers.pixels.decode import read_header
from prefetch.workers.pixels.draft import Draft, Pictures, sizes_of
from prefetch.workers.pixels.header import Header
from prefetch.workers.pixels.program import Picture
from prefetch.workers.reading.arrays import ImageArray
from prefetch.workers.reading.base import MAIN_CACHE, Reader, Storage
from prefetch.workers.reading.images import ImageFiles, was_decoded_right
from prefetch.workers.reading.maps import NO_FILE, Frame, MapFiles, spread
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.files import ArrayRow, LooseFile, StoredFile
from prefetch.workers.storage.packs import PackedFile
from prefetch.workers.storage.read_ahead import NeededFile
from prefetch.workers.targets.map_survey import Survey
from prefetch.workers.targets.objects import Objects


class TableReader(Reader):
    def __init__(self, source: BuiltInSource, table: Table, storage: Storage) -> None:
        super().__init__(table, storage)
        hub.adopt(table.commits)
        self._source, self._origin = source, source.origin()
        self._read_rows = source.with_local_files(table.version, self.recorder).row_reader(table)
        self._packs = storage.pack_reader(table.packs) if table.packs else None
        self._map_packs = {name: storage.pack_reader(packs) for name, packs in table.map_packs.items()}
        self.image_opener = ImageFiles(source, storage, MAIN_CACHE)
        self.map_opener = MapFiles(source, table.map_surveys, storage)
        self._array = None
        if self._read_rows and table.sizes is not None:
            self._array = ImageArray(source, self._read_rows, table.used()[:1], storage)

    @property
    def reads_pixels(self) -> bool:
        """Whether its images lie in an array, and not in files."""
        return self._array is not None

    def read(self, indices: Array, seeds: Array) -> Draft:
        self.read_ahead(indices)
        table, locations = self.table, self._locations(indices)
        images = self._opened(indices, locations)
        sizes, objects, maps = sizes_of(images), [], []
        for row, index in enumerate(indices.tolist()) if table.objects or table.maps else ():
            with self.recorder.working_on("transform", SampleRef(index, locations[row])):
                objects.append(table.objects and Objects.of(table.objects, index, sizes[row], table.mirrored_keypoints))
                maps.append(
                    self.map_opener.read(index, self.map_files(index), Frame.of(images[row])) if table.maps else {}
                )
        return Draft.of(
            indices,
            images,
            locations=locations,
            names=table.names_of(indices),
            ids=table.ids_of(indices),
            labels=table.labels_of(indices),
            **{"objects": objects, "maps": maps} if objects else {},
        )

    def images(self, indices: Array) -> Pictures:
        return self._opened(indices, self._locations(indices))

    def sample(self, index: int) -> SampleRef:
        return SampleRef(index, self._locations(np.array([index]))[0])

    def files(self, index: int) -> list[NeededFile]:
        if self._array:
            return []
        return [
            self.image_opener.needed(index, self.image_file(index)),
            *self.map_opener.needed(index, self.map_files(index)),
        ]

    def size(self, index: int) -> tuple[int, int]:
        if self.table.sizes is not None and self.table.sizes[index].all():
            return tuple(self.table.sizes[index].tolist())
        return self._header(index).size

    def was_read_right(self, index: int) -> bool:
        if self._array:
            return not self._array.has_alpha
        file = self.image_file(index)
        is_on_a_disk = isinstance(file, LooseFile) and not is_url(file.path)  # any other would have to be read whole
        return is_on_a_disk and was_decoded_right(self._header(index))

    def survey_maps(self) -> dict[str, Survey]:
        """Over the whole source, so that its parts agree."""
        has_a_file = np.any([column != b"" for column in self.table.maps.values()], axis=0)
        return self.map_opener.survey(map(self.map_files, spread(np.flatnonzero(has_a_file))))

    def _locations(self, indices: Array) -> list[str]:
        if self._read_rows:
            return [f"{self._origin}[{index}]" for index in indices.tolist()]
        return [self.table.describe(index) for index in indices.tolist()]

    def _opened(self, indices: Array, locations: list[str]) -> Pictures:
        if self._array:
            return self._array.read(indices)
        images: dict[int, Picture] = {}  # copies of a sample share one, and so its decoding
        for index, location in dict(zip(indices.tolist(), locations, strict=True)).items():
            with self.recorder.working_on("read", SampleRef(index, location)):
                images[index] = self.image_opener.open(index, self.image_file(index))
                self.require_the_annotated_size(index, images[index])
        return [images[index] for index in indices.tolist()]

    def image_file(self, index: int) -> StoredFile:
        if self._read_rows:
            return ArrayRow(self._read_rows, index)
        if self._packs and self._packs.holds(index):
            return PackedFile(self._packs, index)
        path = self.table.path(index)
        return LooseFile(path, self.table.version(path))

    def map_files(self, index: int) -> dict[str, StoredFile]:
        return {name: self._map_file(name, index) for name in self.table.maps}

    def _map_file(self, name: str, index: int) -> StoredFile:
        if not (file := texts(self.table.maps[name][index : index + 1])[0]):
            return NO_FILE
        if name in self._map_packs and self._map_packs[name].holds(index):
            return PackedFile(self._map_packs[name], index)
        settings = self._source.maps[name]
        if settings.column is None:
            path = f"{self._source.map_folder(name)}/{file}"
        else:
            path = on_disk(settings.path or self.table.root, file)
        return LooseFile(path, self.table.version(path), is_indexed=False)

    def _header(self, index: int) -> Header:
        with self.image_file(index).open() as file:
            return read_header(file, self._source.exif == "apply")

    def require_the_annotated_size(self, index: int, image: Picture) -> None:
        if not self.table.sizes_bind or self.table.sizes is None:
            return
        real, stated = list(image.size), self.table.sizes[index].tolist()
        if real == stated or not all(stated):
            return
        if real != stated[::-1]:
            cause = "The image was probably resized after it was labelled"
        elif self._header(index).orientation >= 5:
            cause = (
                "Its EXIF orientation is the likely cause: try the other value of the source's exif (apply or ignore)"
            )
        else:
            cause = "The annotation's width and height are swapped, or the image was rotated after it was labelled"
        raise BadSampleError(
            f"it is {real[0]} wide and {real[1]} high, and its annotation says {stated[0]} and {stated[1]}. {cause}"
        )
