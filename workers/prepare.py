"""All that is done once a machine before the first shard: the index, and the choice of cache files."""

from collections.abc import Iterable

from prefetch.config import Config
from prefetch.inputs import Surroundings
from prefetch.workers.cache_choice import with_chosen_cache
from prefetch.workers.index import StreamIndex, build_index, cached_code
from prefetch.workers.journal import Journal


def prepare(config: Config, here: Surroundings, journal: Journal, names: Iterable[str] = ()) -> dict[str, StreamIndex]:
    """For the named streams, or for all."""
    indexes = build_index(config, here, journal, names)
    for name, index in indexes.items():
        if cached_code(config.streams[name]):
            indexes[name] = with_chosen_cache(config.streams[name], index, here, journal)
    return indexes
