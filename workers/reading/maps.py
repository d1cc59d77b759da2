"""Reads a sample's maps, through the stream's cache if it has one, and surveys those of a whole source."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prefetch.system.arrays import Array
from prefetch.system.url_secrets import shown
from prefetch.workers.faults import BadSampleError, UserCodeError, is_bad_sample
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.pixels.planes import (
    StoredMap,
    add_to_survey,
    aligned,
    inferred_settings,
    plane_from_record,
    plane_in_set,
    plane_record,
)
from prefetch.workers.pixels.program import Decoded, Picture, Plane, no_data_of
from prefetch.workers.reading.base import Storage
from prefetch.workers.reading.samples import given_pixels
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.storage.files import LooseFile, StoredFile
from prefetch.workers.storage.read_ahead import NeededFile
from prefetch.workers.targets.map_survey import Style, Survey, style_of
from prefetch.workers.targets.maps import Map

# By name, a StoredFile or what the user's dataset has given: bytes, an array or a Pillow image.
GivenMaps = Mapping[str, Any]

_MOST_SURVEYED = 512  # samples, if nearly all their maps are blank


class Frame(NamedTuple):
    """The image that maps have to fit."""

    size: tuple[int, int]
    orientation: int = 1  # as its EXIF tag states

    @classmethod
    def of(cls, image: Picture) -> "Frame":
        return cls(image.size, getattr(image, "orientation", 1))  # only files have one


NO_FILE = LooseFile("", is_indexed=False)


class MapFiles:
    def __init__(self, source: BuiltInSource, surveys: Mapping[str, Survey], storage: Storage) -> None:
        self._source, self._surveys, self._storage = source, surveys, storage
        self._form = replace(source.image_form(storage.form), rounds=False)  # a cache is shared between outputs

    def needed(self, index: int, maps: GivenMaps) -> list[NeededFile]:
        files = []
        for name, given in maps.items():
            if isinstance(given, StoredFile) and given != NO_FILE:
                cache = self._storage.cache(f"map {name}")
                files.append(NeededFile(given, needs_stamp=bool(cache), needs_data=not (cache and cache.has(index))))
        return files

    def read(self, index: int, maps: GivenMaps, image: Frame) -> dict[str, Plane]:
        planes = {}
        for name, given in maps.items():
            what = f"its map {name} ({shown(_path(given))})" if _path(given) else f"its map {name}"
            try:
                with self._storage.recorder.working_on("read"):
                    planes[name] = self._plane(index, name, given, image)
            except BadSampleError as error:
                raise BadSampleError(f"{what} {error}") from None
            except OSError as error:
                if is_bad_sample(error, from_user_code=False):
                    raise BadSampleError(f"{what} cannot be read ({error.strerror})") from None
                raise
            if planes[name].picture.size != image.size:
                width, height = planes[name].picture.size
                raise BadSampleError(
                    f"{what} is {width} wide and {height} high, and the image {image.size[0]} and {image.size[1]}"
                )
        return planes

    def _plane(self, index: int, name: str, given: Any, image: Frame) -> Plane:
        if not isinstance(given, StoredFile):
            return self._decoded(name, given, image)
        if given == NO_FILE:
            raise BadSampleError("has no file")
        ahead, cache = self._storage.ahead, self._storage.cache(f"map {name}")
        if cache is None:
            return self._decoded(name, ahead.read(given), image)
        stamp: Any = ahead.stamp(given)
        stamp += (image.orientation,) if image.orientation != 1 else ()
        stamp += tuple(self._survey(name).findings)
        if hit := cache.get(index, 0, stamp, was_right=partial(_was_read_right, _path(given))):
            return plane_from_record(hit[0])
        plane = self._decoded(name, ahead.read(given), image)
        cache.put(index, 0, stamp, plane_record(plane))
        return plane

    def _decoded(self, name: str, given: Any, image: Frame) -> Plane:
        settings, upright = self._source.maps.get(name), self._source.exif == "apply"
        with self._storage.recorder.working_on("decode"):
            if settings and settings.kind == "image":
                return self._second_image(given, settings, image)
            stored = StoredMap.through(self._storage.picture_cache, given)
            if not settings and inferred_settings(stored.values).kind == "image":
                return self._second_image(given, None, image)
            stored = aligned(stored, settings, image.size, image.orientation, upright)
            return plane_in_set(stored, settings, self._source.alpha, partial(self._survey, name))

    def _second_image(self, given: Any, settings: Map | None, image: Frame) -> Plane:
        """It is read as the first is, but for its orientation."""
        picture: Picture
        try:
            if isinstance(given, bytes):
                storage = self._storage
                picture = self._form.picture(
                    Encoded.of(given, False, storage.recorder, self._form.alpha, storage.picture_cache)
                )
            else:
                picture = given_pixels(given, self._form)
            stored = StoredMap(picture.pixels(), orientation=Frame.of(picture).orientation)
        except (BadSampleError, UserCodeError) as error:
            raise BadSampleError(f"cannot be used: {error}") from None
        stored = aligned(stored, settings, image.size, image.orientation, self._source.exif == "apply")
        return Plane(Decoded(stored.values, no_data_of(picture)))

    def _survey(self, name: str) -> Survey:
        return self._surveys.get(name) or Survey()

    def survey(self, samples: Iterable[GivenMaps]) -> dict[str, Survey]:
        """Reads each map of a few samples, or of more while they are blank."""
        surveys: dict[str, Survey] = {}
        for maps in samples:
            for name, given in maps.items():
                settings = self._source.maps.get(name)
                if (settings and settings.kind == "image") or surveys.setdefault(name, Survey()).is_complete:
                    continue
                self._storage.recorder.progress()
                try:
                    stored = StoredMap.of(given.read() if isinstance(given, StoredFile) else given)
                    add_to_survey(surveys[name], stored, self._source.alpha)
                except Exception as error:  # it is reported when its turn comes, but the result must not depend on luck
                    if isinstance(error, OSError) and not is_bad_sample(error, from_user_code=True):
                        raise
            if all(survey.is_complete for survey in surveys.values()):
                break
        return surveys


def spread(indices: Array) -> list[int]:
    """Those to survey, in an order that soon visits every region of the set."""
    chosen = indices[np.unique(np.linspace(0, len(indices) - 1, min(len(indices), _MOST_SURVEYED)).astype(int))]
    return [index for start in range(32) for index in chosen[start::32].tolist()]


def _path(given: Any) -> str:
    """Nothing for a map that is no file of its own."""
    return getattr(given, "path", "") if isinstance(given, StoredFile) else ""


def _was_read_right(path: str, record: tuple[Array, str, int]) -> bool:
    """Of a record in a cache of format 1. Mattes and masks in black and white were misread, and some formats."""
    pixels, kind, _ = record
    is_plain_file = kind != "image" and path.lower().endswith((".png", ".npy"))
    return is_plain_file and style_of(pixels, is_lossy=False) not in (Style.EMPTY, Style.FULL, Style.BLACK_AND_WHITE)
