"""Transforms that go by the objects' boxes."""

from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import areas, clipped
from prefetch.shard.oriented_boxes import side_lengths
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance, Positive
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.targets.objects import Objects
from prefetch.workers.transforms.base import BuiltInTransform, Context, between, check_ranges

Limit = Annotated[float, Meta(ge=0, le=1e12)]
Share = Annotated[float, Meta(gt=0, le=1)]

_OVERLAPS = (0, 0.1, 0.3, 0.5, 0.7, 0.9, None)  # None leaves the picture whole
_TRIES, _ROUNDS = 40, 64


class FilterBoxes(BuiltInTransform, frozen=True, tag="filter_boxes"):
    """Keeps the objects whose boxes, as they are at this point of the chain, exceed every limit."""

    moves: ClassVar[bool] = False

    min_size: Limit = 0.0  # pixels, of the shorter side
    min_area: Limit = 0.0  # square pixels
    min_visibility: Chance = 0.0  # the share of the box's area that crops have left
    max_aspect: Annotated[float, Meta(ge=1, le=1e12)] | None = None  # the longer side over the shorter
    keep_crowds: bool = True
    from_masks: bool = False  # first shrinks each box to what is left of its mask

    @property
    def is_random(self) -> bool:
        return False

    def filtered(self, objects: Objects) -> Objects:
        objects = objects.fitted_to_masks() if self.from_masks else objects
        boxes = objects.columns["boxes"]
        is_oriented = "corners" in objects.columns
        sides = side_lengths(objects.columns["corners"]) if is_oriented else boxes[:, 2:] - boxes[:, :2]
        kept = (sides.min(axis=1) > self.min_size) & (sides.prod(axis=1) > self.min_area)
        kept &= objects.visibility >= self.min_visibility * (1 - 1e-6)
        if self.max_aspect:
            kept &= sides.max(axis=1) < self.max_aspect * sides.min(axis=1)
        if not self.keep_crowds:
            kept &= objects.columns["iscrowd"] == 0
        return objects.only(kept.nonzero()[0])

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        affine = draft.geometry.affine()
        placed = enumerate(draft.placed_objects())
        kept = [None if one is None else replace(self.filtered(one), frame=affine[row]) for row, one in placed]
        return replace(draft, objects=kept)


class IouCrop(BuiltInTransform, frozen=True, tag="iou_crop"):
    """SSD's crop: it overlaps some box by a drawn least IoU, and keeps the objects whose centres it holds."""

    scale: tuple[Share, Share] = (0.3, 1.0)  # of each side
    ratio: tuple[Positive, Positive] = (0.5, 2.0)

    def __post_init__(self) -> None:
        check_ranges(scale=self.scale, ratio=self.ratio)

    def _crop(self, boxes: Array, size: Array, uniform: Array) -> tuple[Array, Array] | None:
        """One round of tries: the crop and the boxes that it keeps, or None if no try fits."""
        least = _OVERLAPS[int(uniform[0] * len(_OVERLAPS))]
        if least is None or not len(boxes):
            return np.array([0, 0, *size]), np.arange(len(boxes))
        tries = uniform[1:].reshape(2, _TRIES, 2)
        sides = np.maximum((size * between(self.scale, tries[0])).astype(np.int64), 1)
        starts = ((size - sides) * tries[1]).astype(np.int64)
        crops, centres = np.hstack([starts, starts + sides])[:, None], (boxes[:, :2] + boxes[:, 2:]) / 2
        holds = ((crops[..., :2] < centres) & (centres < crops[..., 2:])).all(axis=-1)
        shared, box_areas = areas(clipped(boxes, crops)), areas(boxes)
        fits = (holds & (shared >= least * (box_areas + sides.prod(axis=1)[:, None] - shared))).any(axis=1)
        fits &= (self.ratio[0] * sides[:, 1] <= sides[:, 0]) & (sides[:, 0] <= self.ratio[1] * sides[:, 1])
        return (crops[fits.argmax(), 0], np.flatnonzero(holds[fits.argmax()])) if fits.any() else None

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        draft = draft.placed(lambda same: same)
        sizes, affine, objects = draft.geometry.size, draft.geometry.affine(), draft.placed_objects()
        crops, waiting = np.hstack([0 * sizes, sizes]), {row: one for row, one in enumerate(objects) if one is not None}
        for attempt in range(_ROUNDS):
            uniform = draws.child(attempt).uniform(1 + 4 * _TRIES)
            for row, one in list(waiting.items()):
                if found := self._crop(one.columns["boxes"], sizes[row], uniform[row]):
                    crops[row], objects[row] = found[0], replace(waiting.pop(row).only(found[1]), frame=affine[row])
            if not waiting:
                break
        objects = [draft.objects[row] if row in waiting else one for row, one in enumerate(objects)]
        return replace(
            draft, objects=objects, geometry=draft.geometry.window(crops[:, :2], crops[:, 2:] - crops[:, :2])
        )

    def shape(self, size: Array | None) -> Array | None:
        return None
