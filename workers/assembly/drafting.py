"""Fetches drafts, and does for transforms what needs pixels. See `Context`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prefetch.sampling.draws import Draws, Topic
from prefetch.shard.geometry import Affine, Geometry
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.system.user_code import UserCode, seed_globals
from prefetch.workers.faults import BadSampleError
from prefetch.workers.pixels.draft import Decoded, Draft, sizes_of
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.pixels.resample import placements
from prefetch.workers.pixels.scratch import Scratch
from prefetch.workers.storage.cache import Cache
from prefetch.workers.storage.pictures import PictureReader
from prefetch.workers.targets.mask_shapes import Bitmap
from prefetch.workers.targets.objects import Objects
from prefetch.workers.transforms.base import Transform, apply_all


class _Fixed(NamedTuple):
    """A sample at `materialize`. The cache stores it as a plain tuple, so the order of the fields is fixed."""

    pixels: Array
    original_size: Array
    scale: Array
    shift: Array
    columns: dict[str, Array] | None
    patches: list[tuple[int, int, Array]] | None
    extras: dict[str, Any]

    @classmethod
    def of(cls, draft: Draft, row: int) -> "_Fixed":
        objects = draft.objects[row] if draft.objects else None
        patches = objects.patches() if objects is not None else None
        return cls(
            draft.picture(row).pixels(),
            draft.original_sizes[row],
            draft.history.scale[row],
            draft.history.shift[row],
            None if objects is None else objects.columns,
            None if patches is None else [(x, y, pixels) for x, y, pixels in patches],
            draft.extras[row] if draft.extras else {},
        )

    def objects(self) -> Objects:
        assert self.columns is not None
        return Objects(self.columns, None if self.patches is None else [Bitmap(Patch(*p)) for p in self.patches])


class Drafter:
    def __init__(self, samples: PictureReader, fixed: Sequence[Transform] | None, cache: Cache | None) -> None:
        """`fixed` are the transforms before `materialize`, and `cache` keeps their results."""
        self.epoch = 0
        self.substitutes: Callable[[Array], Array] = lambda indices: indices
        self.scratch = Scratch()
        self._samples, self._table, self._recorder = samples, samples.table, samples.recorder
        self._fixed, self._cache = fixed, cache
        self._functions: dict[UserCode, Any] = {}

    @cached_property
    def members(self) -> Array:
        return self._table.used()

    def renderer(self, stage: str) -> Renderer:
        def decode(draft: Draft, row: int, reduction: int, rows: int | None) -> Array:
            self._samples.at("decode", int(draft.indices[row]))
            pixels = draft.picture(row).pixels(reduction, rows)
            self._recorder.at(stage)
            return pixels

        return Renderer(decode, self.scratch)

    def fetch(self, indices: Array) -> Draft:
        indices = self.substitutes(indices)
        draft = self.read(indices) if self._fixed is None or not len(indices) else self._materialized(indices)
        self._recorder.at("transform", "")
        return draft

    def read(self, indices: Array) -> Draft:
        """The samples as the source has them."""
        table, pictures = self._table, self._samples.pictures(indices)
        sizes = sizes_of(pictures)
        if table.sizes_bind and table.sizes is not None:
            stated = table.sizes[indices]
            for row in np.flatnonzero(stated.all(axis=1) & (stated != sizes).any(axis=1)):
                is_turned = self._samples.encoded(int(indices[row])).header.orientation >= 5
                raise BadSampleError(_mismatch(sizes[row].tolist(), stated[row].tolist(), is_turned))
        objects = None
        if table.objects:
            objects = []
            for index, size in zip(indices.tolist(), sizes, strict=True):
                self._samples.at("transform", index)
                objects.append(Objects.of(table.objects, index, size))
        return Draft(indices, pictures, Geometry.identity(sizes), sizes, Affine.identity(len(indices)), objects)

    def _materialized(self, indices: Array) -> Draft:
        samples = [self._fixed_sample(index) for index in indices.tolist()]
        pictures = [Decoded(sample.pixels) for sample in samples]
        return Draft(
            indices,
            pictures,
            Geometry.identity(sizes_of(pictures)),
            np.array([sample.original_size for sample in samples]),
            Affine(np.array([sample.scale for sample in samples]), np.array([sample.shift for sample in samples])),
            [sample.objects() for sample in samples] if self._table.objects else None,
            [copy.deepcopy(sample.extras) for sample in samples],
        )

    def _fixed_sample(self, index: int) -> _Fixed:
        self._samples.at("read", index)
        stamp = self._samples.stamp(index) if self._cache else None
        if self._cache and (hit := self._cache.get(index, 0, stamp)):
            return _Fixed(*hit[0])
        sample = self.fixed_afresh(index)
        if self._cache:
            self._cache.put(index, 0, stamp, tuple(sample))
        return sample

    def fixed_afresh(self, index: int, key: int | None = None) -> _Fixed:
        draws = Draws.keyed(Topic.TRANSFORMS, index if key is None else key)
        draft = apply_all(self._fixed or (), self.read(np.array([index])), draws, self)
        return _Fixed.of(self.compose(draft, ()), 0)

    def placed_objects(self, draft: Draft) -> list[Objects] | None:
        """The objects on the canvases."""
        if draft.objects is None or self._table.objects is None:
            return None
        affine, mirrors = draft.geometry.affine(), self._table.objects.mirrored_keypoints
        placed = [one.moved(affine[row], draft.geometry.visible[row], mirrors) for row, one in enumerate(draft.objects)]
        self._recorder.counts["boxes.dropped"] += sum(map(len, draft.objects)) - sum(map(len, placed))
        return placed

    def compose(self, draft: Draft, layers: Sequence[tuple[Array, Draft]]) -> Draft:
        renderer = self.renderer("transform")
        canvases = [renderer.paste(draft, row, place) for row, place in enumerate(placements(draft.geometry))]
        parts = [[objects] for objects in self.placed_objects(draft) or ()]
        for rows, layer in layers:
            for own_row, (row, place) in enumerate(zip(rows, placements(layer.geometry), strict=True)):
                renderer.paste(layer, own_row, place, canvases[row])
            for row, objects in zip(rows, self.placed_objects(layer) or (), strict=False):
                parts[row].append(objects)
        return Draft(
            draft.indices,
            list(map(Decoded, canvases)),
            Geometry.identity(draft.geometry.size),
            draft.original_sizes,
            draft.history.then(draft.geometry.affine()),
            None if draft.objects is None else list(map(Objects.joined, parts)),
            draft.extras,
        )

    def call(self, draft: Draft, code: UserCode, bind: Callable[[Any], Any], draws: Draws) -> Draft:
        if code not in self._functions:
            self._functions[code] = code.load()
        function, draft = bind(self._functions[code]), self.compose(draft, ())
        results = [self._call_one(function, draft, row, key) for row, key in enumerate(draws.keys.tolist())]
        pictures = [picture for picture, _, _ in results]
        sizes = sizes_of(pictures)
        return replace(
            draft,
            pictures=pictures,
            geometry=Geometry.identity(sizes),
            history=draft.history.then(Affine(sizes / draft.geometry.size, np.zeros(sizes.shape))),
            objects=None if draft.objects is None else [one for _, one, _ in results if one is not None],
            extras=[extras for _, _, extras in results],
        )

    def _call_one(
        self, function: Any, draft: Draft, row: int, key: int
    ) -> tuple[Decoded, Objects | None, dict[str, Any]]:
        index = int(draft.indices[row])
        objects = draft.objects[row] if draft.objects else None
        given: dict[str, Any] = {"index": index, "name": self._table.names_of(draft.indices[row : row + 1])[0]}
        if self._table.labels is not None:
            given["label"] = int(self._table.labels[index])
        if objects is not None:
            given |= objects.for_user(draft.geometry.size[row])
        self._samples.at("transform", index)
        seed_globals(key)
        result = function(draft.picture(row).pixels(), given | (draft.extras[row] if draft.extras else {}))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"a python transform must return (image, target), and not a {type(result).__name__}")
        image, target = np.atleast_3d(np.asarray(result[0])), result[1]
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
            raise TypeError(
                f"a python transform must return a uint8 image, (H, W, 3) or (H, W), and not {image.dtype} "
                f"{image.shape}. Leave normalising to `output`, and put other arrays into the target"
            )
        picture = Decoded(np.array(image, order="C"))  # a copy, since the function may reuse its buffer
        return (
            picture,
            None if objects is None else objects.from_user(target, np.array(picture.size)),
            {name: copy.deepcopy(value) for name, value in target.items() if name not in given},
        )


def _mismatch(real: list[int], stated: list[int], is_turned: bool) -> str:
    cause = "The picture was probably resized after it was labelled"
    if real == stated[::-1] and not is_turned:
        cause = "The annotation's width and height are swapped, or the picture was rotated after it was labelled"
    elif real == stated[::-1]:
        cause = "Its EXIF orientation is the likely cause: try the other value of the source's exif (apply or ignore)"
    return f"it is {real[0]} wide and {real[1]} high, and its annotation says {stated[0]} and {stated[1]}. {cause}"
