"""A worker on the daemon's own machine."""

import pickle
import sys
from contextlib import nullcontext, suppress

import zmq

from prefetch.beacon import Beacon
from prefetch.errors import ConfigError
from prefetch.protocol import Idle, encode
from prefetch.slots import INDEX_SLOT
from prefetch.workers import child
from prefetch.workers.journal import Journal
from prefetch.workers.loop import Worker
from prefetch.workers.tracing import variables_read


def main() -> None:
    arena, launch = child.begin()
    seat, endpoint, name = sys.argv[3:]
    config = pickle.loads(launch.config)
    journal = Journal(Beacon(arena, int(seat)).show)
    for stream in config.streams.values():
        stream.source.preload(int(seat) - 1)
        for code in stream.user_code():
            with suppress(ConfigError):  # the indexer reports it
                code.load()  # now, while the index is being built
    worker = Worker(
        config, lambda: arena.read(INDEX_SLOT), journal, arena if launch.runtime.transport == "shm" else None
    )
    socket = zmq.Context().socket(zmq.DEALER)
    socket.identity = name.encode()
    socket.connect(endpoint)
    socket.send(encode(Idle()))
    with variables_read(worker.variables) if any(s.user_code() for s in config.streams.values()) else nullcontext():
        worker.serve(socket)


if __name__ == "__main__":
    main()
