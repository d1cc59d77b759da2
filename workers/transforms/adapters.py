"""Gives every kind of callable the form `function(image, target) -> (image, target)`."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from prefetch.system.arrays import Array
from prefetch.workers.faults import UserCodeError
from prefetch.workers.pixels.program import Plane
from prefetch.workers.targets.keypoints import flipped_keypoints, keypoints_at
from prefetch.workers.targets.objects import Objects

_FOLLOW_THEIR_BOX = ("labels", "iscrowd", "difficult")
_POINTS = ("keypoints", "corners")
# torchvision's transforms that move no pixel. Its first generation sees only the image, so only these are safe there.
_MOVE_NOTHING = {
    "ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize", "RandomSolarize",
    "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomPhotometricDistort", "GaussianNoise",
    "RandomChannelPermutation", "RandomErasing", "JPEG", "RGB", "Identity", "ToImage", "ToDtype", "ToPILImage",
    "PILToTensor", "ClampBoundingBoxes", "SanitizeBoundingBoxes", "CoarseDropout", "NoOp",
}  # fmt: skip
_RESIZE_THE_WHOLE_IMAGE = {
    "Resize", "RandomResize", "RandomShortestSize", "ScaleJitter", "LongestMaxSize", "SmallestMaxSize", "RandomScale",
}  # fmt: skip
# Given floats, these fail or round them to 256 levels.
_NEED_8_BITS = {
    "JPEG", "RandomEqualize", "RandomPosterize", "AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix",
    "ToPILImage", "CLAHE", "Equalize", "Posterize", "ImageCompression", "HueSaturationValue",
}  # fmt: skip
# A library also gets a mask of this one level. Where another comes back, the library has filled in.
_COVERED = 173


class Target(dict[str, Any]):
    """What the user's function gets. `target["maps"][name] = ...` works even if the sample has no maps."""

    def __init__(self, items: Mapping[str, Any], planes: Mapping[str, Plane], objects: Objects | None) -> None:
        super().__init__(items)
        self.planes, self.objects = planes, objects

    def __missing__(self, key: str) -> Any:
        if key != "maps":
            raise KeyError(key)
        return self.setdefault(key, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Target, (dict(self), {}, None)


class Adapter(NamedTuple):
    call: Callable[[Array, Target], Any]
    moves_pixels: bool | None = None  # apart from resizing the whole image. None where only its results can tell.
    needs_8_bits: str = ""  # the step that does


def adapted(function: Any, may_take_the_image_alone: bool) -> Adapter:
    if not callable(function):
        raise TypeError(f"a {type(function).__name__} is no transform, since it cannot be called")
    method = getattr(function, "forward", function.__call__)
    home = getattr(method, "__module__", None) or ""  # a subclass with a method of its own is the user's
    if not home.startswith(("albumentations", "torchvision")):
        takes_the_image_alone = may_take_the_image_alone and _needs_only_the_image(
            getattr(function, "forward", function)
        )
        return Adapter(partial(_image_alone, function) if takes_the_image_alone else function)
    steps = list(_steps_within(function))
    stays = all(_moves_nothing(step) or type(step).__name__ in _RESIZE_THE_WHOLE_IMAGE for step in steps)
    moves_pixels = False if stays else None
    needs_8_bits = min(_NEED_8_BITS.intersection(type(step).__name__ for step in steps), default="")
    if home.startswith("albumentations"):
        return Adapter(_Albumentations(function), moves_pixels, needs_8_bits)
    if not home.startswith("torchvision.transforms.v2"):
        call = partial(_torchvision_v1, function, all(map(_moves_nothing, steps)))
        return Adapter(call, moves_pixels, f"{type(function).__name__} from torchvision's first generation")
    strangers = [one for one in getattr(function, "transforms", ()) if not hasattr(one, "forward")]
    if any(map(_needs_only_the_image, strangers)):
        raise TypeError("a function within a v2.Compose would not get the image. Make it a transform of its own")
    if strangers:  # they take (image, target), and so does the Compose
        return Adapter(function)
    return Adapter(
        partial(_torchvision_v2, function, any(map(_fills_masks_with_zero, steps))), moves_pixels, needs_8_bits
    )


def _steps_within(transform: Any) -> Iterator[Any]:
    """The single steps of a library's Compose, choice or other container."""
    if hasattr(transform, "transforms"):
        for inner in transform.transforms:
            yield from _steps_within(inner)
    else:
        yield transform


def _moves_nothing(step: Any) -> bool:
    is_image_only = any(base.__name__ == "ImageOnlyTransform" for base in type(step).__mro__)
    return is_image_only or type(step).__name__ in _MOVE_NOTHING


def _fills_masks_with_zero(step: Any) -> bool:
    """Whether the user has chosen that, where it can be told from the library's default. Other fills stay anyway."""
    if isinstance(fills := getattr(step, "fill", None), dict):
        return any(getattr(kind, "__name__", "") == "Mask" and fill == 0 for kind, fill in fills.items())
    return getattr(step, "fill_mask", None) == 0 and not hasattr(step, "border_mode")  # a dropout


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
    from prefetch.workers.transforms.movement import is_rearranged  # it needs OpenCV, as the settings do not

    before = image.copy() if _has_geometry(target) else None
    result = _pixels(function(image))
    if before is not None and result.shape[:2] != before.shape[:2]:
        problem = "changed its size"
    elif before is not None and result.dtype == before.dtype and is_rearranged(before, np.atleast_3d(result)):
        problem = "moved its pixels"
    else:
        return result, target
    raise UserCodeError(
        f"a function of the image alone has {problem}, which its objects and maps cannot follow. "
        "Take and return (image, target)"
    )


def _torchvision_v1(transform: Any, moves_nothing: bool, image: Array, target: Target) -> tuple[Array, Target]:
    from PIL import Image

    if _has_geometry(target) and not moves_nothing:
        raise UserCodeError(
            f"{type(transform).__name__} would leave objects and maps behind. Take it from torchvision.transforms.v2"
        )
    return _pixels(transform(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image))), target


class _Moved(NamedTuple):
    """What a library has made of a sample."""

    image: Array
    maps: dict[str, Array]
    coverage: Array | None
    rows: Array | None = None  # of the objects that are left
    boxes: Array | None = None
    masks: Array | None = None  # of the objects that are left
    points: Array | None = None  # from `_points`


def _coverage(image: Array, target: Target) -> Array | None:
    has_labels = "masks" in target or any(plane.kind == "labels" for plane in target.planes.values())
    return np.full(image.shape[:2], _COVERED, np.uint8) if has_labels else None


def _has_points(target: Target) -> bool:
    return any(name in target for name in _POINTS)


def _points(image: Array, target: Target) -> Array:
    """(k, 2): every keypoint and corner, and then a clockwise triangle, which shows whether the image was mirrored."""
    triangle = np.array([[0.4, 0.4], [0.6, 0.4], [0.6, 0.6]]) * image.shape[1::-1]
    points = [target[name][..., :2].reshape(-1, 2) for name in _POINTS if name in target]
    return np.concatenate([*points, triangle], dtype=np.float32)


def _moved_points(target: Target, points: Array, image: Array) -> dict[str, Array]:
    """The target's keypoints and corners, from what has become of `_points`."""
    if len(points) != len(_points(image, target)):
        raise UserCodeError("the transform has changed the number of keypoints, as reflecting the border does")
    moved = {}
    if "corners" in target:
        first = len(points) - 3 - 4 * len(target["corners"])
        moved["corners"], points = points[first:-3].reshape(-1, 4, 2), np.concatenate([points[:first], points[-3:]])
    return moved | ({"keypoints": _moved_keypoints(target, points, image)} if "keypoints" in target else {})


def _moved_keypoints(target: Target, points: Array, image: Array) -> Array:
    """Those that have left the image become invisible, and in a mirror left and right change places."""
    keypoints = target["keypoints"]
    canvas = np.array([0, 0, *image.shape[1::-1]])
    keypoints = keypoints_at(points[:-3].reshape(*keypoints.shape[:2], 2), keypoints[..., 2], canvas)
    if np.linalg.det(points[-2:] - points[-3]) < 0:
        assert target.objects is not None
        return flipped_keypoints(keypoints, target["labels"], target.objects.mirrors)
    return keypoints


def _finished(target: Target, moved: _Moved, keeps_zero_fill: bool) -> tuple[Array, dict[str, Any]]:
    """The libraries fill with 0, which is a class. Our fill is no object, and the label `ignore`."""
    result = dict(target)
    if moved.maps:
        result["maps"] = moved.maps
    for name, plane in target.planes.items():
        if plane.kind == "labels" and not keeps_zero_fill:
            moved.maps[name] = np.where(moved.coverage == 0, plane.fill, moved.maps[name])
    if moved.rows is not None:
        if moved.points is not None:
            result |= _moved_points(target, moved.points, moved.image)
        result |= {name: result[name][moved.rows] for name in (*_FOLLOW_THEIR_BOX, *_POINTS) if name in result}
        result["boxes"] = moved.boxes
        if moved.masks is not None:
            result["masks"] = moved.masks * (moved.coverage == _COVERED)
        del result["area"]  # it becomes that of the new box
    return moved.image, result


def _torchvision_v2(transform: Any, keeps_zero_fill: bool, image: Array, target: Target) -> tuple[Array, Any]:
    import torch
    from torchvision import tv_tensors

    def plane(values: Array) -> Any:
        return tv_tensors.Image(values.transpose(2, 0, 1)) if values.ndim == 3 else tv_tensors.Mask(values)

    given = {"image": plane(image), "maps": {name: plane(values) for name, values in target.get("maps", {}).items()}}
    if (coverage := _coverage(image, target)) is not None:
        given["coverage"] = plane(coverage)
    if "boxes" in target:
        given["boxes"] = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=image.shape[:2])
        given["labels"] = torch.arange(len(target["boxes"]))  # what is left of them tells which objects are
    if "masks" in target:
        given["masks"] = tv_tensors.Mask(target["masks"])
    if _has_points(target):
        given["points"] = tv_tensors.KeyPoints(_points(image, target), canvas_size=image.shape[:2])
    result = transform(given)
    maps = {name: _pixels(values) for name, values in result["maps"].items()}
    arrays = (
        result[key].numpy() if key in result else None for key in ("coverage", "labels", "boxes", "masks", "points")
    )
    return _finished(target, _Moved(_pixels(result["image"]), maps, *arrays), keeps_zero_fill)


class _Albumentations:
    def __init__(self, transform: Any) -> None:
        self._transform, self._pipelines = transform, dict[tuple[str, ...], Any]()
        self._keeps_zero_fill = any(map(_fills_masks_with_zero, _steps_within(transform)))

    def _pipeline(self, kinds: tuple[str, ...]) -> Any:
        """A Compose that takes our form of targets. It keeps the limits of the user's own `bbox_params`."""
        import albumentations as library

        transform_copy, options = copy.deepcopy(self._transform), {}  # a Compose changes the transforms that it holds
        is_compose = type(transform_copy) is library.Compose
        if "bboxes" in kinds:
            theirs = (
                vars(transform_copy.processors["bboxes"].params)
                if is_compose and "bboxes" in transform_copy.processors
                else {}
            )
            limits = {key: value for key, value in theirs.items() if key.startswith(("min_", "max_"))}
            options["bbox_params"] = library.BboxParams("pascal_voc", ["rows"], clip=True, **limits)
        if "keypoints" in kinds:
            options["keypoint_params"] = library.KeypointParams("xy", remove_invisible=False)
        more = {name: name.partition(":")[0] for name in kinds if ":" in name}
        steps, chance = (transform_copy.transforms, transform_copy.p) if is_compose else ([transform_copy], 1)
        return library.Compose(steps, p=chance, additional_targets=more, **options)

    def __call__(self, image: Array, target: Target) -> tuple[Array, Any]:
        maps, coverage = target.get("maps", {}), _coverage(image, target)
        keys = {name: f"{'image' if values.ndim == 3 else 'mask'}:map {name}" for name, values in maps.items()}
        keys |= dict.fromkeys([name for name, key in keys.items() if key.startswith("mask")][:1], "mask")
        given = {"image": image} | {key: maps[name] for name, key in keys.items()}
        if coverage is not None:
            given["mask:coverage"] = coverage
        if "boxes" in target:
            given |= {"bboxes": target["boxes"], "rows": np.arange(len(target["boxes"]))}
        if has_objects := len(target.get("boxes", ())):
            given |= {"masks": target["masks"]} if "masks" in target else {}
            given |= {"keypoints": _points(image, target)} if _has_points(target) else {}
        if (kinds := tuple(given)) not in self._pipelines:
            self._pipelines[kinds] = self._pipeline(kinds)
        state = random.getstate()
        self._pipelines[kinds].set_random_seed(random.getrandbits(32))
        random.setstate(state)  # or a cache would take every step for a random one
        result = self._pipelines[kinds](**given)
        moved = _Moved(
            _pixels(result["image"]), {name: result[key] for name, key in keys.items()}, result.get("mask:coverage")
        )
        if has_objects:
            rows = np.asarray(result["rows"], np.int64)
            moved = moved._replace(
                rows=rows,
                boxes=result["bboxes"],
                masks=np.asarray(result["masks"])[rows] if "masks" in result else None,
                points=np.asarray(result["keypoints"]) if "keypoints" in result else None,
            )
        return _finished(target, moved, self._keeps_zero_fill)
