"""The built-in transforms. Each is a `type` of the config, with the same keys. A new one is a class and a name here."""

from prefetch.workers.transforms.boxes import FilterBoxes
from prefetch.workers.transforms.chain import Materialize, OneOf
from prefetch.workers.transforms.geometric import (
    CenterCrop,
    Flip,
    Letterbox,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    ScaleJitter,
)
from prefetch.workers.transforms.mosaic import Mosaic
from prefetch.workers.transforms.photometric import ColorJitter, Erase
from prefetch.workers.transforms.python import PythonTransform as Python

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Erase",
    "FilterBoxes",
    "Flip",
    "Letterbox",
    "Materialize",
    "Mosaic",
    "OneOf",
    "Python",
    "RandomCrop",
    "RandomResizedCrop",
    "Resize",
    "ScaleJitter",
]
