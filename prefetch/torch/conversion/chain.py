"""Reads a chain of the libraries' transforms, and decides what becomes of each step.

    uint8 steps: ours, or the user's code in their place | to float, normalise, erase: our output | the rest: the user's

It follows one real sample through the chain, to see in which form each step gets its image.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from prefetch.system.arrays import Array
from prefetch.torch.conversion.steps import Form, library_of, translated

_ONLY_CHANGE_THE_FORM = (
    "ToImage",
    "PILToTensor",
    "MaybePILToTensor",
    "ToPILImage",
    "ToPureTensor",
    "ToTensorV2",
    "ToNumpy",
)
_RESAMPLING = ("resize", "random_resized_crop", "affine")
# It moves no pixel. Without it our steps would join into one, whose result is sharper than the library's.
_KEEP_APART = {"type": "affine", "interpolation": "nearest"}
_REMARKS = {
    "ColorJitter": ", in a fixed order, and any fill keeps its colour",
    "RandomPhotometricDistort": ", in a fixed order, and any fill keeps its colour",
    "RandomErasing": ", with the ratio as width to height",
}


def form_of(image: Any) -> Form | None:
    """None unless it is a uint8 picture."""
    if isinstance(image, Image.Image):
        return "pillow" if image.mode in ("RGB", "L") else None
    if isinstance(image, torch.Tensor):
        return "tensor" if image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3) else None
    is_array = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,))
    return "array" if is_array and image.ndim > 1 else None


def pixels_of(image: Any) -> Array:
    """(H, W, C) of any form."""
    return np.atleast_3d(np.asarray(image.movedim(0, -1) if isinstance(image, torch.Tensor) else image))


def like(example: Any, pixels: Array) -> Any:
    """(H, W, C) in the type of `example`. An array of grey has a channel axis only if that has."""
    if isinstance(example, torch.Tensor):
        return torch.from_numpy(pixels).movedim(-1, 0).as_subclass(type(example))
    flat = pixels[..., 0] if pixels.shape[2] == 1 and np.ndim(example) == 2 else pixels
    return Image.fromarray(flat) if isinstance(example, Image.Image) else flat


def called(step: Any, image: Any) -> Any:
    if not any(cls.__module__.startswith("albumentations.") for cls in type(step).__mro__):
        return step(image)
    step.set_random_seed(random.getrandbits(32))
    return step(image=np.asarray(image))["image"]


def _in_its_place(step: Any, example: Any, image: Array, target: dict[str, Any]) -> tuple[Array, dict[str, Any]]:
    is_grey = pixels_of(example).shape[2] == 1 and (image == image[..., :1]).all()  # it may have been so by chance
    image = image[..., :1] if is_grey else np.ascontiguousarray(np.broadcast_to(image, (*image.shape[:2], 3)))
    return pixels_of(called(step, like(example, image))), target


def _within(step: Any, image: Any) -> Any:
    """The Albumentations pipeline that a function merely calls, as `lambda x: aug(image=np.array(x))["image"]` does."""
    cells = [cell.cell_contents for cell in getattr(step, "__closure__", None) or ()]
    names = getattr(getattr(step, "__code__", None), "co_names", ())
    held = [*cells, *(step.__globals__.get(name) for name in names), *getattr(step, "__dict__", {}).values()]
    found = [one for one in held if library_of(one) == "albumentations" and type(one).__name__ == "Compose"]
    if len(found) != 1 or form_of(image) != "pillow":
        return None
    pipeline, earlier_seed = found[0], found[0].seed

    def agrees(seed: int) -> bool:
        pipeline.set_random_seed(seed)
        theirs = step(image)
        pipeline.set_random_seed(seed)
        direct = pipeline(image=np.array(image))["image"]
        return type(theirs) is type(direct) and np.array_equal(theirs, direct)

    is_equal = all(map(agrees, range(16)))
    pipeline.set_random_seed(earlier_seed)
    return pipeline if is_equal else None


def _dtypes(target: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "dtype", None) for name, value in target.items()}


def _holds(entries: list[Any], *types: str) -> bool:
    return any(
        entry["type"] in types or any(_holds(choice, *types) for choice in entry.get("choices", ()))
        for entry in entries
        if isinstance(entry, dict)
    )


def _flattened(step: Any) -> Iterator[Any]:
    is_compose = library_of(step) and type(step).__name__ == "Compose" and getattr(step, "p", 1) == 1
    for inner in step.transforms if is_compose else () if step is None else [step]:
        yield from _flattened(inner) if is_compose else [inner]


@dataclass
class Translation:
    """What a chain of a library's transforms becomes: our transforms, our output, and the steps that remain."""

    transforms: list[Any] = field(default_factory=list)  # config entries
    output: dict[str, Any] = field(default_factory=lambda: {"dtype": "uint8"})
    rest: list[Any] = field(default_factory=list)  # run on each finished sample
    example: Any = None  # the sample's image as `rest` gets it
    target: Any = None  # and its target, if the chain takes one
    report: list[tuple[str, str]] = field(default_factory=list)
    user_steps: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, transform: Any, image: Any, target: Any = None) -> "Translation":
        translation, steps = cls(example=image, target=target), list(_flattened(transform))
        while steps:
            step = steps.pop(0)
            name = getattr(step, "__name__", type(step).__name__)
            if not library_of(step) and target is None and (inner := _within(step, translation.example)):
                translation.report.append((name, "seen to do nothing but call this Albumentations pipeline:"))
                steps[:0] = _flattened(inner)
            elif translation.rest or not translation._takes(step, name):
                translation.rest.append(step)
                translation.user_steps.append(name)
                translation.report.append((name, "your own code, on each finished sample"))
        translation._finish()
        return translation

    def _takes(self, step: Any, name: str) -> bool:
        before = self.example
        if library_of(step) == "albumentations" and isinstance(before, Image.Image):
            before = np.asarray(before)
        after, target = (called(step, before), None) if self.target is None else step(before, self.target)
        form, known = form_of(before), name if library_of(step) else ""
        if target is not None and _dtypes(target) != _dtypes(self.target):
            return False
        entries = translated(step, form) if form and form_of(after) else None
        if entries is not None:
            if _holds(entries, *_RESAMPLING) and _holds(self.transforms, *_RESAMPLING, "pad"):
                self.transforms.append(dict(_KEEP_APART))
            self.transforms += entries
            outcome = (", ".join(entry["type"] for entry in entries) or "not needed") + _REMARKS.get(known, "")
        elif known in _ONLY_CHANGE_THE_FORM and (form is None) == (form_of(after) is None):
            outcome = "not needed"
        elif not (outcome := self._as_output(step, known, before, after)):
            if not (form and form_of(after)) or self.target is not None:
                return False
            self.transforms.append(partial(_in_its_place, step, before))
            self.user_steps.append(name)
            outcome = "your own code, in its place"
        self.example, self.target = after, target
        self.report.append((name, outcome))
        return True

    def _as_output(self, step: Any, name: str, before: Any, after: Any) -> str:
        is_float = getattr(after, "dtype", None) in (torch.float32, np.float32)
        if (
            form_of(before)
            and is_float
            and (name in ("ToTensor", "MaybeToTensor", "ConvertImageDtype") or (name == "ToDtype" and step.scale))
        ):
            self.output = {"normalize": {"mean": 0.0, "std": 1.0}}
            return "output, from 0 to 1"
        is_albumentations = library_of(step) == "albumentations"
        is_plain = form_of(before) if is_albumentations else self.output == {"normalize": {"mean": 0.0, "std": 1.0}}
        has_holes = any(isinstance(entry, dict) and entry["type"] == "erase" for entry in self.transforms)
        if name == "Normalize" and is_float and is_plain and not has_holes and abs(np.asarray(step.mean)).max() <= 1:
            if is_albumentations and (step.normalization, step.max_pixel_value, step.p) != ("standard", 255, 1):
                return ""
            self.output = {"normalize": {"mean": np.ravel(step.mean).tolist(), "std": np.ravel(step.std).tolist()}}
            return "output.normalize"
        if name == "RandomErasing" and is_float and (entry := _erasing(step)):
            self.transforms.append(entry)
            return "erase" + _REMARKS[name]
        return ""

    def _finish(self) -> None:
        is_grey = pixels_of(self.example).shape[2] == 1
        self.output |= {"channels": "gray" if is_grey else "RGB"}
        self.output |= {"layout": "CHW" if isinstance(self.example, torch.Tensor) else "HWC"}


def _erasing(step: Any) -> dict[str, Any] | None:
    if library_of(step) == "timm":
        is_known = step.mode in ("", "const") and step.min_count == step.max_count == 1
        chance, scale, ratio = step.probability, (step.min_area, step.max_area), np.exp(step.log_aspect_ratio)
    else:
        is_known = not isinstance(step.value, str) and step.value is not None and not np.any(step.value)
        chance, scale, ratio = step.p, step.scale, step.ratio
    ratios = [float(1 / ratio[1]), float(1 / ratio[0])]
    return {"type": "erase", "chance": chance, "scale": list(scale), "ratio": ratios} if is_known else None
