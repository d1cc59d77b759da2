"""The daemon's one loop: it turns messages and deaths into the collector's events, and carries out its commands."""

import logging
import os
import secrets
import select
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import zmq

from prefetch.config.validation import choose_stream
from prefetch.daemon import events
from prefetch.daemon.clients import BadMessageError, Client
from prefetch.daemon.collector import Collector
from prefetch.daemon.events import WorkerId
from prefetch.daemon.local_workers import INDEXER_SEAT, Child, LocalWorkers, Spawner
from prefetch.daemon.measurements import Measurements
from prefetch.daemon.metrics import Exporter
from prefetch.daemon.monitor import Monitor
from prefetch.daemon.remote_workers import RemoteWorkers
from prefetch.daemon.tuner import Tuner
from prefetch.daemon.worker_socket import WorkerSocket
from prefetch.errors import ConfigError, DaemonError, PrefetchError
from prefetch.ipc import discovery, protocol
from prefetch.ipc.arena import STREAMS_SLOT, Arena, NoRoomError
from prefetch.ipc.keeper_connection import end_picture_cache_if_unused
from prefetch.ipc.protocol import Failure, Launch, Refused
from prefetch.shard.stream_info import Catalogue
from prefetch.system.clock import WakingClock
from prefetch.system.inputs import stamp
from prefetch.system.meter import Meter
from prefetch.system.resources import available_memory, usable_cores
from prefetch.version import VERSION

log = logging.getLogger(__name__)

_TICK = 0.25  # seconds
_LINGER = 2.0  # how long a daemon that a Loader started waits for another trainer
_MEMORY_SHARE = 0.25  # of what is free at the start, within which workers and queues may grow
_NONSENSE = "A remote worker has sent a shard that cannot be unpacked."
_INDEX_TRIES = 3
_BURST = 64  # reports handled before trainers get a turn


class Daemon:
    def __init__(
        self, listener: socket.socket, arena: Arena, launch: Launch, inherited: set[int] | None = None
    ) -> None:
        """`inherited` are the descriptors of the trainer, if this process is its fork."""
        self._spawn, self._is_a_fork = Spawner(arena, inherited), inherited is not None
        self._listener, self._arena, self._launch, self._runtime = listener, arena, launch, launch.runtime
        self._clock = WakingClock()
        self._now = self._next_tick = self._wanted_at = 0.0
        self._stopping = False
        self._poller = select.epoll()
        self._clients: dict[int, Client] = {}
        self._collector = Collector(self._runtime)
        self._address = Path(launch.address)
        self._bound = stamp(self._address)
        self._worker_socket = self._address.with_suffix(f".{secrets.token_hex(3)}.zmq")
        self._endpoint = f"ipc://{self._worker_socket}"
        self._tuner = Tuner(self._runtime, usable_cores(), _MEMORY_SHARE * available_memory())
        self._local_workers = LocalWorkers(self._spawn, self._endpoint, self._runtime, self._tuner.workers)
        self._monitor = Monitor(launch, self._collector, self._local_workers, self._clients, self._tuner)
        self._measurements = Measurements(self._collector, self._monitor, self._local_workers)
        self._distrusted: dict[WorkerId, str] = {}  # until they are expelled
        self._catalogue: Catalogue | None = None
        self._indexer: Child | None = None
        self._index_tries = 0
        self._remote_workers: RemoteWorkers | None = None
        self._exporter: Exporter | None = None

    def run(self) -> None:
        """Until it is stopped or no longer wanted. Raises PrefetchError if it cannot go on."""
        self._watch_listener()
        farewell = None
        try:
            with ExitStack() as resources:
                resources.callback(self._end_children)
                self._tend_indexer()  # before any thread starts: see `Spawner`
                self._local_workers.fill(self._now)
                self._open(resources)
                while not self._stopping:
                    self._turn()
        except Exception as error:
            farewell = Failure.of(error)
            raise
        finally:
            with suppress(DaemonError), discovery.locked(self._address.parent):
                if stamp(self._address) == self._bound:  # it may have been deleted, and taken by another daemon
                    discovery.clear(self._address)
                self._worker_socket.unlink(missing_ok=True)
            self._accept()
            if farewell:
                for client in self._clients.values():
                    client.send(Refused(farewell))

    def _open(self, resources: ExitStack) -> None:
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        self._poller.register(self._signals, select.EPOLLIN)

        # ZeroMQ decrypts in its I/O threads, and one is too few for a fast link.
        context: zmq.Context[Any] = zmq.Context(io_threads=1 + usable_cores() // 4 if self._runtime.remote else 1)
        resources.callback(context.destroy, linger=0)
        self._ports = [WorkerSocket(context, self._endpoint)]
        if self._runtime.remote:
            self._remote_workers = RemoteWorkers(context, self._runtime.remote, self._launch, self._arena)
            resources.callback(self._remote_workers.close)
        if self._runtime.metrics:
            self._exporter = Exporter(self._runtime.metrics)
        self._poller.register(self._ports[0].fileno(), select.EPOLLIN)

    def _end_children(self) -> None:
        if self._indexer:
            self._indexer.kill()
            self._indexer.reap()
        self._local_workers.close()
        end_picture_cache_if_unused()

    def _turn(self) -> None:
        if self._now >= self._next_tick:
            self._tend()
        heard = [self._hear_workers(port) for port in self._ports]
        ready = self._poller.poll(0 if any(heard) else max(self._next_tick - self._now, 0))
        self._now = self._clock()
        for fd, readiness in ready:
            if client := self._clients.get(fd):
                if readiness & select.EPOLLOUT:
                    client.flush()
                self._hear_client(client)
            elif fd == self._listener.fileno():
                self._accept()
            elif fd == self._signals:
                os.read(fd, 4096)
                self._next_tick = self._now
            elif self._remote_workers and fd == self._remote_workers.intake.fileno():
                for worker, report, copy, backlog in self._remote_workers.intake.ended():
                    self._shard_copied(worker, report, copy.result)
                    for message in backlog:
                        self._hear_guest(worker, *message)
        if self._distrusted:
            self._expel_the_distrusted()

    def _feed(self, event: events.Event) -> None:
        for command in self._collector.handle(event, self._now):
            match command:
                case events.Assign(worker, task):
                    self._ports[worker not in self._local_workers.children].send(worker, task)
                case events.Tell(session, reply):
                    self._clients[session].send(reply)
                case events.Free(slot):
                    self._arena.free(slot)
                case events.Dismiss(worker):
                    self._local_workers.dismiss(worker, self._now)
                case events.Distrust(worker, what):
                    self._distrusted[worker] = what

    def _expel_the_distrusted(self) -> None:
        remote_workers = self._remote_workers
        assert remote_workers
        for worker in self._distrusted.keys() - remote_workers.intake.backlogs.keys():
            what = self._distrusted.pop(worker)
            if worker in remote_workers.guests:
                self._part_with(remote_workers.distrust(worker, what))
                for session in self._collector.sessions:
                    self._clients[session].send(protocol.Notice(remote_workers.refusal))

    # The passing of time

    def _tend(self) -> None:
        now, collector = self._now, self._collector
        self._next_tick = now + _TICK
        self._restore_sockets()
        if self._catalogue is None:
            self._tend_indexer()
        if self._tuner.adapts and (measurement := self._measurements.at(now)):
            before = self._tuner.workers, self._tuner.depth
            self._tuner.read(measurement)
            if before != (self._tuner.workers, self._tuner.depth):
                log.info("%s", self._tuner.changes[-1])
        self._local_workers.size, collector.depth = self._tuner.workers, self._tuner.depth
        keepers: list[LocalWorkers | RemoteWorkers] = (
            [self._local_workers, self._remote_workers] if self._remote_workers else [self._local_workers]
        )
        for keeper in keepers:
            for event in keeper.tend(now, lambda worker: bool(collector.current_task(worker))):
                self._part_with(event)
        self._feed(events.Tick(now))
        self._monitor.tick(now)
        if self._exporter and (not self._exporter.report or now - self._exporter.report["uptime_s"] >= 1):
            self._exporter.report = self._monitor.report(now, self._remote_workers)
        if self._monitor.is_wanted():
            self._wanted_at = now
        self._stopping |= now - self._wanted_at > _LINGER or (self._is_a_fork and not self._clients and now > 0)

    def _restore_sockets(self) -> None:
        """Cleaners of /tmp delete them, and new workers and trainers could then not connect."""
        if self._address.exists() and self._worker_socket.exists():
            return
        with discovery.locked(self._address.parent):
            if not self._worker_socket.exists():
                self._ports[0].bind(self._endpoint)
            if not self._address.exists():
                self._accept()
                self._poller.unregister(self._listener)
                self._listener.close()
                self._listener, self._bound = discovery.listen(self._address), stamp(self._address)
                self._watch_listener()

    def _watch_listener(self) -> None:
        self._listener.setblocking(False)
        self._poller.register(self._listener, select.EPOLLIN)

    def _part_with(self, event: events.Lost | events.Retiring) -> None:
        if self._collector.knows(event.worker):
            self._feed(event)
        if isinstance(event, events.Lost):
            self._monitor.workers.pop(event.worker, None)

    def _tend_indexer(self) -> None:
        if self._indexer is None:
            self._indexer = Child(self._spawn, INDEXER_SEAT, self._now, "prefetch.workers.process.indexer")
            self._index_tries += 1
        elif cause := self._indexer.ending(self._now, True, self._runtime.timeout):
            indexer, self._indexer = self._indexer, None
            if indexer.succeeded:
                self._serve(self._arena.read(STREAMS_SLOT))
            elif self._index_tries == _INDEX_TRIES or "runtime.timeout" in cause:
                raise DaemonError(f"The process that lists {indexer.progress_slot.read()[1] or 'the samples'} {cause}.")

    def _serve(self, catalogue: Catalogue | Failure) -> None:
        if isinstance(catalogue, Failure):
            raise catalogue.error()
        self._catalogue = catalogue
        self._monitor.workers = {worker: Meter(self._now) for worker in self._monitor.workers}  # they have only waited
        for name, info in catalogue.streams.items():
            self._monitor.streams[name], self._monitor.dtypes[name] = Meter(self._now), info.output.dtype
            log.info("Serving %s: %d samples.", name, info.samples)
            for note in info.notes:
                log.warning("%s", note)
        if self._remote_workers:
            self._ports.append(self._remote_workers.port)
            self._poller.register(self._remote_workers.port.fileno(), select.EPOLLIN)
            self._poller.register(self._remote_workers.intake.fileno(), select.EPOLLIN)
        for client in list(self._clients.values()):
            if client.hello:
                self._guarded(client, client.hello)

    # Workers

    def _hear_workers(self, port: WorkerSocket) -> bool:
        """Whether there may be more to hear."""
        for _ in range(_BURST):
            message = port.receive()
            if message is None:
                return False
            worker, report, shard = message
            self._now = self._clock()
            if port is not self._ports[0]:
                self._hear_guest(worker, report, shard)
            elif isinstance(report, protocol.Idle):
                if self._local_workers.join(worker):
                    self._join(events.Joined(worker))
            elif worker in self._local_workers.children and (task := self._collector.current_task(worker)):
                self._local_workers.note_shard(worker)
                self._take_result(worker, task, report, shard)
        return True

    def _join(self, event: events.Joined) -> None:
        self._monitor.workers[event.worker] = Meter(self._now)
        self._feed(event)

    def _hear_guest(self, worker: WorkerId, report: protocol.Report | None, shard: memoryview | None) -> None:
        remote_workers = self._remote_workers
        assert remote_workers and self._catalogue
        if worker in remote_workers.intake.backlogs:
            remote_workers.intake.backlogs[worker].append((report, shard))
            return
        if worker not in remote_workers.guests:
            if not isinstance(report, protocol.Apply) or worker[0]:  # only ZeroMQ's own identities start with 0
                remote_workers.port.send(worker, protocol.Stranger())
            elif joined := remote_workers.admit(worker, report, self._catalogue.facts, self._now):
                self._join(joined)
            return
        task = self._collector.current_task(worker)
        whole = isinstance(report, protocol.Done) and shard is not None and len(shard) == report.size
        if isinstance(report, protocol.Idle):
            if not task:
                remote_workers.guests[worker].heard_at = self._now
        elif task and (whole or isinstance(report, Failure)):
            remote_workers.guests[worker].heard_at = self._now
            self._take_result(worker, task, report, shard)
        else:
            self._part_with(remote_workers.expel(worker, "sent a malformed message"))

    def _take_result(
        self, worker: WorkerId, task: protocol.Assignment, report: protocol.Report | None, shard: memoryview | None
    ) -> None:
        match report:
            case protocol.Done() if shard is None:
                self._shard_copied(worker, report, lambda: None)
            case protocol.Done():
                assert shard is not None
                copy = partial(self._arena.write, task.slot, shard, task.reserved, task.spare)
                if self._remote_workers and worker in self._remote_workers.guests:
                    self._remote_workers.intake.start(worker, report, copy)
                else:
                    self._shard_copied(worker, report, copy)
            case protocol.NoRoom():
                self._feed(events.OutOfMemory(worker, report.reason))
            case Failure():
                log.warning("%s", report.message)
                self._feed(events.Failed(worker, report))

    def _shard_copied(self, worker: WorkerId, report: protocol.Done, outcome: Callable[[], None]) -> None:
        task = self._collector.current_task(worker)
        assert task
        try:
            outcome()
        except NoRoomError as error:
            self._feed(events.OutOfMemory(worker, str(error)))
        else:
            self._feed(events.Finished(worker, report.size, report.credits, report.digest))
            self._monitor.shard_made(worker, task.stream, report, self._now)

    # Trainers and commands

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = Client(self._listener.accept()[0], self._poller)
                self._clients[client.id] = client
                if not client.is_owner:
                    self._drop(client, DaemonError("This daemon belongs to another user."))

    def _drop(self, client: Client, error: PrefetchError | None = None) -> None:
        if error:
            client.send(Refused(Failure.of(error)))
        if client.id in self._collector.sessions:
            self._feed(events.Detached(client.id))
            del self._monitor.sessions[client.id]
        self._monitor.tracers = [other for other in self._monitor.tracers if other is not client]
        self._collector.is_traced = bool(self._monitor.tracers)
        self._clients.pop(client.id).close()

    def _hear_client(self, client: Client) -> None:
        try:
            message = client.receive()
        except BadMessageError as error:
            self._drop(client, DaemonError(str(error)))
        except OSError:
            self._drop(client)
        else:
            if message is not None:
                self._guarded(client, message)

    def _guarded(self, client: Client, message: protocol.ClientMessage) -> None:
        try:
            self._answer(client, message)
        except PrefetchError as error:
            self._drop(client, error)

    def _answer(self, client: Client, message: protocol.ClientMessage) -> None:
        attached = client.id in self._collector.sessions
        match message:
            case protocol.Ask() if attached:
                if message.released or message.taken is not None:
                    self._feed(events.Released(client.id, message.released, message.taken))
                if message.request:
                    self._feed(events.Asked(client.id, message.ticket, message.request, self._now, message.local_only))
                if message.local_only and self._remote_workers:
                    self._remote_workers.refusal = self._remote_workers.refusal or _NONSENSE
                if message.taken is not None:
                    self._monitor.shard_taken(client.id, message, self._now)
            case protocol.Ping():
                if attached and message.needed is not None:
                    self._feed(events.Needed(client.id, message.needed))
                client.send(protocol.Pong(self._indexer.progress_slot.read()[1] if self._indexer else ""))
            case protocol.Hello() if not attached:
                self._greet(client, message)
            case protocol.Leave():
                client.holds_daemon = False
                self._stopping |= self._is_a_fork  # it has only this trainer
            case protocol.Hold():
                client.holds_daemon = True
            case protocol.GetStatus():
                client.send(protocol.StatusReply(self._monitor.report(self._now, self._remote_workers)))
            case protocol.Scale():
                self._scale(message)
                client.send(protocol.Pong())
            case protocol.GetTimelines():
                client.send(protocol.Pong())
                self._monitor.tracers.append(client)
                self._collector.is_traced = True
            case protocol.Stop():
                self._stopping = True
            case _:
                raise DaemonError(f"The message {type(message).__name__} is out of turn.")

    def _greet(self, client: Client, hello: protocol.Hello) -> None:
        if hello.version != VERSION:
            raise DaemonError(f"The daemon runs prefetchd {VERSION}, and this program {hello.version:.40}. Restart it.")
        client.hello, client.holds_daemon, self._wanted_at = hello, True, self._now
        if self._catalogue:
            stream = choose_stream(hello.stream, list(self._catalogue.streams))
            cheap_starts = self._catalogue.streams[stream].cheap_starts
            self._feed(events.Attached(client.id, stream, hello.rank, hello.world_size, cheap_starts))
            self._monitor.sessions[client.id] = Meter(self._now)
            window = self._collector.window(self._collector.sessions[client.id])
            warning = self._remote_workers.warning if self._remote_workers else ""
            welcome = protocol.Welcome(stream, window, self._runtime.timeout, self._runtime.share > 1, warning)
            client.send(welcome, [self._arena.fileno()])

    def _scale(self, message: protocol.Scale) -> None:
        if message.depth:
            self._tuner.fix("depth", message.depth)
        if message.workers is None:
            pass
        elif message.ray and self._remote_workers:
            self._remote_workers.scale_ray(message.workers)
        elif message.ray:
            raise ConfigError("Workers on Ray need runtime.remote, and this daemon's config has none.")
        elif message.workers:
            self._tuner.fix("workers", message.workers)
        else:
            raise ConfigError("A daemon needs at least 1 worker of its own.")
        self._tend()
