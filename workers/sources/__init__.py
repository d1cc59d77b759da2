"""Every source. To add one, write its class and name it in `AnySource`."""

from prefetch.workers.sources.cifar import Cifar
from prefetch.workers.sources.coco import Coco
from prefetch.workers.sources.files import Folder, List
from prefetch.workers.sources.hdf5 import Hdf5
from prefetch.workers.sources.mnist import Mnist
from prefetch.workers.sources.npz import Npz
from prefetch.workers.sources.python import PythonSource
from prefetch.workers.sources.voc import Voc
from prefetch.workers.sources.yolo import Yolo

__all__ = ["AnySource", "PythonSource"]

AnySource = List | Folder | Coco | Voc | Yolo | Hdf5 | Npz | Mnist | Cifar | PythonSource
