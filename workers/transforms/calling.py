"""Passes rendered samples through the user's function, and checks what comes back."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from operator import index as whole_number
from typing import Any, NamedTuple

import numpy as np

from prefetch.sampling.draws import Draws
from prefetch.shard.geometry import Affine, Geometry
from prefetch.system.arrays import Array
from prefetch.system.user_code import seed_globals
from prefetch.workers.faults import BadSampleError, UserCodeError
from prefetch.workers.index.table import Label
from prefetch.workers.pixels.draft import Draft, sizes_of
from prefetch.workers.pixels.planes import plane_of
from prefetch.workers.pixels.program import Decoded, Plane
from prefetch.workers.targets.maps import Map
from prefetch.workers.targets.objects import Objects
from prefetch.workers.transforms.adapters import Adapter, Target
from prefetch.workers.transforms.base import Context, refuse_extras_left_behind
from prefetch.workers.transforms.movement import left_in_place


class _Result(NamedTuple):
    """Named after the columns of a draft."""

    pictures: Decoded
    objects: Objects | None
    maps: dict[str, Plane]
    labels: Label | None
    extras: dict[str, Any]


def call_on_each(adapter: Adapter, name: str, draft: Draft, draws: Draws, context: Context) -> Draft:
    """`draft` is rendered."""
    results, in_place = [], np.zeros(len(draft), bool)
    for row, key in enumerate(draws.keys.tolist()):
        given, image = _target(draft, row), draft.picture(row).pixels()
        context.working_on(given["index"])
        seed_globals(key)
        target = Target({**given, **draft.extras[row]}, draft.maps[row], draft.objects[row])
        returned = adapter.call(np.array(image, order="C"), target)
        try:
            results.append(result := _checked(returned, given, draft, row))
        except (ValueError, TypeError, BadSampleError) as error:
            raise UserCodeError(f"the transform {name} is at fault: {error}") from None
        if adapter.moves_pixels is None:
            in_place[row] = left_in_place(
                image, result.pictures.array, _boxes(draft.objects[row]), _boxes(result.objects)
            )
        else:
            in_place[row] = not adapter.moves_pixels
        if not in_place[row] or result.pictures.size != draft.picture(row).size:
            untouched = {extra: value for extra, value in draft.extras[row].items() if returned[1].get(extra) is value}
            mover = f"{name}, which may move pixels (if it does not, give it moves_pixels: false)"
            refuse_extras_left_behind(untouched, draft.picture(row).size, mover)
    columns: dict[str, Any] = dict(zip(_Result._fields, zip(*results, strict=True), strict=True))
    sizes = sizes_of(columns["pictures"])
    stretch = Affine(sizes / draft.geometry.size, np.zeros(sizes.shape))
    history = np.where(in_place[:, None, None], stretch.matrices() @ draft.history, np.nan)
    return replace(draft, geometry=Geometry.identity(sizes), history=history, **columns)


def _boxes(objects: Objects | None) -> Array:
    return np.empty((0, 4)) if objects is None else objects.columns["boxes"]


def _target(draft: Draft, row: int) -> dict[str, Any]:
    given: dict[str, Any] = {"index": int(draft.indices[row]), "name": draft.names[row]}
    if draft.labels[row] is not None:
        given["label"] = draft.labels[row]
    if (objects := draft.objects[row]) is not None:
        given |= objects.for_user(draft.geometry.size[row])
    if maps := draft.maps[row]:
        given["maps"] = {
            name: np.array(plane.picture.pixels()[..., 0 if plane.kind != "image" else slice(3)])
            for name, plane in maps.items()
        }
    return given


def _checked(result: object, given: dict[str, Any], draft: Draft, row: int) -> _Result:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(f"a python transform must return (image, target), and not a {type(result).__name__}")
    image, target = np.atleast_3d(np.asarray(result[0])), result[1]
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise TypeError(
            f"a python transform must return a uint8 image, (H, W, 3) or (H, W), and not {image.dtype} "
            f"{image.shape}. Leave normalising to `output`, and put other arrays into the target"
        )
    picture = Decoded(np.array(image, order="C"))  # a copy, since the function may reuse its buffer
    objects, label = draft.objects[row], target.get("label", draft.labels[row])
    is_row = isinstance(draft.labels[row], tuple) and np.shape(label) == np.shape(draft.labels[row])  # type: ignore[arg-type]
    is_label = is_row or (np.ndim(label) == 0 and np.asarray(label).dtype.kind in "iu")
    maps = target.get("maps", {})
    if not draft.maps[row] and not _has_a_map(maps, picture):  # then it is just the name of an extra
        maps = {}
    own = {*given, *["maps"] * bool(maps)} - (
        set() if is_label else {"label"}
    )  # a soft label, say, arrives among the extras
    return _Result(
        picture,
        None if objects is None else objects.from_user(target, np.array(picture.size)),
        _maps(maps, draft.maps[row], picture),
        tuple(map(float, label)) if is_row else whole_number(label) if is_label else draft.labels[row],
        {name: copy.deepcopy(value) for name, value in target.items() if name not in own},
    )


def _has_a_map(value: object, picture: Decoded) -> bool:
    return isinstance(value, Mapping) and any(np.shape(one)[1::-1] == picture.size for one in value.values())


def _maps(returned: Mapping[str, Any], before: Mapping[str, Plane], picture: Decoded) -> dict[str, Plane]:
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
        if planes[name].picture.size != picture.size:
            raise ValueError(f"the map {name} that it returned does not have its image's size")
    return planes
