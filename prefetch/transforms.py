"""The built-in transforms. Each is a `type` of the config, with the same keys. A new one is a class and a name here."""

from prefetch.workers.transforms.boxes import FilterBoxes, IouCrop
from prefetch.workers.transforms.chain import Materialize, OneOf
from prefetch.workers.transforms.geometric import (
    CenterCrop,
    Flip,
    Letterbox,
    Pad,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    ScaleJitter,
    ZoomOut,
)
from prefetch.workers.transforms.mixing import CopyPaste, Cutmix, Mixup
from prefetch.workers.transforms.mosaic import Mosaic
from prefetch.workers.transforms.photometric import Blur, ColorJitter, Erase, Grayscale, ShuffleChannels, Solarize
from prefetch.workers.transforms.policies import RandAugment, TrivialAugment
from prefetch.workers.transforms.python import PythonTransform as Python
from prefetch.workers.transforms.warps import Affine, Rotate90

__all__ = [
    "Affine",
    "Blur",
    "CenterCrop",
    "ColorJitter",
    "CopyPaste",
    "Cutmix",
    "Erase",
    "FilterBoxes",
    "Flip",
    "Grayscale",
    "IouCrop",
    "Letterbox",
    "Materialize",
    "Mixup",
    "Mosaic",
    "OneOf",
    "Pad",
    "Python",
    "RandAugment",
    "RandomCrop",
    "RandomResizedCrop",
    "Resize",
    "Rotate90",
    "ScaleJitter",
    "ShuffleChannels",
    "Solarize",
    "TrivialAugment",
    "ZoomOut",
]
