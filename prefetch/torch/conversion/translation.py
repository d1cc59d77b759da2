"""A translation: the longest run of a library's steps that we can do, as our transforms and our output.

    uint8 steps, and changes of type | to float, normalise, erase

It follows the image's form from step to step, without running any of them.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from prefetch import transforms as ours
from prefetch.config.sections import Normalize, Output
from prefetch.system.arrays import Array, as_list
from prefetch.torch.conversion.library_transforms import Jitter, KeepApart, WholePixelAffine, need
from prefetch.torch.conversion.steps import Kind, Ours, Table, Watched, library_of, translated
from prefetch.workers.transforms.base import BuiltInTransform
from prefetch.workers.transforms.chain import all_within

_RESAMPLING = (ours.Resize, ours.RandomResizedCrop, ours.Affine, WholePixelAffine)
_FROM_0_TO_1 = Normalize(0.0, 1.0)

# For each step that changes the image's type: the kinds that it takes, and the kind that it gives.
_CHANGES_OF_KIND: dict[str, tuple[tuple[Kind, ...], Kind]] = {
    "ToImage": (("pillow", "array", "tensor"), "tensor"),
    "ToPureTensor": (("tensor",), "tensor"),
    "PILToTensor": (("pillow",), "tensor"),
    "MaybePILToTensor": (("pillow",), "tensor"),
    "ToTensor": (("pillow", "array"), "tensor"),
    "MaybeToTensor": (("pillow",), "tensor"),
    "ToTensorV2": (("array",), "tensor"),
    "ToPILImage": (("tensor", "array"), "pillow"),
}


def tv_image_class() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", ())


class Form(NamedTuple):
    """In which a step gets its image. A tensor is (C, H, W), and an array (H, W, 3)."""

    kind: Kind
    channels: int
    is_tv_image: bool = False

    @classmethod
    def of(cls, image: Any) -> "Form | None":
        """None unless it is an RGB or grey image of uint8."""
        if isinstance(image, Image.Image):
            return cls("pillow", len(image.mode)) if image.mode in ("RGB", "L") and all(image.size) else None
        if type(image) is np.ndarray:
            return cls("array", 3) if image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size else None
        # By its name, since a deferred tensor has the name of the class that it stands for. A Mask is no image.
        if isinstance(image, torch.Tensor) and type(image).__name__ in ("Tensor", "Image"):
            is_image = image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3) and image.numel()
            return cls("tensor", len(image), isinstance(image, tv_image_class())) if is_image and image.is_cpu else None
        return None

    def pixels_of(self, image: Any) -> Array:
        """(H, W, C), perhaps in the image's own memory."""
        return np.asarray(image.numpy().transpose(1, 2, 0) if self.kind == "tensor" else np.atleast_3d(image))


class Limits(NamedTuple):
    """What our transforms may not do in one call."""

    must_not_move: bool = False  # there are boxes or masks, which the library moves along with the image
    must_not_draw: bool = False  # the user's code repeats the library's draws, as for an image and its mask


@dataclass(frozen=True, eq=False)
class Translation:
    form: Form  # of its result
    transforms: tuple[BuiltInTransform, ...] = ()
    normalize: Normalize | None = None  # if the result is float32
    outcomes: tuple[str, ...] = ()  # what each of the library's steps has become

    @classmethod
    def of(cls, steps: Sequence[Any], form: Form, limits: Limits, more: Table | None = None) -> "Translation":
        """It has no `outcomes` if we cannot do the first step."""
        translation = cls(form)
        with suppress(Exception):  # a step of another release of its library may have any attributes
            for step in steps:
                longer = translation._then(step, more)
                need(not (limits.must_not_move and (longer.moves or type(step).__name__ == "ToPureTensor")))
                need(not (limits.must_not_draw and longer.is_random))
                translation = longer
        return translation

    @property
    def moves(self) -> bool:
        return any(transform.moves for transform in all_within(self.transforms))

    @property
    def drops_info(self) -> bool:
        """Pillow pads and jitters into a new image, which has none of the old one's `info`."""
        return _holds(self.transforms, (ours.Pad, ours.ZoomOut, Jitter))

    @property
    def is_random(self) -> bool:
        return any(transform.is_random or transform.chance < 1 for transform in all_within(self.transforms))

    @property
    def output(self) -> Output:
        dtype: Any = "float32" if self.normalize else "uint8"
        layout: Any = "CHW" if self.form.kind == "tensor" else "HWC"
        return Output(dtype, layout, "gray" if self.form.channels == 1 else "RGB", self.normalize or "none")

    def _then(self, step: Any, more: Table | None) -> "Translation":
        """Raises if we cannot do the step."""
        name, library, form = type(step).__name__, library_of(step), self.form
        need((library and (library == "albumentations") == (form.kind == "array")) or name in _CHANGES_OF_KIND)
        need(library and (not form.is_tv_image or ".v2." in type(step).__module__))  # v1 may or may not keep its class
        if name in _CHANGES_OF_KIND or name in ("ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing"):
            watched = Watched(step)
            translation = self._in_another_form(watched, name)
            watched.require_other_defaults()
            return translation
        need(not self.normalize)
        transforms = translated(step, form.kind, more)
        form = form._replace(channels=step.num_output_channels) if name == "Grayscale" else form
        need(form.channels == 3 or not _holds(transforms, (ours.ShuffleChannels,)))
        is_second = _holds(transforms, _RESAMPLING) and _holds(self.transforms, (*_RESAMPLING, ours.Pad))
        outcome = ", ".join(map(_name_of, transforms)) or "not needed"
        return self._with(outcome, form, [KeepApart()] * is_second + transforms)

    def _in_another_form(self, step: Any, name: str) -> "Translation":
        form, has_holes = self.form, _holds(self.transforms, (ours.Erase,))
        if name in _CHANGES_OF_KIND:
            takes, gives = _CHANGES_OF_KIND[name]
            scales = name in ("ToTensor", "MaybeToTensor")
            need(form.kind in takes and not (self.normalize and (scales or gives == "pillow")))
            need(not scales or torch.get_default_dtype() == torch.float32)
            form = Form(gives, form.channels, is_tv_image=name == "ToImage")
            if not scales:
                return self._with("not needed", form)
            return replace(self._with("output, from 0 to 1", form), normalize=_FROM_0_TO_1)
        if name == "RandomErasing":
            need(self.normalize and form.kind == "tensor")
            return self._with("erase", form, [_erasing(step)])
        if name == "Normalize":
            need(not has_holes and self.normalize == (None if form.kind == "array" else _FROM_0_TO_1))
            need(library_of(step.step) == ("albumentations" if form.kind == "array" else "torchvision"))
            given = [np.ravel(as_list(values)).astype(float) for values in (step.mean, step.std)]
            mean, deviation = (tuple(np.broadcast_to(values, form.channels).tolist()) for values in given)
            need(min(deviation) > 0)
            return replace(self._with("output.normalize", form), normalize=Normalize(mean, deviation))
        need(
            form.kind == "tensor"
            and not self.normalize
            and step.dtype == torch.float32
            and getattr(step, "scale", True)
        )
        return replace(self._with("output, from 0 to 1", form), normalize=_FROM_0_TO_1)

    def _with(self, outcome: str, form: Form, transforms: Ours | None = None) -> "Translation":
        return Translation(form, (*self.transforms, *(transforms or ())), self.normalize, (*self.outcomes, outcome))


def _holds(transforms: Sequence[BuiltInTransform], kinds: tuple[type, ...]) -> bool:
    return any(isinstance(transform, kinds) for transform in all_within(transforms))


def _name_of(transform: BuiltInTransform) -> str:
    if transform.inner:
        return " or ".join(dict.fromkeys(map(_name_of, transform.inner)))
    with suppress(Exception):
        return str(transform.stated()["type"])
    return "done by prefetchd"


def _erasing(step: Any) -> ours.Erase:
    if library_of(step.step) == "timm":
        need(step.mode in ("", "const") and step.min_count == step.max_count == 1)
        chance, scale, ratio = step.probability, (step.min_area, step.max_area), np.exp(step.log_aspect_ratio)
    else:
        need(not isinstance(step.value, str) and step.value is not None and not np.any(step.value))
        chance, scale, ratio = step.p, tuple(step.scale), step.ratio
    return ours.Erase(chance=chance, scale=scale, ratio=(float(1 / ratio[1]), float(1 / ratio[0])))  # width to height
