"""A batch of tensors, and the forms in which detection models take it."""

from collections.abc import Callable, MutableMapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

import prefetch
from prefetch.errors import ConfigError
from prefetch.shard.legend import Legend
from prefetch.shard.unfinished import Unfinished

ON_DEVICE = ("images", "labels", "targets", "extras", "maps", "soft_labels")


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nesting, with each array and tensor changed."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return change(torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"])))
    if isinstance(value, torch.Tensor | Unfinished):
        return change(value)
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    if isinstance(value, MutableMapping):  # such as Hugging Face's BatchFeature
        changed = copy(value)
        for key, item in value.items():
            changed[key] = with_tensors(item, change)
        return changed
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([with_tensors(item, change) for item in value])
    return value


@dataclass(eq=False, repr=False)
class Batch(prefetch.Batch):
    """Pixels, labels, `targets` and `extras` are on the device. The other arrays are tensors on the CPU."""

    images: Any
    _legend: Legend = field(kw_only=True)

    def to(self, device: str | int | torch.device, non_blocking: bool = False) -> "Batch":
        """The batch on another device. Lightning and Accelerate call this."""
        move = partial(torch.Tensor.to, device=device, non_blocking=non_blocking)
        return Batch.of(self, move)

    @classmethod
    def of(cls, batch: prefetch.Batch, send: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """`send` takes a tensor to the device."""
        if batch.views:
            views = {name: [cls.of(view, send) for view in copies] for name, copies in batch.views.items()}
            return replace(next(iter(views.values()))[0], views=views)
        return cls(
            **{k: with_tensors(v, send if k in ON_DEVICE else lambda same: same) for k, v in vars(batch).items()}
        )

    def _planes(self, model: str) -> torch.Tensor:
        if self._legend.output.channels == "BGR":
            raise ConfigError(f"output.channels is BGR, and {model} takes RGB.")
        images: torch.Tensor = self.images
        return images if self._legend.output.layout == "CHW" else images.movedim(-1, -3)

    @property
    def _is_unlabelled(self) -> bool:
        return bool(self.targets) and not any(self.targets)

    def _objects(self) -> list[dict[str, Any]]:
        """Without crowds, which neither kind of model can learn from."""
        if not all(self.targets):
            raise ConfigError("Some of the stream's samples have boxes, and others have no targets at all.")
        if not self.targets:
            return []
        crowds: list[Any] = [target["iscrowd"] for target in self.targets]
        # Indexing by a mask would wait for the device each time. This waits once.
        kept = [(flags == 0).nonzero()[:, 0] for flags in torch.split(torch.cat(crowds).cpu(), list(map(len, crowds)))]
        places = torch.split(torch.cat(kept).to(crowds[0].device), list(map(len, kept)))
        pairs = zip(self.targets, places, strict=True)
        return [{name: column[rows] for name, column in target.items()} for target, rows in pairs]

    def as_tuple(self) -> tuple[torch.Tensor, Any]:
        """The images, and the first that it has of `soft_labels`, `labels`, a single map and `targets`."""
        choices = self.soft_labels, self.labels, *[next(iter(self.maps.values()), None)] * (len(self.maps) == 1)
        return self.images, next((one for one in choices if one is not None), self.targets)

    def as_dict(self) -> dict[str, Any]:
        """The arguments of a Hugging Face model: `pixel_values` and `labels`, or with boxes those of `for_detr`."""
        if any(self.targets):
            return self.for_detr()
        labels = self.as_tuple()[1]
        if not isinstance(labels, torch.Tensor):
            return {"pixel_values": self._planes("the model")}
        return {
            "pixel_values": self._planes("the model"),
            "labels": labels if labels.is_floating_point() else labels.long(),
        }

    def for_torchvision(self) -> tuple[list[torch.Tensor], list[dict[str, Any]] | None]:
        """For `model(images, targets)`: unpadded images from 0 to 1, and labels from 1, since 0 is the background.

        The targets are None if the stream has no objects.
        """
        mean, deviation = self._legend.normalization
        if any(mean) or set(deviation) not in ({1}, {1 / 255}):
            raise ConfigError("The images are normalised, and torchvision would do it again. Use normalize: none.")
        images = self._planes("torchvision").float() * deviation[0]
        return (
            [image[..., :height, :width] for image, (height, width) in zip(images, self.sizes.tolist(), strict=True)],
            None if self._is_unlabelled else [target | {"labels": target["labels"] + 1} for target in self._objects()],
        )

    def for_detr(self) -> dict[str, Any]:
        """For Hugging Face's `model(**batch.for_detr())`. Boxes are centre and size, as shares of their own image."""
        if not any(self._legend.normalization[0]):
            raise ConfigError("DETR takes normalised images. Use normalize: imagenet.")
        images = self._planes("DETR")
        real = torch.zeros((len(images), *images.shape[2:]), dtype=torch.int64, device=images.device)
        sizes, labels = self.sizes.tolist(), []
        for mask, (height, width) in zip(real, sizes, strict=True):
            mask[:height, :width] = 1
        if self._is_unlabelled:
            return {"pixel_values": images, "pixel_mask": real}
        sides = real.new_tensor([[width, height] * 2 for height, width in sizes])
        for target, side in zip(self._objects(), sides, strict=True):
            corners = target.pop("boxes") / side
            boxes = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], dim=1)
            labels.append({"class_labels": target.pop("labels"), "boxes": boxes} | target)
        return {"pixel_values": images, "pixel_mask": real, "labels": labels}
