"""Chains of transforms: how they are applied, and the two transforms that shape a chain."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, cast

import numpy as np
from msgspec import Meta

from prefetch.config.parts import TransformLike, TransformPart
from prefetch.sampling.draws import Draws
from prefetch.system.arrays import Array
from prefetch.system.settings import Given, Positive
from prefetch.system.user_code import UserCode
from prefetch.workers.pixels.draft import Draft
from prefetch.workers.transforms.base import BuiltInTransform, Context, refuse_extras_left_behind

Chain = Sequence[BuiltInTransform]

_CHANCE = 1 << 32  # the child of a transform's draws that decides whether it applies


class OneOf(BuiltInTransform, frozen=True, tag="one_of"):
    """Sends each sample through one of several chains."""

    moves: ClassVar[bool] = False

    choices: Given[
        Annotated[tuple[tuple[TransformPart, ...], ...], Meta(min_length=1)], Sequence[Sequence[TransformLike]]
    ]
    weights: tuple[Positive, ...] = ()

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.choices):
            raise ValueError(f"there are {len(self.choices)} choices and {len(self.weights)} weights")

    @property
    def inner(self) -> Chain:
        return [transform for choice in self.choices for transform in chain_of(choice)]

    def user_code(self) -> list[UserCode]:
        return [code for transform in self.inner for code in transform.user_code()]

    def check_place(self, earlier: Sequence[Any], in_view: bool) -> None:
        super().check_place(earlier, in_view)
        if any(isinstance(transform, Materialize) for transform in self.inner):
            raise ValueError("materialize cannot be one of several choices. Move it before one_of")
        for choice in self.choices:
            for place, transform in enumerate(choice):
                transform.check_place([*earlier, *choice[:place]], in_view)

    def apply(self, draft: Draft, draws: Draws, context: Context) -> Draft:
        ends = np.cumsum(self.weights or np.ones(len(self.choices)))
        chosen = np.searchsorted(ends, draws.uniform(1)[:, 0] * ends[-1], side="right")

        def branch(number: int, rows: Array, part: Draft) -> Draft:
            return apply_all(chain_of(self.choices[number]), part, draws[rows].child(number + 1), context)

        return draft.by_choice(chosen, branch)

    def shape(self, size: Array | None) -> Array | None:
        return _common([final_size(chain_of(choice), size) for choice in self.choices])


class Materialize(BuiltInTransform, frozen=True, tag="materialize"):
    """Marks the end of the part that is the same in every epoch, and that a cache keeps."""

    moves: ClassVar[bool] = False

    def check_place(self, earlier: Chain, in_view: bool) -> None:
        if in_view:
            raise ValueError("materialize cannot be in a view. Move it into the stream's own transforms")
        if any(isinstance(transform, Materialize) for transform in earlier):
            raise ValueError("there can be only one materialize")
        for transform in earlier:
            if transform.is_random or transform.chance < 1 or transform.epochs != (0, None):
                raise ValueError(f"{transform.__struct_config__.tag} differs between epochs. Move it after materialize")


def chain_of(transforms: Sequence[TransformPart]) -> Chain:
    """A loaded config holds only built-in types, since the user's own have become `python` ones."""
    return cast(Chain, transforms)


def before_materialize(transforms: Sequence[TransformPart]) -> Chain | None:
    """The transforms whose result a cache keeps. None if there is no `materialize`."""
    chain = chain_of(transforms)
    return next((chain[:place] for place, transform in enumerate(chain) if isinstance(transform, Materialize)), None)


def after_materialize(transforms: Sequence[TransformPart]) -> Chain:
    """The transforms that run in every epoch. The reader has applied the others."""
    before = before_materialize(transforms)
    return chain_of(transforms if before is None else transforms[len(before) + 1 :])


def all_within(transforms: Iterable[TransformPart]) -> Iterator[BuiltInTransform]:
    for transform in chain_of(list(transforms)):
        yield transform
        yield from all_within(transform.inner)


def apply_all(chain: Chain, draft: Draft, draws: Draws, context: Context, first_place: int = 0) -> Draft:
    for place, transform in enumerate(chain, first_place):
        if len(draft) and transform.applies_in(context.epoch):
            if transform.moves and any(draft.extras):
                for extras, size in zip(draft.extras, draft.geometry.size.tolist(), strict=True):
                    refuse_extras_left_behind(extras, size, f"the {transform.__struct_config__.tag} after it")
            pairs_up = not draft.partners[0] and any(inner.mixes for inner in all_within([transform]))
            draft = _apply_by_chance(transform, _paired(draft) if pairs_up else draft, draws.child(place), context)
            draft = replace(draft, partners=[None] * len(draft)) if pairs_up else draft
    return draft


def _paired(draft: Draft) -> Draft:
    """The rows are whole pairs of the step's positions, but for the last of an odd step, which is its own partner."""
    draft = draft.flattened().memoized()
    return replace(draft, partners=[(draft, min(row ^ 1, len(draft) - 1)) for row in range(len(draft))])


def _apply_by_chance(transform: BuiltInTransform, draft: Draft, draws: Draws, context: Context) -> Draft:
    if transform.chance == 1 or transform.draws_its_chance:
        return transform.apply(draft, draws, context)
    chosen = draws.child(_CHANCE).uniform(1)[:, 0] < transform.chance
    return draft.where(chosen, lambda rows, part: transform.apply(part, draws[rows], context))


def _common(sizes: Sequence[Array | None]) -> Array | None:
    first = sizes[0]
    return first if all(first is not None and size is not None and (size == first).all() for size in sizes) else None


def schedule_edges(transforms: Iterable[TransformPart]) -> list[int]:
    """The epochs in which the set of active transforms may change."""
    return sorted({0, *(edge or 0 for transform in all_within(transforms) for edge in transform.epochs)})


def final_size(chain: Chain, size: Array | None) -> Array | None:
    """The (width, height) after the chain, if it is the same for every sample and epoch."""
    results = []
    for epoch in schedule_edges(chain):
        current = size
        for transform in chain:
            if transform.applies_in(epoch):
                current = _common([transform.shape(current), *[current] * (transform.chance < 1)])
        results.append(current)
    return _common(results)
