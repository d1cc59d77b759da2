"""All that is done once a machine before the first shard: the index, and the choice of cache files."""

from collections.abc import Iterable

from prefetch.config.streams import Config
from prefetch.system.inputs import Surroundings
from prefetch.workers.assembly.cache_choice import with_chosen_cache
from prefetch.workers.assembly.indexing import StreamIndex, build_index, cached_code
from prefetch.workers.recorder import Recorder


def prepare(
    config: Config, here: Surroundings, recorder: Recorder, names: Iterable[str] = ()
) -> dict[str, StreamIndex]:
    """For the named streams, or for all."""
    indexes = build_index(config, here, recorder, names)
    for name, index in indexes.items():
        if cached_code(config.streams[name]):
            indexes[name] = with_chosen_cache(config.streams[name], index, here, recorder)
    return indexes
