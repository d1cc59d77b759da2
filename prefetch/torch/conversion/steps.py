"""The libraries' transforms that have an equal among ours. Each is known by its exact class, so no subclass is.

A function here gives our transforms as config entries, or None if these arguments have no equal.
"""

import copy
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

Form = Literal["pillow", "tensor", "array"]  # in which a step gets its uint8 image
Entries = list[dict[str, Any]]
Translation = Callable[[Any, Form], Entries | None]

_PILLOW_KERNELS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_OPENCV_KERNELS = {1: "linear", 6: "nearest"}  # its plain nearest does not take the pixel under the centre


def library_of(step: Any) -> str:
    home = type(step).__module__
    return next((name for name in ("torchvision", "timm", "albumentations") if home.startswith(f"{name}.")), "")


def translated(step: Any, form: Form) -> Entries | None:
    table = {"torchvision": _TORCHVISION, "timm": _TIMM, "albumentations": _ALBUMENTATIONS}.get(library_of(step), {})
    try:
        entries = table[type(step).__name__](step, form)
    except (KeyError, _NoEqualError):
        return None
    if entries and library_of(step) == "albumentations" and step.p < 1:
        return by_chance(entries, step.p)
    return entries


def by_chance(entries: Entries, chance: float) -> Entries:
    if chance == 1 or not entries:
        return entries
    if len(entries) == 1 and "chance" not in entries[0]:
        return [entries[0] | {"chance": chance}]
    return [{"type": "one_of", "choices": [entries], "chance": chance}]


class _NoEqualError(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _NoEqualError


def _kernel(mode: Any) -> str:
    return _PILLOW_KERNELS[int(mode)] if isinstance(mode, int) else str(getattr(mode, "value", mode))


def _resampling(step: Any, form: Form) -> str:
    is_filtered = form == "pillow" or getattr(step, "antialias", True)
    kernel = _kernel(step.interpolation)
    _need(not (kernel == "nearest" and form != "pillow") and not (kernel == "bicubic" and not is_filtered))
    linear = "antialias" if is_filtered else "linear"
    return {"bilinear": linear, "bicubic": "cubic", "nearest": "nearest", "nearest-exact": "nearest"}[kernel]


def _warping(mode: Any) -> str:
    return {"nearest": "nearest", "nearest-exact": "nearest", "bilinear": "linear", "bicubic": "cubic"}[_kernel(mode)]


def _colour(fill: Any) -> Any:
    if isinstance(fill, dict):  # by the type of input
        _need(not any(np.any(value) for kind, value in fill.items() if "Mask" in str(kind)))
        fill = next((value for kind, value in fill.items() if "Image" in str(kind)), fill.get("others"))
    levels = np.ravel(fill or 0)
    _need(len(levels) in (1, 3) and (levels == levels.astype(np.uint8)).all())
    return int(levels[0]) if len(set(levels.tolist())) == 1 else levels.astype(int).tolist()


def _grey(fill: Any) -> int:
    _need(isinstance(level := _colour(fill), int))
    return int(level)


def _resize(step: Any, form: Form) -> Entries:
    size, entry = (
        np.ravel(step.size).tolist(),
        {"type": "resize", "interpolation": _resampling(step, form), "rounding": "torchvision"},
    )
    _need(size != [None])
    limit = {"max_size": step.max_size} if step.max_size else {}
    return [entry | ({"size": size} if len(size) == 2 else {"short_edge": size[0], **limit})]


def _resized_crop(step: Any, form: Form) -> Entries:
    def crop(kernel: str) -> Entries:
        ranges = {"scale": list(step.scale), "ratio": list(step.ratio)}
        return [{"type": "random_resized_crop", "size": list(step.size), **ranges, "interpolation": kernel}]

    if isinstance(step.interpolation, tuple | list):  # timm's `random`
        return [{"type": "one_of", "choices": [crop("antialias"), crop("cubic")]}]
    return crop(_OPENCV_KERNELS[step.interpolation] if form == "array" else _resampling(step, form))


def _crop(step: Any, form: Form) -> Entries:
    sides = np.ravel(step.padding or 0).tolist()
    _need(step.padding_mode == "constant" and len(set(sides)) == 1)
    return [{"type": "random_crop", "size": list(step.size), "padding": sides[0], "fill": _grey(step.fill)}]


def _pad(step: Any, form: Form) -> Entries:
    sides = np.ravel(step.padding).tolist()
    _need(step.padding_mode == "constant" and min(sides) >= 0)
    return [{"type": "pad", "padding": sides[0] if len(sides) == 1 else sides, "fill": _grey(step.fill)}]


def _strength(bounds: Any, middle: float) -> float:
    low, high = bounds or (middle, middle)
    _need(np.isclose(low, max(2 * middle - high, 0) if middle else -high))
    return round(float(high - middle), 9)


def _strengths(step: Any) -> dict[str, float]:
    return {
        name: _strength(getattr(step, name), name != "hue") for name in ("brightness", "contrast", "saturation", "hue")
    }


def _jitter(step: Any, form: Form) -> Entries:
    return [{"type": "color_jitter", **{name: value for name, value in _strengths(step).items() if value}}]


def _distort(step: Any, form: Form) -> Entries:
    jitters = [{"type": "color_jitter", name: value, "chance": step.p} for name, value in _strengths(step).items()]
    return [*jitters, {"type": "shuffle_channels", "chance": step.p}]


def _affine(step: Any, form: Form) -> Entries:
    across, down = getattr(step, "translate", None) or (0, 0)
    _need(
        not step.center and not getattr(step, "expand", False) and not getattr(step, "shear", None) and across == down
    )
    low, high = step.degrees
    degrees = [low, high] if type(step).__name__ == "RandomRotation" else [-high, -low]  # the other rotates clockwise
    ranges = {"degrees": degrees, "translate": across, "scale": list(getattr(step, "scale", None) or (1, 1))}
    return [{"type": "affine", **ranges, "fill": _colour(step.fill), "interpolation": _warping(step.interpolation)}]


def _policy(step: Any, form: Form) -> Entries:
    _need(step.num_magnitude_bins == 31)
    entry = {"type": "trivial_augment", "interpolation": _warping(step.interpolation), "fill": _colour(step.fill)}
    return [
        entry
        | (
            {"type": "rand_augment", "ops": step.num_ops, "magnitude": step.magnitude}
            if hasattr(step, "num_ops")
            else {}
        )
    ]


def _timms_policy(step: Any, form: Form) -> Entries:
    from timm.data.auto_augment import _RAND_INCREASING_TRANSFORMS

    first = step.ops[0]
    _need([op.name for op in step.ops] == _RAND_INCREASING_TRANSFORMS and step.choice_weights is None)
    _need(
        all(
            op.prob == 0.5 and (op.magnitude, op.magnitude_std) == (first.magnitude, first.magnitude_std)
            for op in step.ops
        )
    )
    _need(first.magnitude <= 10 and first.magnitude_std <= 30 and first.magnitude_max in (None, 10))
    _need(first.hparams.get("translate_pct", 0.45) == 0.45)
    entry = {"type": "rand_augment", "style": "timm", "ops": step.num_layers, "magnitude": first.magnitude}
    entry |= {"magnitude_std": first.magnitude_std, "fill": _colour(first.kwargs["fillcolor"])}
    kernels = [[entry | {"interpolation": _warping(int(mode))}] for mode in np.ravel(first.kwargs["resample"])]
    return kernels[0] if len(kernels) == 1 else [{"type": "one_of", "choices": kernels}]


def _blur(step: Any, form: Form) -> Entries:
    _need(len(set(step.kernel_size)) == 1)
    return [{"type": "blur", "sigma": list(step.sigma), "kernel": step.kernel_size[0]}]


def _solarize(step: Any, form: Form) -> Entries:
    _need(0 <= step.threshold <= 255)
    return by_chance([{"type": "solarize", "threshold": int(np.ceil(step.threshold))}], step.p)


def _iou_crop(step: Any, form: Form) -> Entries:
    _need(list(step.options) == [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1] and step.trials == 40)
    return [
        {
            "type": "iou_crop",
            "scale": [step.min_scale, step.max_scale],
            "ratio": [step.min_aspect_ratio, step.max_aspect_ratio],
        }
    ]


def _sanitize(step: Any, form: Form) -> Entries:
    _need(step.labels_getter == "default")
    return [
        {"type": "filter_boxes", "min_size": max(step.min_size - 1e-4, 0), "min_area": max(step.min_area - 1e-4, 0)}
    ]


def _all_of(steps: Any, form: Form) -> Entries:
    parts = [translated(step, form) for step in steps]
    _need(None not in parts)
    return [entry for part in parts for entry in part or ()]


def _choice(step: Any, form: Form) -> Entries:
    weights = getattr(step, "transforms_ps", None) or step.p or [1] * len(step.transforms)
    _need(min(weights) > 0)
    steps = list(map(copy.copy, step.transforms))
    for one in steps if form == "array" else ():  # Albumentations takes their chances for their weights
        one.p = 1
    choices = [_all_of([one], form) for one in steps]
    return [{"type": "one_of", "choices": choices, "weights": list(weights)}]


_TORCHVISION: dict[str, Translation] = {
    "Resize": _resize,
    "CenterCrop": lambda step, form: [{"type": "center_crop", "size": list(step.size)}],
    "RandomCrop": _crop,
    "RandomResizedCrop": _resized_crop,
    "RandomHorizontalFlip": lambda step, form: [{"type": "flip", "horizontal": step.p}],
    "RandomVerticalFlip": lambda step, form: [{"type": "flip", "horizontal": 0, "vertical": step.p}],
    "Pad": _pad,
    "RandomRotation": _affine,
    "RandomAffine": _affine,
    "ColorJitter": _jitter,
    "RandomPhotometricDistort": _distort,
    "RandomGrayscale": lambda step, form: by_chance([{"type": "grayscale"}], step.p),
    "Grayscale": lambda step, form: [{"type": "grayscale"}],
    "GaussianBlur": _blur,
    "RandomSolarize": _solarize,
    "RandAugment": _policy,
    "TrivialAugmentWide": _policy,
    "RandomZoomOut": lambda step, form: by_chance(
        [{"type": "zoom_out", "scale": list(step.side_range), "fill": _grey(step.fill)}], step.p
    ),
    "RandomIoUCrop": _iou_crop,
    "SanitizeBoundingBoxes": _sanitize,
    "ClampBoundingBoxes": lambda step, form: [],
    "RandomApply": lambda step, form: by_chance(_all_of(step.transforms, form), step.p),
    "RandomChoice": _choice,
    "Compose": lambda step, form: _all_of(step.transforms, form),
}
_TIMM: dict[str, Translation] = {"RandomResizedCropAndInterpolation": _resized_crop, "RandAugment": _timms_policy}


def _sized(kind: str, **settings: str) -> Translation:
    def entries(step: Any, form: Form) -> Entries:
        _need(not getattr(step, "pad_if_needed", False) and not getattr(step, "area_for_downscale", None))
        kernel = {"interpolation": _OPENCV_KERNELS[step.interpolation]} if kind == "resize" else {}
        return [{"type": kind, "size": [step.height, step.width], **kernel, **settings}]

    return entries


def _smallest(step: Any, form: Form) -> Entries:
    _need(step.max_size and not getattr(step, "area_for_downscale", None))
    return [
        {
            "type": "resize",
            "short_edge": np.ravel(step.max_size).tolist(),
            "interpolation": _OPENCV_KERNELS[step.interpolation],
        }
    ]


def _pad_if_needed(step: Any, form: Form) -> Entries:
    _need(step.border_mode == 0 and step.position == "center" and step.min_height and step.min_width)
    return [{"type": "pad", "size": [step.min_height, step.min_width], "fill": _grey(step.fill)}]


def _rotate(step: Any, form: Form) -> Entries:
    _need(step.border_mode == 0 and not step.crop_border)
    return [
        {
            "type": "affine",
            "degrees": list(step.limit),
            "fill": _colour(step.fill),
            "interpolation": _OPENCV_KERNELS[step.interpolation],
        }
    ]


_ALBUMENTATIONS: dict[str, Translation] = {
    "Resize": _sized("resize"),
    "CenterCrop": _sized("center_crop", rounding="down"),
    "RandomCrop": _sized("random_crop"),
    "SmallestMaxSize": _smallest,
    "RandomResizedCrop": _resized_crop,
    "HorizontalFlip": lambda step, form: [{"type": "flip", "horizontal": 1}],
    "VerticalFlip": lambda step, form: [{"type": "flip", "horizontal": 0, "vertical": 1}],
    "RandomRotate90": lambda step, form: [{"type": "rotate90"}],
    "Rotate": _rotate,
    "PadIfNeeded": _pad_if_needed,
    "ColorJitter": _jitter,
    "ToGray": lambda step, form: [{"type": "grayscale"}] if step.method == "weighted_average" else None,
    "NoOp": lambda step, form: [],
    "OneOf": _choice,
    "Compose": lambda step, form: _all_of(step.transforms, form),
}
