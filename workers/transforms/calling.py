"""Passes rendered samples through the user's function, and checks what comes back."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import ScaleShift
from prefetch.system.arrays import Array
from prefetch.system.user_code import seed_globals
from prefetch.workers.faults import BadSampleError, UserCodeError
from prefetch.workers.index.table import Label
from prefetch.workers.pixels.clip import clip_length, rolled_up, unrolled
from prefetch.workers.pixels.draft import Draft, RenderedSample
from prefetch.workers.pixels.planes import plane_of
from prefetch.workers.pixels.program import Decoded, Plane, no_data_of
from prefetch.workers.targets.maps import Map
from prefetch.workers.transforms.adapters import Adapter, Target
from prefetch.workers.transforms.base import Context, refuse_extras_left_behind
from prefetch.workers.transforms.movement import left_in_place


def call_on_each(adapter: Adapter, name: str, draft: Draft, draws: Draws, context: Context) -> Draft:
    """Libraries take floats from 0 to 1, so that is how a function gets deep images, if they have a range."""
    if length := clip_length(draft):  # each frame gets the same random numbers
        frames = call_on_each(adapter, name, unrolled(draft), draws[np.arange(len(draft)).repeat(length)], context)
        if np.ptp(frames.geometry.size.reshape(len(draft), length, 2), axis=1).any():
            raise UserCodeError(f"the transform {name} has given the frames of one clip different sizes")
        return rolled_up(frames, length)
    renderer, results, white = context.renderer, [], np.float32(255 if context.has_range else 1)
    for sample, seed in zip(renderer.render_samples(draft), draws.keys.tolist(), strict=True):
        with renderer.recorder.working_on("transform", sample.ref):
            seed_globals(seed)
            result = _call(adapter, name, _with_deep_images(sample, lambda levels: levels / white))
            results.append(_with_deep_images(result, lambda units: units * white))
    unchanged = {column: getattr(draft, column) for column in ("positions", "mixtures", "partners", "frames")}
    return replace(Draft.of_rendered(results), **unchanged)


def _with_deep_images(sample: RenderedSample, change: Callable[[Array], Array]) -> RenderedSample:
    deep_maps = {
        name: Plane(Decoded(change(plane.picture.pixels()), no_data_of(plane.picture)))
        for name, plane in sample.maps.items()
        if plane.kind == "image" and plane.picture.is_deep
    }
    image = sample.image if sample.image.dtype == np.uint8 else change(sample.image)
    return sample._replace(image=image, maps={**sample.maps, **deep_maps})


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
            name: np.array(plane.picture.pixels()[..., 0 if plane.kind != "image" else slice(None)])
            for name, plane in sample.maps.items()
        }
    return given


def _checked(returned: object, given: dict[str, Any], sample: RenderedSample) -> RenderedSample:
    if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)):
        raise TypeError(f"a python transform must return (image, target), and not a {type(returned).__name__}")
    image, target = np.atleast_3d(np.asarray(returned[0])), returned[1]
    if sample.image.dtype != np.uint8:
        image = _checked_deep(image, sample.image, "image")
    elif image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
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


def _checked_deep(returned: Array, given: Array, what: str) -> Array:
    if returned.dtype.kind != "f" or returned.shape[2:] != given.shape[2:] or not returned.size:
        raise TypeError(
            f"it got a deep {what} as float32 (H, W, {given.shape[2]}), and must return floats with as many bands, "
            f"and not {returned.dtype} {returned.shape}"
        )
    return np.array(returned, np.float32, order="C")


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
            if old and old.kind == "image" and old.picture.is_deep:
                levels = _checked_deep(np.atleast_3d(np.asarray(values)), old.picture.pixels(), f"map {name}")
                planes[name] = Plane(Decoded(levels, no_data_of(old.picture)))
            else:
                planes[name] = plane_of(np.asarray(values), settings)
        except BadSampleError as error:
            raise ValueError(f"the map {name} that it returned {error}") from None
        if planes[name].picture.size != size:
            raise ValueError(f"the map {name} that it returned does not have its image's size")
    return planes
