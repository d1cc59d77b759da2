"""COCO's JSON, as the dataset and the labelling tools write it."""

import mmap
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.arrays import Array
from prefetch.system.resources import give_back_free_memory
from prefetch.system.settings import AnyPath
from prefetch.workers.index.scan_log import ScanLog, require_folder
from prefetch.workers.index.table import Ragged, Table, id_column, text_column
from prefetch.workers.sources.detection import (
    FROM_OUTLINE,
    NO_OUTLINE,
    ROTATED,
    Detection,
    box_around,
    rotated_corners,
    with_objects,
)
from prefetch.workers.sources.file_names import clean_path, found_under
from prefetch.workers.sources.text_files import decoded_text
from prefetch.workers.storage.packs import local_copy
from prefetch.workers.targets.keypoints import mirrored
from prefetch.workers.targets.mask_shapes import polygon_row, runs_row

Id = int | str

_BLOCK = 1 << 14
_NOT_A_NUMBER = re.compile(rb'("(?:[^"\\]|\\.)*+")|NaN|-?Infinity')  # texts are matched to be skipped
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


class _RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


_SHAPES = msgspec.json.Decoder(list[list[float] | float] | _RunLengths | None)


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

    def shape(self) -> list[list[float]] | _RunLengths:
        shape = _SHAPES.decode(self.segmentation) or []
        return [shape] if isinstance(shape, list) and shape and isinstance(shape[0], float) else shape

    def _unrotated_box(self) -> tuple[float, ...]:
        assert self.bbox
        if len(self.bbox) != 4:
            kind = ", as a rotated box has" if len(self.bbox) == 5 else ""
            raise ValueError(f"its bbox has {len(self.bbox)} numbers{kind}, and must be x, y, width and height")
        x, y, width, height = self.bbox
        return x, y, x + max(width, 0), y + max(height, 0)

    def corners(self) -> Sequence[float]:
        if self.bbox and len(self.bbox) == 8:
            return self.bbox
        if self.bbox and (degrees := self.rotation()):
            return rotated_corners(self._unrotated_box(), degrees)
        shape = self.shape()
        return shape[0] if isinstance(shape, list) and list(map(len, shape)) == [8] else FROM_OUTLINE

    def box(self) -> tuple[float, ...]:
        if self.bbox and (len(self.bbox) == 8 or (self.attributes and self.rotation())):
            return box_around(self.corners())
        # Tools disagree on what five numbers mean, so the polygon has to tell.
        if self.bbox and (len(self.bbox) != 5 or not self.shape()):
            return self._unrotated_box()
        shape = self.shape()
        if isinstance(shape, _RunLengths) or not shape:
            raise ValueError("it has no bbox")
        points = np.concatenate(shape).reshape(-1, 2)
        return *points.min(axis=0), *points.max(axis=0)


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[msgspec.Raw] | None = None  # they are parsed a few at a time, to bound the memory
    categories: list[_Category] | None = None


class _Places:
    """Where each id stands among those that the file declares."""

    def __init__(self, file: Path, kind: str, declared: list[Id]) -> None:
        self._about = f"{file} has an annotation of {kind}"
        self._places: dict[Id, int] = {key: place for place, key in enumerate(declared)}
        if len(self._places) < len(declared):
            repeated = next(key for place, key in enumerate(declared) if self._places[key] != place)
            raise ConfigError(f"{file} lists the {kind} id {repeated!r} twice.")

    @cached_property
    def _by_text(self) -> dict[str, int]:
        """Some tools write 7 here and "7" there."""
        return {str(key): place for key, place in self._places.items()}

    def of(self, used: Iterable[Id]) -> Array:
        try:
            return np.array([self._places[k] if k in self._places else self._by_text[str(k)] for k in used], np.int64)
        except KeyError as error:
            raise ConfigError(f"{self._about} {error}, which it does not list.") from None


@dataclass
class _Block:
    """Some annotations in a row."""

    file: Path
    first: int
    annotations: list[_Annotation]

    def each(self, read: Callable[[_Annotation], Any]) -> list[Any]:
        results: list[Any] = []
        try:
            for annotation in self.annotations:
                results.append(read(annotation))
        except (ValueError, OverflowError, msgspec.DecodeError) as error:
            number = self.first + len(results)
            raise ConfigError(f"{self.file}: annotation {number}, of image {annotation.image_id!r}: {error}.") from None
        return results


class Coco(Detection, frozen=True, tag="coco"):
    """A COCO JSON file with boxes, masks and keypoints, and its folder of images."""

    images: AnyPath
    annotations: AnyPath

    def files(self) -> list[Path]:
        return [self.annotations]

    def _parsed(self, scan_log: ScanLog) -> tuple[_File, Callable[[], Iterator[_Block]]]:
        """The file is mapped, and each page is given back once it has been used."""
        path = local_copy(self.annotations, scan_log.stamp(self.annotations), scan_log.recorder.progress)
        with path.open("rb") as opened:
            data = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) if opened.peek(1) else None

        text, had_nan = memoryview(data or b""), False

        def decoded(text: Any, decoder: Any, place: str = "") -> Any:
            try:
                return decoder.decode(text)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if isinstance(error, UnicodeDecodeError):
                    raise ConfigError(f"{self.annotations} is not UTF-8 text. Save it as UTF-8.") from None
                if place and b'"segments_info"' in bytes(text):
                    raise ConfigError(
                        f"{self.annotations} is a COCO panoptic file, whose masks lie in PNG files. Use the dataset's "
                        "instances file for objects, or a folder source with maps for label maps."
                    ) from None
                decoded_text(bytes(memoryview(text)[:4]).partition(b'"')[0], self.annotations)  # it names UTF-16
                problem = str(error).replace("`$", f"`${place}") + f" - at `${place}`" * (
                    "`$" not in str(error) and bool(place)
                )
                if had_nan and "got `null`" in problem:
                    raise ConfigError(f"{self.annotations} has NaN or Infinity for a number: {problem}.") from None
                raise ConfigError(f"{self.annotations} is not a COCO annotation file: {problem}.") from None

        text = text[3 * (bytes(text[:3]) == BOM_UTF8) :]
        try:
            file: _File = decoded(text, msgspec.json.Decoder(_File, strict=False))
        except ConfigError:
            if not (data and (data.find(b"NaN") >= 0 or data.find(b"Infinity") >= 0)):
                raise
            had_nan = True  # Python's json module writes them, though JSON has no such words
            plain = _NOT_A_NUMBER.sub(lambda match: match[1] or b"null", text)
            file = decoded(plain, msgspec.json.Decoder(_File, strict=False))
        decoder = msgspec.json.Decoder(_Annotation, strict=False)

        def blocks() -> Iterator[_Block]:
            for first in range(0, len(file.annotations or ()) or 1, _BLOCK):
                scan_log.recorder.progress()
                if data and hasattr(data, "madvise"):
                    data.madvise(mmap.MADV_DONTNEED)
                raws = enumerate((file.annotations or [])[first : first + _BLOCK], first)
                yield _Block(self.annotations, first, [decoded(raw, decoder, f".annotations[{n}]") for n, raw in raws])

        return file, blocks

    def scan(self, scan_log: ScanLog) -> Table:
        require_folder(self.images)
        file, blocks = self._parsed(scan_log)
        if nameless := [image.id for image in file.images if not image.file_name and not image.coco_url]:
            raise ConfigError(
                f"{self.annotations} is not a COCO annotation file: image {nameless[0]!r} has no file_name."
            )
        categories = file.categories or list(map(_Category, {a.category_id for b in blocks() for a in b.annotations}))
        categories.sort(key=lambda category: (isinstance(category.id, str), category.id))
        images = _Places(self.annotations, "image", [image.id for image in file.images])
        labels = _Places(self.annotations, "category", [category.id for category in categories])
        parts: dict[str, list[Any]] = defaultdict(list)
        for block in blocks():
            parts["images"].append(images.of(one.image_id for one in block.annotations))
            parts["labels"].append(labels.of(one.category_id for one in block.annotations))
            owners = [file.images[place] for place in parts["images"][-1].tolist()]
            for name, values in self._read(block, owners, scan_log).items():
                parts[name].append(values)
        file.annotations = None

        outlines = Ragged.joined(parts.pop("outlines")) if "outlines" in parts else None
        keypoints = self._keypoints(parts.pop("keypoints"), categories) if "keypoints" in parts else None
        names = "boxes", "labels", "iscrowd", "area", "corners"
        columns = {name: np.concatenate(parts.pop(name)) for name in names if name in parts}
        mirrors = None
        if keypoints is not None:
            columns["keypoints"], count = keypoints, keypoints.shape[1]
            mirrors = np.array([mirrored(category.keypoints or [], count) for category in categories], np.int64)
        table = Table(
            len(file.images),
            root=self.images,
            names=text_column(found_under(self.images, [image.name() for image in file.images], scan_log)),
            ids=id_column([image.id for image in file.images]),
            classes=[str(category.id if category.name is None else category.name) for category in categories],
            category_ids=[category.id for category in categories],
            sizes=np.array([(image.width or 0, image.height or 0) for image in file.images], np.int64).reshape(-1, 2),
            sizes_bind=True,
            mirrored_keypoints=mirrors,
        )
        image_of = np.concatenate(parts["images"])
        give_back_free_memory()
        form = "COCO's bbox is x, y, width and height in pixels, and not two corners"
        return with_objects(table, scan_log, image_of, columns, form, outlines, False, self.targets, self.keep_empty)

    def _read(self, block: _Block, owners: list[_Image], scan_log: ScanLog) -> dict[str, Any]:
        annotations = block.annotations
        columns: dict[str, Any] = {
            "boxes": np.array(block.each(_Annotation.box), np.float32).reshape(-1, 4),
            "iscrowd": np.array([annotation.iscrowd or 0 for annotation in annotations], np.int64),
            "area": np.array([annotation.area or 0 for annotation in annotations], np.float32),
        }
        if "keypoints" in self.targets:
            decoder = msgspec.json.Decoder(list[float] | None)
            rows = block.each(lambda a: np.array(decoder.decode(a.keypoints) or [], np.float32).reshape(-1, 3).ravel())
            columns["keypoints"] = Ragged.of(rows, np.float32)
        if "corners" in self.targets:
            columns["corners"] = np.array(block.each(_Annotation.corners), np.float32).reshape(-1, 8)
        for annotation, image in zip(annotations, owners, strict=True):
            if annotation.attributes and "corners" not in self.targets and annotation.rotation():
                scan_log.count(ROTATED, image.name())
        if self.needs_outlines(scan_log):
            columns["outlines"] = Ragged.of(self._outlines(block, owners, scan_log), np.float32)
        return columns

    def _outlines(self, block: _Block, owners: list[_Image], scan_log: ScanLog) -> list[Array]:
        images = iter(owners)

        def outline(annotation: _Annotation) -> Array:
            shape, image = annotation.shape(), next(images)
            if not isinstance(shape, _RunLengths):
                if short := sum(len(polygon) < 6 for polygon in shape):
                    scan_log.count("polygons of fewer than 3 points, skipped", image.name(), short)
                if short == len(shape) and "masks" in self.targets:
                    scan_log.count(NO_OUTLINE, image.name())
                return polygon_row(shape)
            if image.height and image.width and shape.size != (image.height, image.width):
                sizes = f"RLE size {list(shape.size)} on an image {image.height:g} high and {image.width:g} wide"
                if shape.size == (image.width, image.height):
                    raise ValueError(f"it has the {sizes}. Its height and width are swapped")
                if "masks" not in self.targets:  # it was only wanted to fit a rotated box to
                    return polygon_row([])
                scan_log.count(
                    "masks of another size than their image, which make it a bad sample", f"{image.name()}, {sizes}"
                )
            return runs_row(*shape.size, shape.counts)

        return block.each(outline)

    def _keypoints(self, parts: list[Ragged], categories: list[_Category]) -> Array:
        """(objects, K, 3), where K is the most that any class has."""
        rows = Ragged.joined(parts)
        lengths = np.diff(rows.bounds) // 3
        count = max([int(lengths.max(initial=0)), *(len(category.keypoints or []) for category in categories)])
        if not count:
            raise ConfigError(f"{self.annotations} has no keypoints. Remove them from targets, or use a keypoint file.")
        keypoints = np.zeros((len(lengths), count, 3), np.float32)
        keypoints[np.arange(count) < lengths[:, None]] = rows.values.reshape(-1, 3)
        return keypoints
