"""A fast, repeatable data loader for training vision models.

These names are the public interface, with `sources`, `transforms`, `orders` and `prefetch.torch`.
Every other module is internal.
"""

from prefetch import _checkout, orders, sources, transforms  # noqa: F401 (the others may need _checkout)
from prefetch.config.sections import Cache, Normalize, Output, Remote, Runtime
from prefetch.config.streams import Config, Stream, View
from prefetch.errors import ConfigError, DaemonError, DataWarning, PrefetchError, SampleError
from prefetch.shard.batch import Batch
from prefetch.shard.coco_results import coco_results
from prefetch.shard.merge_results import merge_results
from prefetch.shard.sample import Sample
from prefetch.trainer.checkpoint import check_agreement
from prefetch.trainer.loader import Loader, connect
from prefetch.trainer.split import SplitLoader
from prefetch.version import VERSION
from prefetch.workers.sources.base import Source, Subset
from prefetch.workers.sources.tile_settings import Tiles
from prefetch.workers.sources.video_settings import Video
from prefetch.workers.targets.maps import Map
from prefetch.workers.transforms.base import Transform

__version__ = VERSION
__all__ = [
    "Batch",
    "Cache",
    "Config",
    "ConfigError",
    "DaemonError",
    "DataWarning",
    "Loader",
    "Map",
    "Normalize",
    "Output",
    "PrefetchError",
    "Remote",
    "Runtime",
    "Sample",
    "SampleError",
    "Source",
    "SplitLoader",
    "Stream",
    "Subset",
    "Tiles",
    "Transform",
    "Video",
    "View",
    "check_agreement",
    "coco_results",
    "connect",
    "merge_results",
    "orders",
    "sources",
    "transforms",
]
