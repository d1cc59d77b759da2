"""Reads samples into drafts: from a built-in source's table, or from the `Sample`s of the user's dataset."""

import copy
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from PIL import Image

from prefetch.shard.sample import Sample
from prefetch.system import hub
from prefetch.system.arrays import Array, as_list
from prefetch.system.tracing import traced
from prefetch.system.url_secrets import public_name, shown
from prefetch.workers.faults import BadSampleError, UserCodeError, is_bad_sample
from prefetch.workers.index.table import Table, texts
from prefetch.workers.pixels.decode import delivered
from prefetch.workers.pixels.draft import Draft, sizes_of
from prefetch.workers.pixels.formats import pillow_pixels
from prefetch.workers.pixels.planes import StoredMap, add_to_survey, aligned, plane_in_set
from prefetch.workers.pixels.program import Decoded, Picture, Plane
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.sources.python import Dataset, PythonSource
from prefetch.workers.storage.cache import CacheFile
from prefetch.workers.storage.files import Job
from prefetch.workers.storage.pictures import PictureReader
from prefetch.workers.storage.results import cached_result
from prefetch.workers.targets.map_survey import Style, Survey, style_of
from prefetch.workers.targets.objects import Objects

# The stream's cache file for one purpose, if it has a cache. The main one's purpose is "".
OpenCache = Callable[[str], CacheFile | None]


FILES = "files"  # the purpose of a cache that holds the images as they are encoded
_MOST_SURVEYED = 512  # samples, if nearly all their maps are blank
_MOST_FAILURES = 16


def no_cache(purpose: str) -> None:
    return None


class TableReader:
    _pictures_cache = ""

    def __init__(self, source: BuiltInSource, table: Table, recorder: Recorder, caches: OpenCache) -> None:
        hub.adopt(table.commits)
        self.table, self.recorder, self._source, self._caches = table, recorder, source, caches
        self.pictures = PictureReader(
            table,
            source.origin(),
            source.with_local_files(table.version, recorder).reader(table, recorder),
            source.exif == "apply",
            source.alpha,
            recorder,
            lambda is_decoded: caches(self._pictures_cache if is_decoded else FILES),
        )
        self.files_read: list[str] = []  # beside those that `stamp` knows, for the latest draft
        self._surveys = table.map_surveys or None

    @property
    def readers(self) -> Sequence["TableReader"]:
        """Those that do the reading."""
        return [self]

    def describe(self, index: int) -> str:
        return self.pictures.describe(index)

    def at(self, stage: str, index: int) -> None:
        self.recorder.at(stage, self.describe(index), index)

    def stamp(self, index: int) -> object:
        """What changes when the sample's files do."""
        own = self.pictures.stamp(index)
        return (own, *map(self.pictures.file_stamp, self._map_paths(index).values())) if self.table.maps else own

    def size(self, index: int) -> tuple[int, int]:
        """The picture's width and height, from its header. Any thread may call it."""
        if self.table.sizes is not None and self.table.sizes[index].all():
            return tuple(self.table.sizes[index].tolist())
        return self.pictures.header(index).size

    def was_read_right(self, index: int) -> bool:
        """Whether the image in a cache of format 1 is what would be decoded now."""
        return self.pictures.was_read_right(index)

    def afresh(self, index: Any, key: int) -> Any:
        """What the user's dataset returns, of any type."""
        return None

    def next_shard(self) -> None:
        self.pictures.paths.clear()
        self.pictures.ahead.next_shard()

    def expect(self, indices: Array, is_held: Callable[[int], bool] | None = None) -> None:
        """Starts to read, if storage is slow. `is_held` tells the samples that a cache of later results has."""

        def jobs() -> Iterator[Job]:
            for index in dict.fromkeys(indices.tolist()):
                yield from self.pictures.jobs_for(index, held := is_held and is_held(index))
                for name, path in self._map_paths(index).items():
                    kept = self._caches(f"map {name}")
                    is_kept = bool(held or (kept and kept.has(index)))
                    yield from self.pictures.jobs(path, bool(kept or is_held), is_kept) if path else ()

        if self.pictures.are_files or self.pictures.packs:
            self.pictures.ahead.expect(jobs())

    def foresee(self, indices: Array) -> None:
        """Starts to fetch the packs that these samples lie in, unless a cache has them."""
        if self.pictures.packs:
            self.pictures.packs.foresee(np.array([i for i in indices.tolist() if any(self.pictures.jobs_for(i))], int))

    def _map_paths(self, index: int) -> dict[str, str]:
        files = {name: texts(column[index : index + 1])[0] for name, column in self.table.maps.items()}
        return {name: file and f"{self._source.map_folder(name)}/{file}" for name, file in files.items()}

    def read(self, indices: Array, keys: Array) -> Draft:
        """`keys` seed the user's dataset."""
        self.expect(indices)
        table, pictures = self.table, self.pictures.pictures(indices)
        sizes = sizes_of(pictures)
        if table.sizes_bind and table.sizes is not None:
            stated = table.sizes[indices]
            for row in np.flatnonzero(stated.all(axis=1) & (stated != sizes).any(axis=1)).tolist():
                is_turned = self.pictures.encoded(int(indices[row])).header.orientation >= 5
                raise BadSampleError(_mismatch(sizes[row].tolist(), stated[row].tolist(), is_turned))
        columns: dict[str, list[Any]] = {"names": table.names_of(indices), "ids": table.ids_of(indices)}
        if table.labels is not None or table.label_rows is not None:
            columns["labels"] = table.labels_of(indices)
        for row, index in enumerate(indices.tolist()) if table.objects or table.maps else ():
            self.pictures.at("transform", index)
            objects = table.objects and Objects.of(table.objects, index, sizes[row], table.mirrored_keypoints)
            columns.setdefault("objects", []).append(objects)
            columns.setdefault("maps", []).append(
                self._planes(index, self._map_paths(index), pictures[row]) if table.maps else {}
            )
        return Draft.of(indices, pictures, **columns)

    def _planes(self, index: int, maps: Mapping[str, Any], image: Any) -> dict[str, Plane]:
        planes = {}
        for name, given in maps.items():
            given = os.fspath(given) if isinstance(given, os.PathLike) else given
            what = f"its map {name}" + (f" ({shown(given)})" if isinstance(given, str) and given else "")
            try:
                planes[name] = self._plane(index, name, given, image)
            except BadSampleError as error:
                raise BadSampleError(f"{what} {error}") from None
            except OSError as error:
                if is_bad_sample(error, from_user_code=False):
                    raise BadSampleError(f"{what} cannot be read ({error.strerror})") from None
                raise
            if (own := planes[name].picture.size) != (size := image.size):
                raise BadSampleError(
                    f"{what} is {own[0]} wide and {own[1]} high, and the image {size[0]} and {size[1]}"
                )
        return planes

    def _plane(self, index: int, name: str, given: Any, image: Picture) -> Plane:
        settings, cache, seal = self._source.maps.get(name), None, None
        orientation = getattr(image, "orientation", 1)  # only files have one
        survey = partial(self._survey, index, name)
        if isinstance(given, str):
            if not given:
                raise BadSampleError("has no file")
            self.recorder.at("read")
            if cache := self._caches(f"map {name}"):
                turns = [orientation] if orientation != 1 else []
                seal = public_name(given), self.pictures.file_stamp(given), *turns, *survey().findings
                if hit := cache.get(index, 0, seal, was_right=partial(_map_was_read_right, given)):
                    return Plane(Decoded(hit[0][0]), *hit[0][1:])
            given = self.pictures.read_file(given)
        self.recorder.at("decode")
        stored = aligned(StoredMap.of(given), settings, image.size, orientation, self.pictures.upright)
        plane = plane_in_set(stored, settings, self.pictures.background, survey)
        if cache:
            cache.put(index, 0, seal, (plane.picture.pixels(), plane.kind, plane.fill))
        return plane

    def _survey(self, index: int, name: str) -> Survey:
        if self._surveys is None:  # the index did not know that the dataset gives Samples
            self._surveys = self.survey_maps()
            self.pictures.at("decode", index)
        return self._surveys.get(name) or Survey()

    def _surveyed_maps(self) -> Iterator[Mapping[str, Any]]:
        """The maps of some samples. They are from the whole source, so that its parts agree."""
        has_a_file = np.any([column != b"" for column in self.table.maps.values()], axis=0)
        return map(self._map_paths, _spread(np.flatnonzero(has_a_file)))

    def survey_maps(self) -> dict[str, Survey]:
        """Reads each map of a few samples, or of more while they are blank."""
        surveys: dict[str, Survey] = {}
        for maps in self._surveyed_maps():
            for name, given in maps.items():
                settings = self._source.maps.get(name)
                if (settings and settings.kind == "image") or surveys.setdefault(name, Survey()).is_complete:
                    continue
                self.recorder.progress()
                try:
                    if isinstance(given, str | os.PathLike):
                        given = self.pictures.fetch_file(os.fspath(given))
                    add_to_survey(surveys[name], StoredMap.of(given), self.pictures.background)
                except Exception as error:  # it is reported when its turn comes, but the result must not depend on luck
                    if isinstance(error, OSError) and not is_bad_sample(error, from_user_code=True):
                        raise
            if all(survey.is_complete for survey in surveys.values()):
                break
        return surveys


class DatasetReader(TableReader):
    _pictures_cache = "pictures"  # the main file holds what the dataset returns

    @cached_property
    def dataset(self) -> Dataset:
        assert isinstance(self._source, PythonSource)
        if (records := self.table.records) is not None:
            return Dataset(self.table.count, lambda index: pickle.loads(records[index].data), None)
        self.recorder.at("read", self._source.origin())
        with traced(self.recorder.progress):  # so that a long listing does not pass for a hang
            return self._source.dataset(self.table)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.table.classes)}

    def was_read_right(self, index: int) -> bool:
        return False  # only the dataset knows its file

    def _surveyed_maps(self) -> Iterator[Mapping[str, Any]]:
        failures = 0
        for index in _spread(np.arange(self.table.count)):
            try:
                sample = self.afresh(index, index)
            except Exception:  # it is reported when its turn comes
                if (failures := failures + 1) > _MOST_FAILURES:
                    return
            else:
                yield sample.maps if isinstance(sample, Sample) else {}

    def afresh(self, index: Any, key: int) -> Any:
        get = self.dataset.get
        self.pictures.at("transform", index)
        if self.table.records is None:
            self.dataset.seed(key)
        return get(index)

    def value(self, index: Any, key: int) -> Any:
        """The same, through the cache."""
        if not (cache := self.table.records is None and self._caches("")):
            return self.afresh(index, key)
        self.pictures.at("transform", index)
        make = partial(self.afresh, index, key)
        return cached_result(cache, index, None, make, writable=True)

    def read(self, indices: Array, keys: Array) -> Draft:
        samples = [self._sample(index, key) for index, key in zip(indices.tolist(), keys.tolist(), strict=True)]
        given = [one for sample in samples for one in (sample.image, *sample.maps.values())]
        self.files_read = [os.fspath(one) for one in given if isinstance(one, str | os.PathLike)]
        self.pictures.ahead.expect(self._jobs(indices, samples))
        pictures, from_path = [], cache(self._picture)  # copies of a sample are one picture
        columns: dict[str, list[Any]] = {name: [] for name in ("names", "ids", "labels", "objects", "maps", "extras")}
        for index, sample in zip(indices.tolist(), samples, strict=True):
            path = os.fspath(sample.image) if isinstance(sample.image, str | os.PathLike) else None
            self.pictures.paths |= {index: shown(path)} if path else {}
            pictures.append(from_path(index, path) if path else self._picture(index, sample.image))
            for name, value in self._columns(index, sample, pictures[-1]).items():
                columns[name].append(value)
            columns["names"].append(public_name(str(sample.name or path or index)))
        return Draft.of(indices, pictures, **columns)

    def _jobs(self, indices: Array, samples: list[Sample]) -> Iterator[Job]:
        for index, sample in zip(indices.tolist(), samples, strict=True):
            if isinstance(sample.image, str | os.PathLike):
                yield from self.pictures.jobs_for(index, path=os.fspath(sample.image))
            for name, given in sample.maps.items():
                if isinstance(given, str | os.PathLike):
                    kept = self._caches(f"map {name}")
                    yield from self.pictures.jobs(os.fspath(given), bool(kept), bool(kept and kept.has(index)))

    def _sample(self, index: int, key: int) -> Sample:
        sample = self.value(index, key)
        if not isinstance(sample, Sample):
            raise UserCodeError(f"it is a {type(sample).__name__}, and the dataset's others are prefetch.Samples")
        return sample

    def _picture(self, index: int, image: Any) -> Picture:
        if isinstance(image, str | bytes | bytearray | memoryview):
            return self.pictures.picture(index, image if isinstance(image, str) else bytes(image))
        self.pictures.at("decode", index)
        pixels = _from_pillow(image) if isinstance(image, Image.Image) else _from_array(np.asarray(image))
        return Decoded(np.array(delivered(pixels, self.pictures.background, self.recorder), order="C"))

    def _columns(self, index: int, sample: Sample, image: Picture) -> dict[str, Any]:
        for name in self._source.maps.keys() - sample.maps.keys():
            raise UserCodeError(f"the source has settings for the map {name}, and the sample has {list(sample.maps)}")
        try:
            labels = None if sample.labels is None else np.array([*map(self._number, as_list(sample.labels))], np.int64)
            objects = Objects.of_sample(sample, labels, np.array(image.size), self.table.mirrored_keypoints)
            label = None if sample.label is None else self._number(as_list(sample.label))
        except (ValueError, TypeError) as error:
            raise UserCodeError(str(error)) from None
        given_id = public_name(sample.id) if isinstance(sample.id, str) else sample.id
        return {
            "ids": index if given_id is None else given_id,
            "labels": label,
            "objects": objects,
            "maps": self._planes(index, sample.maps, image),
            "extras": copy.deepcopy(dict(sample.extras)) if sample.extras else {},
        }

    def _number(self, label: Any) -> int:
        if isinstance(label, str) and label not in self._numbers:
            raise ValueError(f"its label {label!r} is not among the dataset's `classes`")
        if not isinstance(label, str) and (np.ndim(label) or label != int(label)):
            raise ValueError(f"its label {label!r:.60} is no whole number and no name. Put it among the extras")
        if isinstance(label, str):
            return self._numbers[label]
        numbers = self.table.renumbered
        return int(numbers[int(label)] if numbers is not None and 0 <= label < len(numbers) else label)


def _from_array(pixels: Array) -> Array:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.dtype.kind != "u" or not pixels.size:
        raise UserCodeError(f"its image is {pixels.dtype} {pixels.shape}, and must be uint8 (H, W, 3) or (H, W)")
    return pixels


def _from_pillow(image: Image.Image) -> Array:
    if not image.width or not image.height:
        raise UserCodeError(f"its image is {image.width} wide and {image.height} high")
    pixels = pillow_pixels(image)
    if image.mode != "I":
        return pixels
    lowest, highest = pixels[..., 0].min(), pixels[..., 0].max()
    if lowest < 0 or highest > 65535 or 0 < highest < 256:  # Pillow opens 16-bit files in this mode, and others too
        raise UserCodeError(
            f"its image has Pillow's mode I and values from {lowest} to {highest}, which do not tell its depth. "
            "Give it in mode L for 8 bits, or I;16 for 16"
        )
    return pixels.astype(np.uint16)


def _spread(indices: Array) -> list[int]:
    """Those to survey, in an order that soon visits every region of the set."""
    chosen = indices[np.unique(np.linspace(0, len(indices) - 1, min(len(indices), _MOST_SURVEYED)).astype(int))]
    return [index for start in range(32) for index in chosen[start::32].tolist()]


def _map_was_read_right(path: str, record: tuple[Array, str, int]) -> bool:
    """Of a record in a cache of format 1. Mattes and masks in black and white were misread, and some formats."""
    pixels, kind, _ = record
    is_plain_file = kind != "image" and path.lower().endswith((".png", ".npy"))
    return is_plain_file and style_of(pixels, is_lossy=False) not in (Style.EMPTY, Style.FULL, Style.BLACK_AND_WHITE)


def _mismatch(real: list[int], stated: list[int], is_turned: bool) -> str:
    cause = "The picture was probably resized after it was labelled"
    if real == stated[::-1] and not is_turned:
        cause = "The annotation's width and height are swapped, or the picture was rotated after it was labelled"
    elif real == stated[::-1]:
        cause = "Its EXIF orientation is the likely cause: try the other value of the source's exif (apply or ignore)"
    return f"it is {real[0]} wide and {real[1]} high, and its annotation says {stated[0]} and {stated[1]}. {cause}"
