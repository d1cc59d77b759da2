"""Started by `prefetch.ipc.discovery`, with the descriptors of the listening socket and of the shared memory."""

import logging
import os
import resource
import socket
import sys
from pathlib import Path

from prefetch.daemon.server import Daemon
from prefetch.errors import PrefetchError
from prefetch.ipc.arena import Arena
from prefetch.ipc.discovery import read_launch
from prefetch.system.terminal import printable


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def main() -> int:
    listener, arena = socket.socket(fileno=int(sys.argv[1])), Arena(int(sys.argv[2]))
    listener.set_inheritable(False)
    launch = read_launch(arena)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("prefetch")  # not the root, which our forks would pass on to the user's code
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each worker and trainer takes a descriptor

    log.info("Starting %s, as process %d.", launch.name, os.getpid())
    try:
        Daemon(listener, arena, launch).run()
    except PrefetchError as error:
        for line in f"Error: {error}".splitlines():  # it may hold a traceback
            log.error("%s", line)
        return 1
    log.info("Stopped.")
    if launch.log and not launch.stays:
        Path(launch.log).unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
