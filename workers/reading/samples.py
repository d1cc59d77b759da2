"""Checks the fields of a user's `Sample`, and puts them into our forms."""

import copy
from typing import Any

import numpy as np
from PIL import Image

from prefetch.shard.sample import Sample
from prefetch.system.arrays import Array, as_list
from prefetch.system.url_secrets import public_name
from prefetch.workers.faults import UserCodeError
from prefetch.workers.index.table import Table
from prefetch.workers.pixels.alpha import without_alpha
from prefetch.workers.pixels.formats import as_numbers, pillow_pixels
from prefetch.workers.pixels.levels import ImageForm
from prefetch.workers.pixels.program import Decoded
from prefetch.workers.sources.base import BuiltInSource
from prefetch.workers.targets.objects import Objects


class SampleChecker:
    def __init__(self, source: BuiltInSource, table: Table) -> None:
        self._source, self._table = source, table
        self._class_numbers = {name: number for number, name in enumerate(table.classes)}

    def columns(self, index: int, sample: Sample, size: tuple[int, int]) -> dict[str, Any]:
        """Its id, label, objects and extras, named as the columns of a draft."""
        for name in self._source.maps.keys() - sample.maps.keys():
            raise UserCodeError(f"the source has settings for the map {name}, and the sample has {list(sample.maps)}")
        try:
            labels = None if sample.labels is None else np.array([*map(self._number, as_list(sample.labels))], np.int64)
            objects = Objects.of_sample(sample, labels, np.array(size), self._table.mirrored_keypoints)
            label = None if sample.label is None else self._number(as_list(sample.label))
        except (ValueError, TypeError) as error:
            raise UserCodeError(str(error)) from None
        given_id = public_name(sample.id) if isinstance(sample.id, str) else sample.id
        return {
            "ids": index if given_id is None else given_id,
            "labels": label,
            "objects": objects,
            "extras": copy.deepcopy(dict(sample.extras)) if sample.extras else {},
        }

    def _number(self, label: Any) -> int:
        if isinstance(label, str):
            if label not in self._class_numbers:
                raise ValueError(f"its label {label!r} is not among the dataset's `classes`")
            return self._class_numbers[label]
        if np.ndim(label) or label != int(label):
            raise ValueError(f"its label {label!r:.60} is no whole number and no name. Put it among the extras")
        numbers = self._table.renumbered
        return int(numbers[int(label)] if numbers is not None and 0 <= label < len(numbers) else label)


def given_pixels(image: Any, form: ImageForm) -> Decoded:
    """From a Pillow image or an array."""
    return form.decoded(_from_pillow(image, form) if isinstance(image, Image.Image) else _from_array(image, form))


def _from_array(image: Any, form: ImageForm) -> Array:
    pixels = np.asarray(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    is_planar = pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] > 4 and not form.chooses_bands
    if pixels.ndim != 3 or is_planar or pixels.dtype.kind not in "biuf" or not pixels.size:
        raise UserCodeError(f"its image is {pixels.dtype} {pixels.shape}, and must be numbers, (H, W, C) or (H, W)")
    return pixels


def _from_pillow(image: Image.Image, form: ImageForm) -> Array:
    if not image.width or not image.height:
        raise UserCodeError(f"its image is {image.width} wide and {image.height} high")
    pixels = as_numbers(pillow_pixels(image))
    if image.mode == "I" and not form.value_range:
        lowest, highest = pixels[..., 0].min(), pixels[..., 0].max()
        if lowest < 0 or highest > 65535 or 0 < highest < 256:  # Pillow opens 16-bit files in this mode, and others too
            raise UserCodeError(
                f"its image has Pillow's mode I and values from {lowest} to {highest}, which do not tell its depth. "
                "Give it in mode L for 8 bits, in I;16 for 16, or as an array, or set value_range on the source"
            )
        pixels = pixels.astype(np.uint16)
    return without_alpha(pixels, form.alpha)
