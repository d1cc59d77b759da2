"""Our answer to a `Compose` of torchvision or Albumentations. Its steps run in order, each by us or by its library."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

from prefetch.system.arrays import Array
from prefetch.torch.conversion import agreement
from prefetch.torch.conversion.attempt import Attempt, answering_for
from prefetch.torch.conversion.deferred import Deferred, TranslationRenderer, has_one_size
from prefetch.torch.conversion.descriptions import description_of
from prefetch.torch.conversion.pillow_images import pending_image, picture_of
from prefetch.torch.conversion.steps import library_of
from prefetch.torch.conversion.translation import Form, Limits, Translation, tv_image_class
from prefetch.workers.pixels.program import Decoded, Picture

_MOST_TRANSLATIONS = 256
_translations: dict[object, Translation] = {}  # by the description of their steps, so that a changed step is noticed


def flattened(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        is_compose = library_of(step) and type(step).__name__ == "Compose" and getattr(step, "p", 1) == 1
        yield from flattened(step.transforms) if is_compose else [step]


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _watch_for_rewinding(attempt: Attempt) -> None:
    """A generator's own methods cannot be wrapped. But if the code has used them so, the same number comes twice."""
    if not attempt.findings.repeats_draws:
        mark = int(torch.randint(1 << 62, ()))
        if mark in attempt.marks:
            attempt.has_failed = True  # since our own draws have moved the generator
            attempt.note_repeated_draws()
        attempt.marks.add(mark)


class _Call:
    """One call of a Compose. A subclass knows how its library hands the image from step to step."""

    def __init__(self, attempt: Attempt, steps: Sequence[Any], must_not_draw: bool = False) -> None:
        self._attempt, self._steps = attempt, list(flattened(steps))
        _watch_for_rewinding(attempt)
        self._must_not_draw = must_not_draw or attempt.findings.repeats_draws
        self._number, attempt.compose_calls = attempt.compose_calls, attempt.compose_calls + 1

    def image_in(self, value: Any) -> tuple[Any, bool]:
        """The image, or None if it is unclear which that is, and whether anything has to move along with it."""
        return value, False

    def with_image(self, value: Any, image: Any, steps: Sequence[Any]) -> Any:
        """`value` after we have done `steps`, which gave `image`."""
        return image

    def call(self, step: Any, value: Any) -> Any:
        return step(value)

    def run(self, value: Any) -> Any:
        attempt, steps = self._attempt, self._steps
        descriptions, outcomes, place = tuple(map(description_of, steps)), list[str](), 0
        while (start := len(outcomes)) < len(steps):
            image, has_targets = self.image_in(value)
            form = Form.of(image) if library_of(steps[start]) else None
            translation = form and self._translation(
                descriptions, start, form, Limits(has_targets, self._must_not_draw)
            )
            own = steps[start : start + len(translation.outcomes)] if translation else []
            difference = self._difference(own, translation, form, image) if own and translation and form else ""
            if own and translation and form and not difference:
                is_last = start + len(own) == len(steps)
                value = self.with_image(value, self._result(translation, place, form, image, is_last), own)
                outcomes += translation.outcomes
                place += len(translation.transforms)
                attempt.has_drawn |= translation.is_random
            else:
                with attempt.timing("transform", name_of(steps[start])):
                    attempt.step_in_library = steps[start]
                    value = self.call(steps[start], value)
                    attempt.step_in_library = None
                maker = f"left to {library_of(steps[start])}" if library_of(steps[start]) else "your own code"
                outcomes.append(f"{maker}: {difference}" if difference else maker)
                place += 1
        if attempt.is_trial:
            attempt.outcomes[tuple(zip(map(name_of, steps), outcomes, strict=True))] = None
        return value

    def whole_stack(self, images: Array) -> Deferred | None:
        """As if it were called for each of these images as Pillow's, and the results were stacked."""
        attempt, steps, form = self._attempt, self._steps, Form("pillow", images.shape[3])
        translation = self._translation(tuple(map(description_of, steps)), 0, form, Limits())
        if len(translation.outcomes) < len(steps) or translation.form.kind != "tensor":
            return None
        if self._difference(steps, translation, form, _as_pillow(images[0])):
            return None
        renderer = TranslationRenderer(translation, 0, attempt)
        draft = renderer.drafted(images, range(len(images)))
        attempt.answered["reading its arrays"] = None
        attempt.outcomes[tuple(zip(map(name_of, steps), translation.outcomes, strict=True))] = None
        return Deferred.of(renderer, [], [], torch.Tensor, draft) if has_one_size(draft) else None

    def _translation(self, descriptions: tuple[object, ...], start: int, form: Form, limits: Limits) -> Translation:
        key = descriptions[start:], form, limits, torch.get_default_dtype()
        if (translation := _translations.get(key)) is None:
            if len(_translations) >= _MOST_TRANSLATIONS:
                _translations.clear()
            translation = _translations[key] = Translation.of(self._steps[start:], form, limits)
        return translation

    def _difference(self, steps: Sequence[Any], translation: Translation, form: Form, image: Any) -> str:
        """The trial compares on each of its samples, and a worker only steps that the trial has not met."""
        attempt, differences = self._attempt, self._attempt.findings.differences
        kind = " ".join(f"{type(step).__module__}.{name_of(step)}" for step in steps), form
        if kind in differences and (differences[kind] or translation.is_random or not attempt.is_trial):
            return differences[kind]
        picture = _picture(form, image)
        renderer = TranslationRenderer(translation, 0, replace(attempt, seed=0))

        def ours(draw: int) -> Any:
            pixels = renderer.rendered([picture], [draw])[0]
            return _as_pillow(pixels) if translation.form.kind == "pillow" else _typed(renderer, pixels)

        with attempt.timing("transform", "comparing"), answering_for(None):
            try:
                given = Image.fromarray(np.asarray(image)) if form.kind == "pillow" else image
                differences[kind] = agreement.difference(steps, translation, given, ours)
            except Exception as error:  # it says nothing about other images
                return f"it raises {type(error).__name__} on a sample"
        return differences[kind]

    def _result(self, translation: Translation, place: int, form: Form, image: Any, is_last: bool) -> Any:
        attempt, picture = self._attempt, _picture(form, image)
        if (renderer := attempt.renderers.get((translation, place))) is None:
            renderer = attempt.renderers[translation, place] = TranslationRenderer(translation, place, attempt)
        if is_last and translation.form.kind == "tensor" and attempt.findings.defers:
            return renderer.deferred(picture, self._number)
        pixels = renderer.rendered_now(picture, self._number)
        if translation.form.kind != "pillow":
            return _typed(renderer, pixels)
        info = {} if translation.drops_info else getattr(image, "info", {})
        return pending_image(Decoded(pixels), attempt, info) if pixels.shape[2] == 3 else _as_pillow(pixels)


def _picture(form: Form, image: Any) -> Picture:
    """It is a copy, since the user's code may change the image before it is rendered."""
    return picture_of(image) if form.kind == "pillow" else Decoded(np.array(form.pixels_of(image), order="C"))


def _as_pillow(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _typed(renderer: TranslationRenderer, pixels: Any) -> Any:
    return renderer.as_tensor(pixels) if renderer.translation.form.kind == "tensor" else pixels


class _CallWithTargets(_Call):
    """Of torchvision's v2, with the image first and anything after it."""

    def image_in(self, value: Any) -> tuple[Any, bool]:
        if type(value) is not tuple or not value:
            return None, True
        tv_tensors = sys.modules["torchvision.tv_tensors"]
        images = (Image.Image, np.ndarray, tv_image_class(), tv_tensors.Video)
        return None if any(isinstance(leaf, images) for leaf in tree_leaves(value[1:])) else value[0], True

    def with_image(self, value: Any, image: Any, steps: Sequence[Any]) -> Any:
        return image, *value[1:]

    def call(self, step: Any, value: Any) -> Any:
        return step(*value)


class _CallWithATuple(_CallWithTargets):
    def call(self, step: Any, value: Any) -> Any:
        return step(value)


class _CallWithNames(_Call):
    """Of Albumentations, with an image and perhaps a mask."""

    def image_in(self, value: Any) -> tuple[Any, bool]:
        is_plain = value.keys() <= {"image", "mask"} and type(value.get("image")) is np.ndarray
        return value["image"] if is_plain else None, len(value) > 1

    def with_image(self, value: Any, image: Any, steps: Sequence[Any]) -> Any:
        value = value | {"image": image}
        for step in steps:
            if name_of(step) == "ToTensorV2" and "mask" in value:
                value["mask"] = step.apply_to_mask(value["mask"])
        return value

    def call(self, step: Any, value: Any) -> Any:
        return step(**value)


def whole_stack(attempt: Attempt, transform: Any, images: Array) -> Deferred | None:
    """For (N, H, W, C) images. None unless we can do all of the transform."""
    stack = _Call(attempt, [transform]).whole_stack(images)
    attempt.compose_calls = 0
    return stack


def torchvision_v1(attempt: Attempt, original: Callable[..., Any], compose: Any, img: Any) -> Any:
    return _Call(attempt, compose.transforms).run(img) if attempt.translates else original(compose, img)


def torchvision_v2(attempt: Attempt, original: Callable[..., Any], compose: Any, *inputs: Any) -> Any:
    if not (attempt.translates and inputs and compose.transforms):
        return original(compose, *inputs)
    return _run_v2(attempt, compose.transforms, inputs)


def step_of_v2(attempt: Attempt, original: Callable[..., Any], step: Any, *inputs: Any) -> Any:
    """For a Compose of the user's own. Of single steps, only those that change colours are slow enough."""
    is_slow = library_of(step) and name_of(step) in ("ColorJitter", "RandomPhotometricDistort", "GaussianBlur")
    if not (attempt.translates and inputs and is_slow) or step is attempt.step_in_library:
        return original(step, *inputs)
    return _run_v2(attempt, [step], inputs)


def _run_v2(attempt: Attempt, steps: Sequence[Any], inputs: tuple[Any, ...]) -> Any:
    if len(inputs) > 1:
        return _CallWithTargets(attempt, steps).run(inputs)
    return (_CallWithATuple if type(inputs[0]) is tuple else _Call)(attempt, steps).run(inputs[0])


def albumentations(attempt: Attempt, original: Callable[..., Any], compose: Any, *arguments: Any, **data: Any) -> Any:
    if not getattr(compose, "main_compose", True):
        return original(compose, *arguments, **data)
    has_own_seed = id(compose) in attempt.seeded_by_user or getattr(compose, "seed", None) is not None
    if id(compose) not in attempt.seeded_by_user:
        _seed(attempt, compose)
    image, mask = data.get("image"), data.get("mask", data.get("image"))
    are_arrays = type(image) is type(mask) is np.ndarray and np.shape(image)[:2] == np.shape(mask)[:2]
    is_plain = type(compose).__name__ == "Compose" and library_of(compose) and compose.p == 1 and not compose.processors
    has_extras = arguments or data.keys() - {"image", "mask"} or getattr(compose, "save_applied_params", False)
    if not (attempt.translates and are_arrays and is_plain) or has_extras:
        with attempt.timing("transform", "Albumentations"):
            return original(compose, *arguments, **data)
    return _CallWithNames(attempt, compose.transforms, has_own_seed).run(data)


def _seed(attempt: Attempt, compose: Any) -> None:
    """A pipeline has generators of its own, whose state would depend on which worker made which batch.

    Two pipelines with the same `seed`, or a pipeline and its copy, keep drawing alike, as for an image and its mask.
    """
    if not hasattr(compose, "set_random_state"):
        return
    attempt.calls_of[id(compose)] += 1
    state = compose.random_generator.bit_generator.random_raw()
    if compose.seed is not None:
        seed = hash((attempt.seed, compose.seed, attempt.calls_of[id(compose)])) % (1 << 62)
    elif state in attempt.seeds_after:
        seed = attempt.seeds_after[state]
        attempt.note_repeated_draws()
    else:
        seed = attempt.seeds_after[state] = random.getrandbits(62)
    compose.set_random_state(np.random.default_rng(seed), random.Random(seed))
