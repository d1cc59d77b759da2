"""Reads tiles. Of a TIFF it reads only the chunks under a tile. Other images are decoded through the picture cache."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from prefetch.shard.geometry import ScaleShift
from prefetch.system.arrays import Array
from prefetch.workers.faults import BadSampleError, SampleRef
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.draft import Draft, Pictures
from prefetch.workers.pixels.program import Decoded, Picture, Plane, no_data_of, within
from prefetch.workers.pixels.tile import Tile, WholeImage
from prefetch.workers.reading.base import MAIN_CACHE, Reader, Storage
from prefetch.workers.reading.images import ImageFiles
from prefetch.workers.reading.maps import Frame, MapFiles, spread
from prefetch.workers.reading.table_reader import TableReader
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.files import LooseFile, StoredFile
from prefetch.workers.storage.read_ahead import NeededFile
from prefetch.workers.storage.tiff_windows import TiffWindow, layout_of
from prefetch.workers.targets.map_survey import Survey
from prefetch.workers.targets.objects import Objects


class _Place(NamedTuple):
    """Where a tile lies in what is read of one file."""

    file: StoredFile  # the whole file, or a window of it
    number: int  # under which caches know that: the image's, or for a window the tile's
    rectangle: list[int]


class _Held(NamedTuple):
    """What was made of a file, for the tiles that follow."""

    file: StoredFile
    stamp: object
    value: Any


class TileReader(Reader):
    def __init__(self, source: BuiltInSource, table: Table, storage: Storage) -> None:
        super().__init__(table, storage)
        assert table.tiling
        self._tiling = table.tiling
        self._whole = TableReader(source, replace(table.tiling.whole, map_surveys=table.map_surveys), storage)
        for_windows = storage.for_part("windows")
        self._window_images = ImageFiles(source, for_windows, MAIN_CACHE)
        self._window_maps = MapFiles(source, table.map_surveys, for_windows)
        self._latest = table.count - 1  # the tile that was opened last
        self._held: dict[str | None, _Held] = {}  # of the image, under None, and of each map

    def read(self, indices: Array, seeds: Array) -> Draft:
        self.read_ahead(indices)
        table, rectangles = self.table, self._tiling.rectangles[indices]
        sizes, shifts = self._tiling.sizes[self._tiling.images[indices]], -rectangles[:, :2]
        cuts, samples = ScaleShift(np.ones_like(shifts, float), shifts), list(map(self.sample, indices.tolist()))
        pictures, maps = [], []
        objects: list[Objects | None] = [None] * len(indices)
        for row, (index, is_in_order) in enumerate(self._with_order(indices)):
            with self.recorder.working_on("read", samples[row]):
                picture, orientation = self._picture(index, is_in_order)
                pictures.append(picture)
                maps.append(self._planes(index, orientation, is_in_order) if table.maps else {})
            with self.recorder.working_on("transform", samples[row]):
                if table.objects:
                    whole = Objects.of(table.objects, index, sizes[row], table.mirrored_keypoints)
                    objects[row] = whole.moved(cuts[row], np.array([0, 0, *picture.size]))
        return Draft.of(
            indices,
            pictures,
            locations=[sample.location for sample in samples],
            names=table.names_of(indices),
            ids=table.ids_of(indices),
            labels=table.labels_of(indices),
            objects=objects,
            maps=maps,
            original_sizes=sizes,
            history=cuts.matrices(),
        )

    def images(self, indices: Array) -> Pictures:
        pictures = []
        for index, is_in_order in self._with_order(indices):
            with self.recorder.working_on("read", self.sample(index)):
                pictures.append(self._picture(index, is_in_order)[0])
        return pictures

    def sample(self, index: int) -> SampleRef:
        x, y = self._tiling.rectangles[index, :2].tolist()
        return SampleRef(index, f"{self._whole.sample(self._image(index)).location}, the tile at ({x}, {y})")

    def files(self, index: int) -> list[NeededFile]:
        if self._whole.reads_pixels:
            return []
        image = self._place(index, self._whole.image_file(self._image(index)))
        needed = [self._images_for(image).needed(image.number, image.file)]
        for name, place in self._map_places(index).items():
            needed += self._maps_for(place).needed(place.number, {name: place.file})
        return needed

    def size(self, index: int) -> tuple[int, int]:
        x1, y1, x2, y2 = self._tiling.rectangles[index].tolist()
        return x2 - x1, y2 - y1

    def survey_maps(self) -> dict[str, Survey]:
        """A map that is read whole is looked at once, and of a TIFF some windows are."""
        samples = (tuple(self._map_places(index).items()) for index in spread(np.arange(self.table.count)))
        files = dict.fromkeys(tuple((name, place.file) for name, place in sample) for sample in samples)
        return self._window_maps.survey(map(dict, files))

    def _image(self, index: int) -> int:
        return int(self._tiling.images[index])

    def _image_size(self, index: int) -> tuple[int, int]:
        return tuple(self._tiling.sizes[self._image(index)].tolist())

    def _with_order(self, indices: Array) -> Iterator[tuple[int, bool]]:
        """Each with whether its image's tiles seem to be read one after the other, as they are for inference."""
        run = np.append(self._latest, indices)
        self._latest, images = int(run[-1]), self._tiling.images[run]
        follows = (images[1:] == images[:-1]) & (run[1:] > run[:-1])
        return zip(indices.tolist(), (follows | np.append(follows[1:], False)[: len(follows)]).tolist(), strict=True)

    def _place(self, index: int, file: StoredFile) -> _Place:
        rectangle, layout = self._tiling.rectangles[index], layout_of(file)
        if layout is None or layout.size != self._image_size(index):  # reading it whole names the wrong size
            return _Place(file, self._image(index), rectangle.tolist())
        assert isinstance(file, LooseFile)
        window = layout.around(tuple(rectangle.tolist()))
        return _Place(TiffWindow(file, layout, window), index, (rectangle - window[:2] * 2).tolist())

    def _map_places(self, index: int) -> dict[str, _Place]:
        return {name: self._place(index, file) for name, file in self._whole.map_files(self._image(index)).items()}

    def _images_for(self, place: _Place) -> ImageFiles:
        return self._window_images if isinstance(place.file, TiffWindow) else self._whole.image_opener

    def _maps_for(self, place: _Place) -> MapFiles:
        return self._window_maps if isinstance(place.file, TiffWindow) else self._whole.map_opener

    def _recalled(self, name: str | None, file: StoredFile) -> Any:
        """What was made of this file for an earlier tile, if it is still held."""
        held = self._held.get(name)
        return held.value if held and held.file == file and held.stamp == file.stamp() else None

    def _picture(self, index: int, is_in_order: bool) -> tuple[Picture, int]:
        """With its image's EXIF orientation."""
        image = self._image(index)
        if self._whole.reads_pixels:
            (row,) = self._whole.images(np.array([image]))
            picture = Decoded(row) if isinstance(row, np.ndarray) else row
            return _cut(picture, self._tiling.rectangles[index].tolist()), 1
        place = self._place(index, self._whole.image_file(image))
        opener = self._images_for(place)
        if (whole := self._recalled(None, place.file)) is None:
            stored = opener.remembered(place.number, place.file)
            if not isinstance(place.file, TiffWindow):
                self._whole.require_the_annotated_size(image, stored)
                if stored.size != self._image_size(index):
                    raise BadSampleError(f"its size has changed to {stored.size} since it was cut into tiles")
            is_shared = not isinstance(place.file, TiffWindow) or stored.size[0] == self._image_size(index)[0]
            whole = WholeImage(stored, is_kept=is_in_order and is_shared)
            if whole.is_kept:
                self._held[None] = _Held(place.file, place.file.stamp(), whole)
        return opener.form.picture(Tile(whole, place.rectangle)), Frame.of(whole.picture).orientation

    def _planes(self, index: int, orientation: int, is_in_order: bool) -> dict[str, Plane]:
        planes = {}
        for name, place in self._map_places(index).items():
            if isinstance(place.file, TiffWindow) and orientation != 1:  # the map may have to be rotated too
                place = _Place(place.file.file, self._image(index), self._tiling.rectangles[index].tolist())
            if (plane := self._recalled(name, place.file)) is None:
                frame = Frame(self._image_size(index), orientation)
                if isinstance(place.file, TiffWindow):
                    x1, y1, x2, y2 = place.file.window
                    frame = Frame((x2 - x1, y2 - y1))
                plane = self._maps_for(place).read(place.number, {name: place.file}, frame)[name]
                if is_in_order:
                    self._held[name] = _Held(place.file, place.file.stamp(), plane)
            planes[name] = plane._replace(picture=_cut(plane.picture, place.rectangle))
        return planes


def _cut(picture: Picture, rectangle: list[int]) -> Decoded:
    """A copy, so that the whole need not be kept."""
    return Decoded(within(picture.pixels(), rectangle).copy(), no_data_of(picture))
