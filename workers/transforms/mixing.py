"""Transforms that mix a sample with its partner: its neighbour in the step, at the positions 2k and 2k + 1.

Both are in the batch anyway, so mixing costs no decode. A partner of another size is stretched to fit.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from prefetch.sampling.draws import Draws
from prefetch.shard.masks import Patch
from prefetch.system.arrays import Array
from prefetch.system.settings import Chance
from prefetch.workers.faults import UserCodeError
from prefetch.workers.index.table import Label
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.pixels.program import Blend, Paste, Placement, Step
from prefetch.workers.targets.covering import covered, union
from prefetch.workers.targets.objects import Objects
from prefetch.workers.transforms.base import BuiltInTransform, Context

Alpha = Annotated[float, Meta(ge=0.001, le=1000)]


class _Mixing(BuiltInTransform, frozen=True):
    mixes: ClassVar[bool] = True

    def check_place(self, earlier: Sequence[Any], in_view: bool) -> None:
        super().check_place(earlier, in_view)
        if in_view:
            raise ValueError(
                f"{self.__struct_config__.tag} cannot be in a view. Move it into the stream's own transforms"
            )

    def mixed(self, draft: Draft, partners: Draft, draws: Draws) -> Draft:
        """Both are flattened, and alike in size."""
        raise NotImplementedError

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        pairs = [pair for pair in draft.partners if pair]
        partners = pairs[0][0][np.array([row for _, row in pairs])]

        def mix(rows: Array, part: Draft) -> Draft:
            others = partners[rows].placed(lambda geometry: geometry.resized(part.geometry.size))
            return self.mixed(part.flattened(), others.flattened(), draws[rows])

        return draft.where(partners.positions != draft.positions, mix)


def _mixtures(draft: Draft, partners: Draft, shares: Array) -> list[Mapping[Label, float] | None]:
    """`shares` are the partners'."""
    mixtures: list[Mapping[Label, float] | None] = []
    for row, share in enumerate(shares.tolist()):
        mixture: dict[Label, float] = defaultdict(float)
        for one, weight in ((draft, 1 - share), (partners, share)):
            for label, part in one.mixture(row).items():
                mixture[label] += weight * part
        mixtures.append(mixture)
    return mixtures


class Mixup(_Mixing, frozen=True, tag="mixup"):
    """Blends the two by a share from Beta(`alpha`, `alpha`), and joins their objects."""

    mixes_labels: ClassVar[bool] = True

    alpha: Alpha = 1.0

    def mixed(self, draft: Draft, partners: Draft, draws: Draws) -> Draft:
        shares = draws.beta(self.alpha)
        return replace(
            draft.then((Blend(partners.program(row), share),) for row, share in enumerate(shares.tolist())),
            objects=list(map(Objects.joined, zip(draft.objects, partners.objects, strict=True))),
            mixtures=_mixtures(draft, partners, shares),
        )


class Cutmix(_Mixing, frozen=True, tag="cutmix"):
    """Pastes a rectangle of the partner, whose share of the area, before clipping, is from Beta(`alpha`, `alpha`)."""

    mixes_labels: ClassVar[bool] = True

    alpha: Alpha = 1.0

    def mixed(self, draft: Draft, partners: Draft, draws: Draws) -> Draft:
        size = draft.geometry.size
        middle, half = (
            draws.child(2).integers(size, 2),
            (size * np.sqrt(draws.beta(self.alpha))[:, None] / 2).astype(np.int64),
        )
        start, stop = np.maximum(middle - half, 0), np.minimum(middle + half, size)
        objects = [
            one if one is None else covered(one, Patch(x, y, np.ones((height, width), np.uint8)))
            for one, (x, y), (width, height) in zip(draft.objects, start.tolist(), (stop - start).tolist(), strict=True)
        ]
        draft = replace(
            draft, objects=objects, mixtures=_mixtures(draft, partners, ((stop - start) / size).prod(axis=1))
        )
        cut = partners.placed(lambda geometry: geometry.window(start, stop - start).window(-start, size))
        return draft.covered(np.arange(len(draft)), cut)


class CopyPaste(_Mixing, frozen=True, tag="copy_paste"):
    """Pastes each of the partner's objects with the chance `share`, by its mask, and cuts what they hide."""

    share: Chance = 0.5

    def mixed(self, draft: Draft, partners: Draft, draws: Draws) -> Draft:
        steps: list[tuple[Step, ...]] = [()] * len(draft)
        objects = list(draft.objects)
        for row, (ours, theirs) in enumerate(zip(draft.objects, partners.objects, strict=True)):
            if theirs is None or not theirs.has_masks:
                raise UserCodeError("copy_paste needs masks. Add them to the source's targets")
            chosen = (draws[np.array([row])].uniform(len(theirs))[0] < self.share) & (theirs.columns["iscrowd"] == 0)
            theirs = theirs.only(np.flatnonzero(chosen)).with_drawn_masks()
            if cover := union(theirs.patches() or []):
                program = partners.program(row)
                program = program._replace(steps=(*program.steps, Placement.cropping(cover.rectangle)))
                steps[row] = (Paste(program, cover.rectangle, cover.pixels),)
                objects[row] = Objects.joined([None if ours is None else covered(ours, cover), theirs])
        return replace(draft.then(steps), objects=objects)
