"""The built-in sources. Each is a `type` of the config, with the same keys. A new one is a class and a name here."""

from prefetch.workers.sources.cifar import Cifar
from prefetch.workers.sources.coco import Coco
from prefetch.workers.sources.dota import Dota
from prefetch.workers.sources.folder import Folder
from prefetch.workers.sources.hdf5 import Hdf5
from prefetch.workers.sources.list_file import List
from prefetch.workers.sources.mix import Mix
from prefetch.workers.sources.mnist import Mnist
from prefetch.workers.sources.npz import Npz
from prefetch.workers.sources.python import PythonSource as Python
from prefetch.workers.sources.table import TableSource as Table
from prefetch.workers.sources.tar import Tar
from prefetch.workers.sources.voc import Voc
from prefetch.workers.sources.yolo import Yolo

__all__ = [
    "Cifar",
    "Coco",
    "Dota",
    "Folder",
    "Hdf5",
    "List",
    "Mix",
    "Mnist",
    "Npz",
    "Python",
    "Table",
    "Tar",
    "Voc",
    "Yolo",
]
