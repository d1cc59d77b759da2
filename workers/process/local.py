"""A worker on the daemon's own machine."""

import pickle
import sys
from contextlib import nullcontext, suppress

import zmq

from prefetch.errors import ConfigError
from prefetch.ipc.arena import INDEX_SLOT
from prefetch.ipc.progress import ProgressSlot
from prefetch.ipc.protocol import Idle, encode
from prefetch.system.resources import usable_cores
from prefetch.system.retries import while_waiting
from prefetch.system.tracing import variables_read
from prefetch.workers.process import startup
from prefetch.workers.process.task_loop import TaskLoop
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources.dataloader_stream import DataLoaderStream


def main(arguments: list[str]) -> None:
    arena, launch = startup.begin(arguments)
    seat, endpoint, name = arguments[2:]
    config = pickle.loads(launch.config)
    recorder = Recorder(ProgressSlot(arena, int(seat)).show)
    while_waiting(recorder.progress.still_working)
    for stream in config.streams.values():
        if isinstance(stream, DataLoaderStream):
            stream.setup.worker = int(seat) - 1
        for code in stream.user_code():
            with suppress(ConfigError):  # the indexer reports it
                code.load()  # now, while the index is being built
    workers = max(usable_cores(), launch.runtime.workers if isinstance(launch.runtime.workers, int) else 0)
    worker = TaskLoop(
        config, lambda: arena.read(INDEX_SLOT), recorder, arena, workers, launch.runtime.transport != "shm"
    )
    socket = zmq.Context().socket(zmq.DEALER)
    socket.identity = name.encode()
    socket.connect(endpoint)
    socket.send(encode(Idle()))
    with variables_read(worker.variables) if any(s.user_code() for s in config.streams.values()) else nullcontext():
        worker.serve(socket)


if __name__ == "__main__":
    main(sys.argv[1:])
