"""COCO's JSON, as the dataset and the labelling tools write it."""

import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.settings import AnyPath
from prefetch.workers.index.census import Census, require_folder
from prefetch.workers.index.table import Table, id_column, text_column
from prefetch.workers.sources.base import clean_path, found_under, read_text
from prefetch.workers.sources.detection import ROTATED, Detection, around_rotated
from prefetch.workers.targets.mask_shapes import polygon_row, runs_row
from prefetch.workers.targets.objects import mirrored

Id = int | str

_NUMBER = re.compile(r"-?\d+(\.\d*)?")


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: str | None = None  # LVIS has only this
    width: float | None = None
    height: float | None = None

    def name(self) -> str:
        return clean_path(self.file_name or "/".join(str(self.coco_url).split("/")[-2:]))


class _Category(msgspec.Struct):
    id: Id
    name: Id | None = None
    keypoints: list[Id] | None = None


class _Runs(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: int | bool | None = None
    # Left unparsed until asked for: they are most of the file.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw(b"null")
    attributes: msgspec.Raw = msgspec.Raw(b"")

    def rotation(self) -> float:
        attributes = msgspec.json.decode(self.attributes) if b"rotation" in bytes(self.attributes) else None
        degrees = attributes.get("rotation", 0) if isinstance(attributes, dict) else 0
        return float(degrees) if isinstance(degrees, int | float) or _NUMBER.fullmatch(str(degrees)) else 0.0

    def shape(self) -> list[list[float]] | _Runs:
        shape = msgspec.json.decode(self.segmentation, type=list[list[float] | float] | _Runs | None) or []
        return [shape] if isinstance(shape, list) and shape and isinstance(shape[0], float) else shape  # type: ignore[list-item]

    def box(self) -> tuple[float, ...]:
        if self.bbox:
            if len(self.bbox) != 4:
                kind = ", as a rotated box has" if len(self.bbox) in (5, 8) else ""
                raise ValueError(f"its bbox has {len(self.bbox)} numbers{kind}, and must be x, y, width and height")
            x, y, width, height = self.bbox
            box = x, y, x + max(width, 0), y + max(height, 0)
            return around_rotated(box, degrees) if self.attributes and (degrees := self.rotation()) else box
        shape = self.shape()
        if isinstance(shape, _Runs) or not shape:
            raise ValueError("it has no bbox")
        points = np.concatenate(shape).reshape(-1, 2)
        return *points.min(axis=0), *points.max(axis=0)


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] | None = None
    categories: list[_Category] | None = None


class Coco(Detection, frozen=True, tag="coco"):
    """A COCO JSON file with boxes, masks and keypoints, and its folder of images."""

    images: AnyPath
    annotations: AnyPath

    def files(self) -> list[Path]:
        return [self.annotations]

    def scan(self, census: Census) -> Table:
        require_folder(self.images)
        try:
            file = msgspec.json.decode(read_text(self.annotations), type=_File, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{self.annotations} is not a COCO annotation file: {error}.") from None
        if nameless := [image.id for image in file.images if not image.file_name and not image.coco_url]:
            raise ConfigError(
                f"{self.annotations} is not a COCO annotation file: image {nameless[0]!r} has no file_name."
            )
        annotations = file.annotations or []
        categories = file.categories or [_Category(number) for number in {a.category_id for a in annotations}]
        categories.sort(key=lambda category: (isinstance(category.id, str), category.id))
        images = self._places("image", [image.id for image in file.images], [a.image_id for a in annotations])
        labels = self._places(
            "category", [category.id for category in categories], [a.category_id for a in annotations]
        )

        columns: dict[str, Any] = {
            "boxes": self._each(annotations, _Annotation.box),
            "labels": labels,
            "iscrowd": [annotation.iscrowd or 0 for annotation in annotations],
            "area": [annotation.area or 0 for annotation in annotations],
        }
        mirrors = None
        if "keypoints" in self.targets:
            columns["keypoints"] = self._keypoints(annotations, categories)
            count = columns["keypoints"].shape[1]
            mirrors = np.array([mirrored(category.keypoints or [], count) for category in categories], np.int64)
        owners = [file.images[place] for place in images]
        for annotation, image in zip(annotations, owners, strict=True):
            if annotation.attributes and annotation.rotation():
                census.count(ROTATED, image.name())
        outlines = self._outlines(annotations, owners, census) if self.needs_outlines(census) else []
        table = Table(
            len(file.images),
            root=self.images,
            names=text_column(found_under(self.images, [image.name() for image in file.images], census)),
            ids=id_column([image.id for image in file.images]),
            classes=[str(category.id if category.name is None else category.name) for category in categories],
            category_ids=[category.id for category in categories],
            sizes=np.array([(image.width or 0, image.height or 0) for image in file.images], np.int64).reshape(-1, 2),
            sizes_bind=True,
            mirrored_keypoints=mirrors,
        )
        return self.with_objects(table, census, images, columns, outlines)

    def _outlines(self, annotations: list[_Annotation], owners: list[_Image], census: Census) -> list[Array]:
        images = iter(owners)

        def outline(annotation: _Annotation) -> Array:
            shape, image = annotation.shape(), next(images)
            census.recorder.progress()
            if not isinstance(shape, _Runs):
                if short := sum(len(polygon) < 6 for polygon in shape):
                    census.count("polygons of fewer than 3 points, skipped", image.name(), short)
                if short == len(shape) and "masks" in self.targets:
                    census.warn("objects without a segmentation, whose masks are empty", image.name())
                return polygon_row(shape)
            if image.height and image.width and shape.size != (image.height, image.width):
                sizes = f"RLE size {list(shape.size)} on an image {image.height:g} high and {image.width:g} wide"
                if shape.size == (image.width, image.height):
                    raise ValueError(f"it has the {sizes}. Its height and width are swapped")
                census.warn("masks of another size than their image, not scaled", f"{image.name()}, {sizes}")
            return runs_row(*shape.size, shape.counts)

        return self._each(annotations, outline)

    def _places(self, kind: str, declared: list[Id], used: list[Id]) -> list[int]:
        places = {key: place for place, key in enumerate(declared)}
        if len(places) < len(declared):
            repeated = next(key for place, key in enumerate(declared) if places[key] != place)
            raise ConfigError(f"{self.annotations} lists the {kind} id {repeated!r} twice.")
        by_text = {str(key): place for key, place in places.items()}  # some tools write 7 here and "7" there
        try:
            return [places[key] if key in places else by_text[str(key)] for key in used]
        except KeyError as error:
            raise ConfigError(
                f"{self.annotations} has an annotation of {kind} {error}, which it does not list."
            ) from None

    def _each(self, annotations: list[_Annotation], read: Any) -> list[Any]:
        results: list[Any] = []
        try:
            for annotation in annotations:
                results.append(read(annotation))
        except (ValueError, OverflowError, msgspec.DecodeError) as error:
            raise ConfigError(
                f"{self.annotations}: annotation {len(results)}, of image {annotation.image_id!r}: {error}."
            ) from None
        return results

    def _keypoints(self, annotations: list[_Annotation], categories: list[_Category]) -> Array:
        """(objects, K, 3), where K is the most that any class has."""
        decoder = msgspec.json.Decoder(list[float] | None)
        rows = self._each(annotations, lambda a: np.array(decoder.decode(a.keypoints) or [], np.float32).reshape(-1, 3))
        count = max([0, *map(len, rows), *(len(category.keypoints or []) for category in categories)])
        if not count:
            raise ConfigError(f"{self.annotations} has no keypoints. Remove them from targets, or use a keypoint file.")
        keypoints = np.zeros((len(rows), count, 3), np.float32)
        for padded, row in zip(keypoints, rows, strict=True):
            padded[: len(row)] = row
        return keypoints
