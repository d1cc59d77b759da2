"""Gives every kind of callable the form `function(image, target) -> (image, target)`."""

import copy
import random
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import UserCodeError
from prefetch.workers.targets.objects import keypoints_at

Target = dict[str, Any]
UserFunction = Callable[[Array, Target], Any]

_FOLLOW_THEIR_BOX = ("labels", "iscrowd", "difficult")
# torchvision's first generation sees only the image, so only these are safe beside objects and maps.
_MOVE_NOTHING = {
    "ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize", "RandomSolarize",
    "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize",
}  # fmt: skip


def adapted(function: Any, may_take_the_image_alone: bool) -> UserFunction:
    if not callable(function):
        raise TypeError(f"a {type(function).__name__} is no transform, since it cannot be called")
    method = getattr(function, "forward", function.__call__)
    home = getattr(method, "__module__", None) or ""  # a subclass with a method of its own is the user's
    if home.startswith("albumentations"):
        return _Albumentations(function)
    if home.startswith("torchvision.transforms.v2"):
        strangers = [one for one in getattr(function, "transforms", ()) if not hasattr(one, "forward")]
        if not strangers:
            return partial(_torchvision_v2, function)
        if any(map(_needs_only_the_image, strangers)):
            raise TypeError("a function within a v2.Compose would not get the image. Make it a transform of its own")
    elif home.startswith("torchvision"):
        return partial(_torchvision_v1, function)
    elif may_take_the_image_alone and _needs_only_the_image(getattr(function, "forward", function)):
        return partial(_image_alone, function)
    return function  # type: ignore[no-any-return]


def _needs_only_the_image(function: Callable[..., Any]) -> bool:
    try:
        second = list(signature(function).parameters.values())[1]
    except (IndexError, ValueError):  # the second for a function in C, which tells no signature
        return True
    is_optional = second.default is not second.empty or second.kind in (second.KEYWORD_ONLY, second.VAR_KEYWORD)
    return is_optional and not second.name.startswith("target")


def _has_geometry(target: Target) -> bool:
    return "boxes" in target or "maps" in target


def _pixels(image: Any) -> Array:
    """From an array, a Pillow image or a tensor."""
    return np.asarray(image.movedim(0, -1) if hasattr(image, "movedim") and image.ndim == 3 else image)


def _image_alone(function: Callable[[Any], Any], image: Array, target: Target) -> tuple[Array, Target]:
    result = _pixels(function(image))
    if _has_geometry(target) and result.shape[:2] != image.shape[:2]:
        raise UserCodeError(
            "a function of the image alone has changed its size, which its objects and maps cannot follow. "
            "Take and return (image, target)"
        )
    return result, target


def _moves_nothing(transform: Any) -> bool:
    if hasattr(transform, "transforms"):
        return all(map(_moves_nothing, transform.transforms))
    return type(transform).__name__ in _MOVE_NOTHING


def _torchvision_v1(transform: Any, image: Array, target: Target) -> tuple[Array, Target]:
    from PIL import Image

    if _has_geometry(target) and not _moves_nothing(transform):
        raise UserCodeError(
            f"{type(transform).__name__} would leave objects and maps behind. Take it from torchvision.transforms.v2"
        )
    return _pixels(transform(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image))), target


def _with_rows(target: Target, rows: Array, **moved: Array) -> Target:
    """The target with the objects that are left. Their areas are those of their new boxes."""
    kept = {name: target[name][rows] for name in (*_FOLLOW_THEIR_BOX, "masks", "keypoints") if name in target}
    return {name: value for name, value in target.items() if name != "area"} | kept | moved


def _moved_keypoints(keypoints: Array, points: Array, image: Array) -> Array:
    """`points` are the new places of `keypoints`, (n, K, 3). Those that have left the image become invisible."""
    if np.size(points) != keypoints[..., :2].size:
        raise UserCodeError("the transform has changed the number of keypoints, as reflecting the border does")
    points = np.reshape(points, (*keypoints.shape[:2], 2))
    return keypoints_at(points, keypoints[..., 2], np.array([0, 0, *image.shape[1::-1]]))


def _torchvision_v2(transform: Any, image: Array, target: Target) -> tuple[Array, Target]:
    import torch
    from torchvision import tv_tensors

    def plane(values: Array) -> Any:
        return tv_tensors.Image(values.transpose(2, 0, 1)) if values.ndim == 3 else tv_tensors.Mask(values)

    given = {"image": plane(image), "maps": {name: plane(values) for name, values in target.get("maps", {}).items()}}
    if "boxes" in target:
        canvas = {"canvas_size": image.shape[:2]}
        given["boxes"] = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", **canvas)
        given["labels"] = torch.arange(len(target["boxes"]))  # what is left of them tells which objects are
        given |= {"masks": tv_tensors.Mask(target["masks"])} if "masks" in target else {}
        given |= (
            {"points": tv_tensors.KeyPoints(target["keypoints"][..., :2], **canvas)} if "keypoints" in target else {}
        )
    result = transform(given)
    image, maps = _pixels(result["image"]), {name: _pixels(values) for name, values in result["maps"].items()}
    if "boxes" in target:
        moved = {name: result[name].numpy() for name in ("boxes", "masks") if name in result}
        if "points" in result:
            target = target | {"keypoints": _moved_keypoints(target["keypoints"], result["points"].numpy(), image)}
        target = _with_rows(target, result["labels"].numpy(), **moved)
    return image, target | ({"maps": maps} if maps else {})


class _Albumentations:
    def __init__(self, transform: Any) -> None:
        self._transform, self._pipelines = transform, dict[tuple[str, ...], Any]()

    def _pipeline(self, kinds: tuple[str, ...]) -> Any:
        """A Compose that takes our form of targets. It keeps the limits of the user's own `bbox_params`."""
        import albumentations as library

        own, options = copy.deepcopy(self._transform), {}  # a Compose changes the transforms that it holds
        is_compose = type(own) is library.Compose
        if "bboxes" in kinds:
            theirs = vars(own.processors["bboxes"].params) if is_compose and "bboxes" in own.processors else {}
            limits = {key: value for key, value in theirs.items() if key.startswith(("min_", "max_"))}
            options["bbox_params"] = library.BboxParams("pascal_voc", ["rows"], clip=True, **limits)
        if "keypoints" in kinds:
            options["keypoint_params"] = library.KeypointParams("xy", remove_invisible=False)
        more = {name: name.partition(":")[0] for name in kinds if ":" in name}
        steps, chance = (own.transforms, own.p) if is_compose else ([own], 1)
        return library.Compose(steps, p=chance, additional_targets=more, **options)

    def __call__(self, image: Array, target: Target) -> tuple[Array, Target]:
        keys = {
            name: f"{'image' if values.ndim == 3 else 'mask'}:{name}" for name, values in target.get("maps", {}).items()
        }
        keys |= dict.fromkeys([name for name, key in keys.items() if key.startswith("mask")][:1], "mask")
        given = {"image": image} | {key: target["maps"][name] for name, key in keys.items()}
        if "boxes" in target:
            given |= {"bboxes": target["boxes"], "rows": np.arange(len(target["boxes"]))}
        if count := len(target.get("boxes", ())):
            given |= {"masks": target["masks"]} if "masks" in target else {}
            given |= {"keypoints": target["keypoints"][..., :2].reshape(-1, 2)} if "keypoints" in target else {}
        if (kinds := tuple(given)) not in self._pipelines:
            self._pipelines[kinds] = self._pipeline(kinds)
        self._pipelines[kinds].set_random_seed(random.getrandbits(32))
        result = self._pipelines[kinds](**given)
        if count:
            target = target | ({"masks": np.asarray(result["masks"])} if "masks" in result else {})
            if "keypoints" in result:
                target["keypoints"] = _moved_keypoints(target["keypoints"], result["keypoints"], result["image"])
            target = _with_rows(target, np.asarray(result["rows"], np.int64), boxes=result["bboxes"])
        return _pixels(result["image"]), target | (
            {"maps": {name: result[key] for name, key in keys.items()}} if keys else {}
        )
