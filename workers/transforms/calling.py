"""Passes rendered samples through the user's function, and checks what comes back."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import ScaleShift
from prefetch.system.arrays import Array
from prefetch.system.user_code import seed_globals
from prefetch.workers.faults import BadSampleError, UserCodeError
from prefetch.workers.index.table import Label
from prefetch.workers.pixels.draft import Draft, RenderedSample
from prefetch.workers.pixels.planes import plane_of
from prefetch.workers.pixels.program import Plane
from prefetch.workers.pixels.render import Renderer
from prefetch.workers.targets.maps import Map
from prefetch.workers.transforms.adapters import Adapter, Target
from prefetch.workers.transforms.base import refuse_extras_left_behind
from prefetch.workers.transforms.movement import left_in_place


def call_on_each(adapter: Adapter, name: str, draft: Draft, draws: Draws, renderer: Renderer) -> Draft:
    results = []
    for sample, seed in zip(renderer.render_samples(draft), draws.keys.tolist(), strict=True):
        with renderer.recorder.working_on("transform", sample.ref):
            seed_globals(seed)
            results.append(_call(adapter, name, sample))
    return replace(
        Draft.of_rendered(results), positions=draft.positions, mixtures=draft.mixtures, partners=draft.partners
    )


def _call(adapter: Adapter, name: str, sample: RenderedSample) -> RenderedSample:
    given = _target(sample)
    returned = adapter.call(np.array(sample.image), Target({**given, **sample.extras}, sample.maps, sample.objects))
    try:
        result = _checked(returned, given, sample)
    except (ValueError, TypeError, BadSampleError) as error:
        raise UserCodeError(f"the transform {name} is at fault: {error}") from None
    if adapter.moves_pixels is None:
        is_in_place = left_in_place(sample.image, result.image, _boxes(sample), _boxes(result))
    else:
        is_in_place = not adapter.moves_pixels
    old_size, new_size = _size(sample.image), _size(result.image)
    if not is_in_place or new_size != old_size:
        untouched = {extra: value for extra, value in sample.extras.items() if returned[1].get(extra) is value}
        mover = f"{name}, which may move pixels (if it does not, give it moves_pixels: false)"
        refuse_extras_left_behind(untouched, old_size, mover)
    stretch = ScaleShift(np.divide(new_size, old_size), np.zeros(2)).matrices()
    return result._replace(history=stretch @ sample.history if is_in_place else np.full((3, 3), np.nan))


def _size(image: Array) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def _boxes(sample: RenderedSample) -> Array:
    return np.empty((0, 4)) if sample.objects is None else sample.objects.columns["boxes"]


def _target(sample: RenderedSample) -> dict[str, Any]:
    given: dict[str, Any] = {"index": sample.ref.index, "name": sample.name}
    if sample.label is not None:
        given["label"] = sample.label
    if sample.objects is not None:
        given |= sample.objects.for_user(np.array(_size(sample.image)))
    if sample.maps:
        given["maps"] = {
            name: np.array(plane.picture.pixels()[..., 0 if plane.kind != "image" else slice(3)])
            for name, plane in sample.maps.items()
        }
    return given


def _checked(returned: object, given: dict[str, Any], sample: RenderedSample) -> RenderedSample:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)):
        raise TypeError(f"a python transform must return (image, target), and not a {type(returned).__name__}")
    image, target = np.atleast_3d(np.asarray(returned[0])), returned[1]
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise TypeError(
            f"a python transform must return a uint8 image, (H, W, 3) or (H, W), and not {image.dtype} "
            f"{image.shape}. Leave normalising to `output`, and put other arrays into the target"
        )
    ours = {*given, "label", "maps"}
    return sample._replace(
        image=np.array(image, order="C"),  # a copy, since the function may reuse its buffer
        objects=None if sample.objects is None else sample.objects.from_user(target, np.array(_size(image))),
        maps=_maps(target.get("maps", {}), sample.maps, _size(image)),
        label=_label(target.get("label", sample.label), sample.label),
        extras={name: copy.deepcopy(value) for name, value in target.items() if name not in ours},
    )


def _label(returned: Any, before: Label | None) -> Label | None:
    if isinstance(before, tuple):
        if np.shape(returned) == np.shape(before):
            return tuple(map(float, returned))
    elif returned is None or (np.ndim(returned) == 0 and np.asarray(returned).dtype.kind in "iu"):
        return None if returned is None else int(returned)
    wanted = f"{len(before)} numbers" if isinstance(before, tuple) else "a whole number"
    raise TypeError(f"the label that it returned is {returned!r:.60}, and not {wanted}. Give it another name")


def _maps(returned: Any, before: Mapping[str, Plane], size: tuple[int, int]) -> dict[str, Plane]:
    if not isinstance(returned, Mapping):
        raise TypeError(f"the maps that it returned are a {type(returned).__name__}, and not a dict of arrays")
    if missing := before.keys() - returned.keys():
        raise ValueError(f"the target that it returned lacks the map {min(missing)}")
    planes = {}
    for name, values in returned.items():
        old = before.get(name)
        settings = old and Map(kind=old.kind, ignore=old.fill if old.kind == "labels" else 255)
        try:
            planes[name] = plane_of(np.asarray(values), settings)
        except BadSampleError as error:
            raise ValueError(f"the map {name} that it returned {error}") from None
        if planes[name].picture.size != size:
            raise ValueError(f"the map {name} that it returned does not have its image's size")
    return planes
