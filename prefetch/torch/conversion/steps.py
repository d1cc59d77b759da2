"""The libraries' transforms that have an equal among ours. Each is known by its exact class, so no subclass is.

A function here gives our transforms for one step, or raises NoEqualError. An argument of the step that the function has
not looked at must have its default, so one that a later release of the library adds is never ignored.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from prefetch import transforms as ours
from prefetch.torch.conversion.library_transforms import (
    UNCHANGED,
    CropWithin,
    Holes,
    Jitter,
    Recolour,
    Transpose,
    WholePixelAffine,
    need,
)
from prefetch.workers.transforms.base import BuiltInTransform

Kind = Literal["pillow", "tensor", "array"]  # in which a step gets its image
Ours = list[BuiltInTransform]
Table = dict[str, Callable[[Any, Kind], Ours]]

_PILLOW_KERNELS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_OPENCV_KERNELS: dict[int, Any] = {1: "linear", 6: "nearest"}  # its plain nearest does not take the centre's pixel
_WITHOUT_EFFECT = {"inplace", "mask_interpolation", "fill_mask", "rotate_method", "device"}  # on an image's pixels


class Watched:
    """A step, with a note of each attribute that was read."""

    def __init__(self, step: Any) -> None:
        self.step, self._read = step, set(_WITHOUT_EFFECT)

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self.step, name)

    def note(self, *names: str) -> None:
        """These arguments have been dealt with in another way."""
        self._read.update(names)

    def require_other_defaults(self) -> None:
        need(not vars(self.step).get("_forward_hooks") and "forward" not in vars(self.step))
        for name, default in _defaults(type(self.step)).items():  # type: ignore[arg-type]
            need(name in self._read or np.array_equal(getattr(self.step, name, default), default))


@cache
def _defaults(step_class: type) -> dict[str, Any]:
    parameters = inspect.signature(step_class).parameters.items()
    return {name: parameter.default for name, parameter in parameters if parameter.default is not parameter.empty}


def library_of(step: Any) -> str:
    home = type(step).__module__.partition(".")[0]
    return home if home in _TABLES else ""


def translated(step: Any, kind: Kind, more: Table | None = None) -> Ours:
    """Raises, with any exception, if we cannot do what the step does. `more` has further steps of torchvision."""
    watched = Watched(step)
    transforms = (_TABLES[library_of(step)] | (more or {}))[type(step).__name__](watched, kind)
    chance = watched.p if library_of(step) == "albumentations" else 1
    watched.require_other_defaults()
    return _by_chance(transforms, chance)


def _by_chance(transforms: Ours, chance: float) -> Ours:
    if chance == 1 or not transforms:
        return transforms
    if len(transforms) == 1 and transforms[0].chance == 1:
        return [replace(transforms[0], chance=chance)]
    return [ours.OneOf([transforms], chance=chance)]


def _kernel(mode: Any) -> str:
    return _PILLOW_KERNELS[int(mode)] if isinstance(mode, int) else str(getattr(mode, "value", mode))


def _resampling(step: Any, kind: Kind) -> Any:
    """Nearest is left to the library: it is fast there, and what it resizes is often a mask that has to be exact."""
    is_filtered = getattr(step, "antialias", True) or kind == "pillow"
    kernels = {"bilinear": "antialias", "bicubic": "cubic"} if is_filtered else {"bilinear": "linear"}
    return kernels[_kernel(step.interpolation)]


def _warping(mode: Any) -> Any:
    return {"nearest": "nearest", "nearest-exact": "nearest", "bilinear": "linear", "bicubic": "cubic"}[_kernel(mode)]


def _colour(fill: Any) -> Any:
    if isinstance(fill, dict):  # by the type of input
        need(not any(np.any(value) for kind, value in fill.items() if "Mask" in str(kind)))
        fills = [value for kind, value in fill.items() if "Image" in str(kind) or kind == "others"]
        need(fills and all(one == fills[0] for one in fills) and ("others" in fill or not np.any(fills[0])))
        fill = fills[0]
    levels = np.ravel(fill or 0)
    need(len(levels) in (1, 3) and (levels == levels.astype(np.uint8)).all())
    return int(levels[0]) if len(set(levels.tolist())) == 1 else tuple(levels.astype(int).tolist())


def _grey(fill: Any) -> int:
    need(isinstance(level := _colour(fill), int))
    return int(level)


def _pair(values: Any) -> Any:
    first, second = np.ravel(values).tolist()
    return first, second


def _resize(step: Any, kind: Kind) -> Ours:
    size = np.ravel(step.size).tolist()
    sizes = {"size": tuple(size)} if len(size) == 2 else {"short_edge": int(size[0])}
    need(not step.max_size or step.max_size > size[0])
    kernel = _resampling(step, kind)
    return [ours.Resize(**sizes, max_size=step.max_size, interpolation=kernel, rounding="torchvision")]


def _resized_crop(step: Any, kind: Kind) -> Ours:
    def crop(kernel: Any) -> Ours:
        return [ours.RandomResizedCrop(_pair(step.size), _pair(step.scale), _pair(step.ratio), kernel)]

    if isinstance(step.interpolation, tuple | list):  # timm's `random`
        return [ours.OneOf([crop("antialias"), crop("cubic")])]
    return crop(_OPENCV_KERNELS[step.interpolation] if kind == "array" else _resampling(step, kind))


def _crop(step: Any, kind: Kind) -> Ours:
    (padding,) = set(np.ravel(step.padding or 0).tolist())
    need(padding >= 0)
    crop = ours.RandomCrop(_pair(step.size), padding, _grey(step.fill))
    return [crop if step.pad_if_needed else CropWithin(crop)]


def _pad(step: Any, kind: Kind) -> Ours:
    sides = np.ravel(step.padding).tolist()
    need(min(sides) >= 0)
    return [ours.Pad(sides[0] if len(sides) == 1 else tuple(sides), fill=_grey(step.fill))]


def _ranges(step: Any) -> dict[str, Any]:
    return {name: _pair(getattr(step, name) or (middle, middle)) for name, middle in UNCHANGED.items()}


def _jitter(step: Any, kind: Kind) -> Ours:
    return [Jitter(tuple(_ranges(step).values()))]


def _distort(step: Any, kind: Kind) -> Ours:
    """The contrast changes either before the saturation and the hue, or after them."""
    brightness, contrast, saturation, hue = (
        Jitter(tuple(bounds if name == one else (middle, middle) for one, middle in UNCHANGED.items()), chance=step.p)
        for name, bounds in _ranges(step).items()
    )
    either = ours.OneOf([[contrast, saturation, hue], [saturation, hue, contrast]])
    return [brightness, either, ours.ShuffleChannels(chance=step.p)]


def _affine(step: Any, kind: Kind) -> Ours:
    low, high = step.degrees
    degrees = (low, high) if type(step.step).__name__ == "RandomRotation" else (-high, -low)  # the other is clockwise
    scale = _pair(getattr(step, "scale", None) or (1, 1))
    plain = ours.Affine(degrees, scale=scale, fill=_colour(step.fill), interpolation=_warping(step.interpolation))
    across, down = getattr(step, "translate", None) or (0, 0)
    return [WholePixelAffine(plain, ((-across, across), (-down, down))) if across or down else plain]


def _trivial(step: Any, kind: Kind) -> Ours:
    return [ours.TrivialAugment(_warping(step.interpolation), _colour(step.fill))]


def _policy(step: Any, kind: Kind) -> Ours:
    kernel, fill = _warping(step.interpolation), _colour(step.fill)
    return [ours.RandAugment(step.num_ops, step.magnitude, interpolation=kernel, fill=fill)]


def _timms_policy(step: Any, kind: Kind) -> Ours:
    from timm.data.auto_augment import _RAND_INCREASING_TRANSFORMS

    first = step.ops[0]
    need([op.name for op in step.ops] == _RAND_INCREASING_TRANSFORMS)
    need(
        {(op.prob, op.magnitude, op.magnitude_std) for op in step.ops} == {(0.5, first.magnitude, first.magnitude_std)}
    )
    need(first.magnitude <= 10 and first.magnitude_std <= 30 and first.magnitude_max in (None, 10))
    need(first.hparams.get("translate_pct", 0.45) == 0.45)
    settings = step.num_layers, first.magnitude, "timm", first.magnitude_std
    fill, modes = _colour(first.kwargs["fillcolor"]), np.ravel(first.kwargs["resample"]).tolist()
    choices: list[Ours] = [[ours.RandAugment(*settings, _warping(mode), fill)] for mode in modes]  # type: ignore[arg-type]
    return choices[0] if len(choices) == 1 else [ours.OneOf(choices)]


def _blur(step: Any, kind: Kind) -> Ours:
    (kernel,) = set(step.kernel_size)
    return [ours.Blur(_pair(step.sigma), kernel)]


def _solarize(step: Any, kind: Kind) -> Ours:
    need(0 <= step.threshold <= 255)
    return _by_chance([ours.Solarize(int(np.ceil(step.threshold)))], step.p)


def _grayscale(step: Any, kind: Kind) -> Ours:
    step.note("num_output_channels")  # the translation follows it
    return [ours.Grayscale()]


def _all_of(steps: Any, kind: Kind) -> Ours:
    need(all(getattr(step, "num_output_channels", 3) == 3 for step in steps))  # by chance, the form would vary
    return [transform for step in steps for transform in translated(step, kind)]


def _choice(step: Any, kind: Kind) -> Ours:
    weights = getattr(step, "transforms_ps", None) or step.p or [1] * len(step.transforms)
    need(min(weights) > 0)
    steps = list(map(copy.copy, step.transforms))
    for one in steps if kind == "array" else ():  # Albumentations takes their chances for their weights
        one.p = 1
    return [ours.OneOf([_all_of([one], kind) for one in steps], tuple(weights))]


def _zoom_out(step: Any, kind: Kind) -> Ours:
    return _by_chance([ours.ZoomOut(_pair(step.side_range), _grey(step.fill))], step.p)


_TORCHVISION: Table = {
    "Resize": _resize,
    "CenterCrop": lambda step, kind: [ours.CenterCrop(_pair(step.size))],
    "RandomCrop": _crop,
    "RandomResizedCrop": _resized_crop,
    "RandomHorizontalFlip": lambda step, kind: [ours.Flip(step.p)],
    "RandomVerticalFlip": lambda step, kind: [ours.Flip(0, step.p)],
    "Pad": _pad,
    "RandomRotation": _affine,
    "RandomAffine": _affine,
    "ColorJitter": _jitter,
    "RandomPhotometricDistort": _distort,
    "RandomGrayscale": lambda step, kind: _by_chance([ours.Grayscale()], step.p),
    "Grayscale": _grayscale,
    "GaussianBlur": _blur,
    "RandomSolarize": _solarize,
    "RandAugment": _policy,
    "TrivialAugmentWide": _trivial,
    "RandomZoomOut": _zoom_out,
    "RandomApply": lambda step, kind: _by_chance(_all_of(step.transforms, kind), step.p),
    "RandomChoice": _choice,
    "Compose": lambda step, kind: _all_of(step.transforms, kind),
}


def _albumentations_resize(step: Any, kind: Kind) -> Ours:
    return [ours.Resize(size=(step.height, step.width), interpolation=_OPENCV_KERNELS[step.interpolation])]


def _smallest(step: Any, kind: Kind) -> Ours:
    edges = tuple(map(int, np.ravel(step.max_size)))
    return [ours.Resize(edges, interpolation=_OPENCV_KERNELS[step.interpolation])]


def _pad_if_needed(step: Any, kind: Kind) -> Ours:
    need(step.border_mode == 0)
    return [ours.Pad(size=(int(step.min_height), int(step.min_width)), fill=_grey(step.fill))]


def _warp(step: Any, degrees: Any, scale: Any = (1, 1)) -> ours.Affine:
    need(step.border_mode == 0)
    kernel = _OPENCV_KERNELS[step.interpolation]
    return ours.Affine(_pair(degrees), scale=_pair(scale), fill=_colour(step.fill), interpolation=kernel)


def _shift_scale_rotate(step: Any, kind: Kind) -> Ours:
    step.note("shift_limit", "shift_limit_x", "shift_limit_y", "scale_limit", "rotate_limit")  # kept in other forms
    need(step.scale["x"] == step.scale["y"] and not step.keep_ratio)
    translate = _pair(step.translate_percent["x"]), _pair(step.translate_percent["y"])
    return [WholePixelAffine(_warp(step, step.rotate, step.scale["x"]), translate, as_albumentations=True)]


def _brightness_contrast(step: Any, kind: Kind) -> Ours:
    gains, offsets = _pair(np.add(step.contrast_limit, 1)), _pair(np.multiply(step.brightness_limit, 255))
    return [Recolour((gains, offsets), "linear")]


def _shift_hsv(step: Any, kind: Kind) -> Ours:
    return [
        Recolour(tuple(map(_pair, (step.hue_shift_limit, step.sat_shift_limit, step.val_shift_limit))), "shift_hsv")
    ]


def _dropout(step: Any, kind: Kind) -> Ours:
    need(step.fill_mask is None)  # or it changes a mask too
    ranges = _pair(step.hole_width_range), _pair(step.hole_height_range)
    return [Holes(ranges, _pair(step.num_holes_range), tuple(np.resize(_colour(step.fill), 3).tolist()))]


_ALBUMENTATIONS: Table = {
    "Resize": _albumentations_resize,
    "CenterCrop": lambda step, kind: [CropWithin(ours.CenterCrop((step.height, step.width), rounding="down"))],
    "RandomCrop": lambda step, kind: [CropWithin(ours.RandomCrop((step.height, step.width)))],
    "SmallestMaxSize": _smallest,
    "RandomResizedCrop": _resized_crop,
    "HorizontalFlip": lambda step, kind: [ours.Flip(1)],
    "VerticalFlip": lambda step, kind: [ours.Flip(0, 1)],
    "Transpose": lambda step, kind: [Transpose()],
    "RandomRotate90": lambda step, kind: [ours.Rotate90()],
    "Rotate": lambda step, kind: [_warp(step, step.limit)],
    "ShiftScaleRotate": _shift_scale_rotate,
    "PadIfNeeded": _pad_if_needed,
    "ColorJitter": _jitter,
    "RandomBrightnessContrast": _brightness_contrast,
    "HueSaturationValue": _shift_hsv,
    "CoarseDropout": _dropout,
    "ToGray": lambda step, kind: [ours.Grayscale()],
    "NoOp": lambda step, kind: [],
    "OneOf": _choice,
    "Compose": lambda step, kind: _all_of(step.transforms, kind),
}
_TABLES: dict[str, Table] = {
    "torchvision": _TORCHVISION,
    "timm": {"RandomResizedCropAndInterpolation": _resized_crop, "RandAugment": _timms_policy},
    "albumentations": _ALBUMENTATIONS,
}
