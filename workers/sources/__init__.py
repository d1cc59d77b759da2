"""Every source. To add one, write its class and name it in `AnySource`."""

from prefetch.workers.sources.cifar import CifarSource
from prefetch.workers.sources.coco import CocoSource
from prefetch.workers.sources.files import FolderSource, ListSource
from prefetch.workers.sources.hdf5 import Hdf5Source
from prefetch.workers.sources.mnist import MnistSource
from prefetch.workers.sources.npz import NpzSource
from prefetch.workers.sources.python import PythonSource
from prefetch.workers.sources.voc import VocSource
from prefetch.workers.sources.yolo import YoloSource

__all__ = ["AnySource", "PythonSource"]

AnySource = (
    ListSource
    | FolderSource
    | CocoSource
    | VocSource
    | YoloSource
    | Hdf5Source
    | NpzSource
    | MnistSource
    | CifarSource
    | PythonSource
)
