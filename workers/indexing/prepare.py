"""All that is done once a machine before the first shard: the index, and the choice of cache files."""

from collections.abc import Iterable

from prefetch.config.streams import Config
from prefetch.system.inputs import Surroundings
from prefetch.workers.indexing.build import StreamIndex, build_index, cached_code
from prefetch.workers.indexing.cache_choice import open_files, with_chosen_cache
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.dataloader_stream import DataLoaderStream
from prefetch.workers.transforms.chain import before_materialize


def prepare(
    config: Config, here: Surroundings, recorder: Recorder, names: Iterable[str] = ()
) -> dict[str, StreamIndex]:
    """For the named streams, or for all."""
    for name, stream in config.streams.items():
        if isinstance(stream, DataLoaderStream):  # a DataLoader's only stream, which its trainer has indexed
            stream.setup.draw_salts()
            return {name: stream.index}
    were_open = open_files() if any(map(cached_code, config.streams.values())) else set()
    indexes = build_index(config, here, recorder, names)
    for name, index in indexes.items():
        stream = config.streams[name]
        if cached_code(stream) or (stream.cache and before_materialize(stream.transforms) is not None):
            indexes[name] = with_chosen_cache(stream, index, here, recorder, were_open)
    return indexes
