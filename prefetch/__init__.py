"""A fast, repeatable data loader for training vision models.

These names are the public interface, with `prefetch.torch`. Every other module is internal.
"""

from prefetch.errors import ConfigError, DaemonError, DataWarning, PrefetchError, SampleError
from prefetch.shard.batch import Batch
from prefetch.shard.coco_results import coco_results
from prefetch.trainer.checkpoint import check_agreement
from prefetch.trainer.loader import Loader, connect
from prefetch.trainer.split import SplitLoader
from prefetch.version import VERSION

__version__ = VERSION
__all__ = [
    "Batch",
    "ConfigError",
    "DaemonError",
    "DataWarning",
    "Loader",
    "PrefetchError",
    "SampleError",
    "SplitLoader",
    "check_agreement",
    "coco_results",
    "connect",
]
