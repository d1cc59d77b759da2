"""Admits workers on other machines that have the key and the same data, and drops those that stop answering."""

import logging
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.auth.thread import ThreadAuthenticator

from prefetch.config.sections import Remote
from prefetch.daemon.events import Joined, Lost, WorkerId
from prefetch.daemon.intake import Intake
from prefetch.daemon.worker_socket import WorkerSocket
from prefetch.errors import ConfigError
from prefetch.ipc.arena import Arena
from prefetch.ipc.keys import read_key
from prefetch.ipc.protocol import Accepted, Apply, Brief, Failure, Launch, Stranger
from prefetch.system.children import python_command
from prefetch.system.differences import differences
from prefetch.version import VERSION

log = logging.getLogger(__name__)

_DOMAIN = "prefetchd"


@dataclass
class RemoteEntry:
    application: Apply
    heard_at: float


class RemoteWorkers:
    def __init__(self, context: zmq.Context[Any], remote: Remote, launch: Launch, arena: Arena) -> None:
        self.guests: dict[WorkerId, RemoteEntry] = {}
        self.intake = Intake()
        self.refusal = ""  # the latest
        self._remote, self._launch, self._arena = remote, launch, arena
        self._distrusted: dict[tuple[str, int], str] = {}
        self._ray: subprocess.Popen[bytes] | None = None
        public, secret = read_key(remote.keys / "daemon.key_secret")
        read_key(remote.keys / "worker.key")
        self._authenticator = ThreadAuthenticator(context)
        self._authenticator.start()
        self._authenticator.configure_curve(_DOMAIN, remote.keys)
        host, port = remote.listen.split(":")
        try:
            address = socket.gethostbyname(host)
            self.port = WorkerSocket(
                context,
                f"tcp://{address}:{port}",
                curve_server=True,
                curve_publickey=public,
                curve_secretkey=secret,
                zap_domain=_DOMAIN.encode(),
                zap_enforce_domain=True,  # without a handler that answers, refuse everyone
                maxmsgsize=remote.max_shard_mb << 20,
                tcp_keepalive=1,
            )
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise ConfigError(f"runtime.remote.listen is {remote.listen}, which cannot be used: {error}.") from None
        self.warning = ""
        if address.startswith("127.") and host not in ("localhost", address):
            self.warning = (
                f"runtime.remote.listen names {host}, which is the loopback address {address} here, so no other "
                f"machine can join. Give this machine's network address, or 0.0.0.0:{port} for all of them."
            )
            log.warning("%s", self.warning)
        if remote.ray_workers:
            self.scale_ray(remote.ray_workers)

    def admit(self, worker: WorkerId, application: Apply, facts: dict[str, str], now: float) -> Joined | None:
        if application.version != VERSION:
            problem = f"prefetchd is {application.version} on the worker and {VERSION} in the daemon"
        elif (application.host, application.pid) in self._distrusted:
            problem = self._distrusted[application.host, application.pid]
        elif application.facts is None:
            self.port.send(worker, Brief(self._launch.brief))
            return None
        else:
            problem = differences(application.facts, facts, "on the worker", "in the daemon")
        if problem:
            self.refusal = f"The worker on {application.host} is refused: {problem}."
            log.warning("%s", self.refusal)
            self.port.send(worker, Failure("config", self.refusal))
            return None
        log.info("A worker on %r has joined.", application.host)
        self.guests[worker] = RemoteEntry(application, now)
        self.port.send(worker, Accepted())
        return Joined(worker, remote=True)

    def expel(self, worker: WorkerId, cause: str) -> Lost:
        log.warning("The worker on %r %s. Its tasks go to others.", self.guests.pop(worker).application.host, cause)
        return Lost(worker)

    def distrust(self, worker: WorkerId, what: str) -> Lost:
        application = self.guests[worker].application
        problem = self._distrusted[application.host, application.pid] = f"it made {what} differently from this machine"
        self.refusal = f"The worker on {application.host} is refused: {problem}, so its data or its code differ."
        self.port.send(worker, Stranger())
        return self.expel(worker, f"has made {what} differently")

    def tend(self, now: float, is_busy: Callable[[WorkerId], bool]) -> Iterator[Lost]:
        for worker, guest in list(self.guests.items()):
            if worker not in self.intake.backlogs and now - guest.heard_at > self._remote.timeout + 2 * (
                not is_busy(worker)
            ):
                yield self.expel(worker, f"has not answered for {self._remote.timeout:g} s (runtime.remote.timeout)")

    def scale_ray(self, count: int) -> None:
        if self._ray is None or self._ray.poll() is not None:
            fd = self._arena.fileno()
            command = python_command("prefetch.workers.process.ray_driver", os.getpid(), fd)
            self._ray = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[fd], bufsize=0, process_group=0)
        assert self._ray.stdin
        with suppress(BrokenPipeError):
            self._ray.stdin.write(b"%d\n" % count)

    @property
    def trouble(self) -> str:
        if self._ray and self._ray.poll() is not None:
            return "Ray's driver has ended. The daemon's log says why, and `prefetchd scale --ray` starts it again."
        return self.refusal or self.warning

    def close(self) -> None:
        if self._ray:
            self._ray.kill()  # Ray ends the actors of a driver that is gone
            self._ray.wait()
        self._authenticator.stop()
