"""A worker on another machine. It builds an index of its own, shows that it matches, and pushes its shards over TCP."""

import json
import logging
import os
import platform
import time
from typing import NoReturn

import cv2
import zmq
from zmq.utils.monitor import recv_monitor_message

from prefetch.config.loading import load_config
from prefetch.config.streams import Config
from prefetch.errors import ConfigError, DaemonError
from prefetch.ipc.arena import Arena
from prefetch.ipc.keys import WorkerKeys
from prefetch.ipc.protocol import Accepted, Apply, Brief, Failure, Instruction, encode, instruction_decoder
from prefetch.system.inputs import Surroundings
from prefetch.system.resources import usable_cores
from prefetch.version import VERSION
from prefetch.workers.indexing.prepare import prepare
from prefetch.workers.process.fingerprint import fingerprint_of
from prefetch.workers.process.task_loop import TaskLoop
from prefetch.workers.recorder import Recorder

log = logging.getLogger(__name__)

_LARGEST_INSTRUCTION = 1 << 30  # the brief holds any dataset that was given as an object
_PATIENCE_MS = 3000  # for one try


class RemoteWorker:
    def __init__(self, address: str, keys: WorkerKeys, wait: float, on_ray: bool = False) -> None:
        """`wait` is how long the daemon may be absent."""
        self._address, self._keys, self._wait, self._on_ray = address, keys, wait, on_ray

    def prepare(self, own_config: Config | None = None) -> None:
        """Takes the daemon's config, unless this machine keeps the data elsewhere and has its own."""
        cv2.setNumThreads(0)
        socket, brief = self._apply(None)
        socket.close()
        assert isinstance(brief, Brief)
        self._config, self._recorder = own_config or load_config(json.loads(brief.config)), Recorder()
        self._index = prepare(self._config, Surroundings.here(), self._recorder)
        self._arena = Arena.create()
        self._facts = fingerprint_of(self._config, self._index, self._recorder)

    def serve(self) -> NoReturn:
        """It may run in forked children, which then share the index and the recent pictures."""
        worker = TaskLoop(
            self._config, lambda: self._index, self._recorder, self._arena, usable_cores(), pushes=True, remote=True
        )
        while True:
            socket, _ = self._apply(self._facts)
            log.info("Joined the daemon at %s.", self._address)
            with socket:
                worker.serve(socket)

    def _connect(self) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)  # a forked child gets its own context
        socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = self._keys
        socket.linger, socket.maxmsgsize = 0, _LARGEST_INSTRUCTION
        # After a long cut, TCP alone would take minutes to notice that the link is back.
        socket.tcp_maxrt = 20_000
        refusals = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        try:
            socket.connect(f"tcp://{self._address}")
        except zmq.ZMQError:
            raise ConfigError(f"The address is {self._address!r}. Write it as host:port.") from None
        return socket, refusals

    def _apply(self, facts: dict[str, str] | None) -> tuple[zmq.Socket[bytes], Instruction]:
        """Each try has a new socket, so that nothing of an earlier conversation arrives late."""
        deadline = time.monotonic() + self._wait
        while True:
            socket, refusals = self._connect()
            socket.send(encode(Apply(VERSION, platform.node(), os.getpid(), self._on_ray, facts)))
            ready = zmq.select([socket, refusals], [], [], _PATIENCE_MS / 1000)[0]
            if refusals in ready and recv_monitor_message(refusals):
                raise DaemonError(f"The daemon at {self._address} does not know this worker's key. Copy its keys here.")
            socket.disable_monitor()
            refusals.close(linger=0)
            answer = instruction_decoder.decode(socket.recv()) if socket in ready else None
            if isinstance(answer, Brief | Accepted):
                return socket, answer
            socket.close()
            if isinstance(answer, Failure):
                raise answer.error()
            if time.monotonic() > deadline:
                raise DaemonError(
                    f"No daemon answers at {self._address}. Check its runtime.remote.listen, and that the keys are its."
                )
