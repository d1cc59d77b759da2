"""A daemon that is a fork of its trainer. Its workers, and their replacements, are forks of it in turn.

So they see the dataset as PyTorch's workers do: with its locks, memory maps and shared tensors, and every global.
"""

import ctypes
import gc
import logging
import secrets
import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

import prefetch.workers.process.indexer
import prefetch.workers.process.local  # noqa: F401 (both are imported once here, and not in each fork)
from prefetch.config.streams import Config
from prefetch.daemon.server import Daemon
from prefetch.errors import PrefetchError
from prefetch.ipc import discovery
from prefetch.ipc.arena import Arena
from prefetch.ipc.protocol import Hello, Launch
from prefetch.system.forking import Fork, open_descriptors
from prefetch.system.inputs import Surroundings
from prefetch.trainer.daemon_feed import DaemonFeed, launch_of
from prefetch.version import VERSION
from prefetch.workers.storage.checked_jpegs import memory_for_forks

_MALLOC_TUNING = {-1: 1 << 30, -4: 0}  # glibc's M_TRIM_THRESHOLD and M_MMAP_MAX, as other workers get them


def forked_feed(config: Config) -> DaemonFeed:
    memory_for_forks()  # now, so that what the workers note in it outlasts them
    return DaemonFeed(partial(_start, config), Hello(VERSION))


def _start(config: Config) -> socket.socket:
    launch = launch_of(config, secrets.token_hex(8), Surroundings.here(), stays=False)
    address, arena = Path(launch.address), discovery.arena_with(launch)
    with discovery.listen(address) as listener:  # no lock is needed, since nobody else knows the name
        connection = discovery.dial(address)
        assert connection
        daemon = Fork(partial(_serve, listener, arena, launch), without=[connection.fileno()])
    arena.close()
    threading.Thread(target=daemon.wait, daemon=True, name="prefetchd reaper").start()
    return connection


def _serve(listener: socket.socket, arena: Arena, launch: Launch) -> None:
    gc.freeze()  # or each worker's collections would copy the trainer's pages
    torch.set_num_threads(1)
    for setting, value in _MALLOC_TUNING.items():
        getattr(ctypes.CDLL(None), "mallopt", max)(setting, value)
    logging.getLogger("prefetch.daemon.server").setLevel(logging.CRITICAL)  # the trainer raises the errors
    with suppress(PrefetchError):
        Daemon(listener, arena, launch, open_descriptors() - {listener.fileno()}).run()
