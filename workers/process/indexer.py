"""The process that builds the index into shared memory. It then ends, and what parsing took goes with it."""

import gc
import os
import pickle
import sys
from dataclasses import replace

from prefetch.ipc.arena import INDEX_SLOT, STREAMS_SLOT
from prefetch.ipc.progress import ProgressSlot
from prefetch.ipc.protocol import Failure
from prefetch.shard.stream_info import Catalogue
from prefetch.system.inputs import Inputs
from prefetch.system.resources import give_back_free_memory
from prefetch.system.retries import while_waiting
from prefetch.workers.indexing.prepare import prepare
from prefetch.workers.process import startup
from prefetch.workers.process.fingerprint import fingerprint_of
from prefetch.workers.recorder import Recorder


def main(arguments: list[str]) -> None:
    arena, launch = startup.begin(arguments)
    gc.disable()  # parsing makes millions of objects, and no cycles
    result: Catalogue | Failure
    try:
        config = pickle.loads(launch.config)
        recorder = Recorder(ProgressSlot(arena, int(arguments[2])).show)
        while_waiting(recorder.progress.still_working)
        index = prepare(config, launch.surroundings, recorder)
        give_back_free_memory()  # before the copy doubles the index
        # Only trainers need the inputs, which may be a stamp for every sample.
        lean = {name: replace(one, info=replace(one.info, inputs=Inputs())) for name, one in index.items()}
        arena.writer(INDEX_SLOT).finish(lean)
        facts = fingerprint_of(config, index, recorder) if launch.runtime.remote else {}
        result = Catalogue({name: stream.info for name, stream in index.items()}, facts)
    except Exception as error:
        result = Failure.of(error)
    arena.writer(STREAMS_SLOT).finish(result)
    os._exit(0)  # threads that user code has started must not keep it alive


if __name__ == "__main__":
    main(sys.argv[1:])
