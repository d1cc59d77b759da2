"""The process that builds the index into shared memory. It then ends, and what parsing took goes with it."""

import gc
import os
import pickle
import sys

from prefetch.beacon import Beacon
from prefetch.protocol import Failure
from prefetch.shard import Catalogue
from prefetch.slots import INDEX_SLOT, STREAMS_SLOT
from prefetch.workers import child
from prefetch.workers.facts import facts_of
from prefetch.workers.journal import Journal
from prefetch.workers.prepare import prepare


def main() -> None:
    arena, launch = child.begin()
    gc.disable()  # parsing makes millions of objects, and no cycles
    result: Catalogue | Failure
    try:
        config = pickle.loads(launch.config)
        journal = Journal(Beacon(arena, int(sys.argv[3])).show)
        index = prepare(config, launch.surroundings, journal)
        arena.writer(INDEX_SLOT).finish(index)
        facts = facts_of(config, index, journal) if launch.runtime.remote else {}
        result = Catalogue({name: stream.info for name, stream in index.items()}, facts)
    except Exception as error:
        result = Failure.of(error)
    arena.writer(STREAMS_SLOT).finish(result)
    os._exit(0)  # threads that user code has started must not keep it alive


if __name__ == "__main__":
    main()
