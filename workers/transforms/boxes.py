"""Transforms that change the objects and leave the pixels alone."""

from dataclasses import replace
from typing import Annotated, ClassVar

from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.system.settings import Chance
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.targets.objects import Objects
from prefetch.workers.transforms.base import BuiltInTransform, Context

Limit = Annotated[float, Meta(ge=0, le=1e12)]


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
        sides = boxes[:, 2:] - boxes[:, :2]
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
