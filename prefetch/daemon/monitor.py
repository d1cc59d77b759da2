"""What the daemon measures, and the status report that it makes of it."""

import os
from collections.abc import Mapping

from prefetch.daemon.clients import Client
from prefetch.daemon.collector import Collector
from prefetch.daemon.events import WorkerId
from prefetch.daemon.local_workers import LocalWorkers
from prefetch.daemon.remote_workers import RemoteWorkers
from prefetch.daemon.tuner import Tuner
from prefetch.daemon.verdict import verdict
from prefetch.ipc.keeper_connection import picture_cache_size
from prefetch.ipc.protocol import Ask, Done, Launch, Timeline
from prefetch.ipc.status import RankStatus, Status, StreamStatus, WorkerKind, WorkerStatus
from prefetch.system.meter import STAGES, Meter
from prefetch.system.resources import usable_cores
from prefetch.version import VERSION

_STAGE_KEYS = [f"seconds.{stage}" for stage in STAGES]
_WARM_UP = 3  # steps, in which a device compiles its kernel
_MOST_WORKERS_SHOWN = 1200  # a report has to fit a message


class Monitor:
    def __init__(
        self, launch: Launch, collector: Collector, pool: LocalWorkers, clients: Mapping[int, Client], tuner: Tuner
    ) -> None:
        self.dtypes: dict[str, str] = {}  # of each stream
        self.tracers: list[Client] = []
        self._tuner = tuner
        self.streams: dict[str, Meter] = {}
        self.sessions: dict[int, Meter] = {}
        self.workers: dict[WorkerId, Meter] = {}
        self._launch, self._collector, self._local_workers, self._clients = launch, collector, pool, clients
        self._cores = usable_cores()

    def shard_made(self, worker: WorkerId, stream: str, done: Done, now: float) -> None:
        counts = done.counts
        self.streams[stream].add(counts, done.slowest)
        self.streams[stream].totals["bytes"] += done.size
        totals = self.workers[worker].totals
        totals["busy"] += sum([counts.get(key, 0) for key in _STAGE_KEYS])
        totals["cpu"] += counts.get("cpu", 0)
        totals["bytes"] += done.size
        totals["shards"] += 1
        totals["running"] += counts.get("cpu", 0) + counts.get("runnable", 0)
        if self.tracers:
            child = self._local_workers.children.get(worker)
            track = f"worker {child.process.pid}" if child else f"remote worker {worker.hex()}"
            self._trace(Timeline(track, now, [(name, now + a, now + b, about) for name, a, b, about in done.spans]))
            for session in self._collector.sessions:
                self._trace_rank(session, now, 0)

    def _trace(self, timeline: Timeline) -> None:
        for client in self.tracers:
            if not client.is_congested:  # one that has stopped reading must not fill our memory
                client.send(timeline)

    def _trace_rank(self, id_: int, now: float, waited: float, finishing: float = 0) -> None:
        session = self._collector.sessions[id_]
        track = f"{session.lane.stream} rank {session.lane.rank}, process {self._clients[id_].pid}"
        spans = [("waiting", now - waited, now, f"batch {self.sessions[id_].totals['steps']:.0f}")] if waited else []
        if finishing:  # it is reported a step late
            start = self._clients[id_].took_at
            spans.insert(0, ("device", start, max(min(start + finishing, now - waited), start), ""))
        counters = {"ready": (ready := session.ready()), "in the making": len(list(session.awaited())) - ready}
        self._trace(Timeline(track, now, spans, counters))

    def shard_taken(self, session: int, ask: Ask, now: float) -> None:
        totals = self.sessions[session].totals
        # The wait for a session's first shard is start-up, and says nothing about its pace.
        totals["waited"] += ask.waited if totals["steps"] else 0
        totals["finishing"] += ask.finishing if totals["steps"] > _WARM_UP else 0
        totals["steps"] += 1
        if self.tracers:
            self._trace_rank(session, now, ask.waited, ask.finishing)
        self._clients[session].took_at = now
        self._clients[session].waiting.note_step(ask.waited, now)
        sessions = self._collector.sessions.items()
        self._collector.awaited_streams = {
            one.lane.stream for id_, one in sessions if self._clients[id_].waiting.matters
        }

    def tick(self, now: float) -> None:
        for meter in (*self.streams.values(), *self.sessions.values(), *self.workers.values()):
            meter.tick(now)

    def is_wanted(self) -> bool:
        return self._launch.stays or any(client.holds_daemon for client in self._clients.values())

    def report(self, now: float, remote_workers: RemoteWorkers | None) -> Status:
        launch, guests = self._launch, remote_workers.guests if remote_workers else {}
        workers: list[WorkerStatus] = []
        for id_, child in self._local_workers.children.items():
            if not child.retiring:
                workers.append(self._worker(id_, child.process.pid, "local", now))
                workers[-1]["private_mb"] = child.private_memory() / 1e6
        for id_, guest in guests.items():
            said = guest.application
            workers.append(self._worker(id_, said.pid, "ray" if said.on_ray else "remote", now))
            workers[-1]["host"] = said.host
        report: Status = {
            "name": launch.name,
            "pid": os.getpid(),
            "version": VERSION,
            "state": "ending" if not self.is_wanted() else "serving" if self.streams else "starting",
            "log": launch.log,
            "uptime_s": now,
            "transport": launch.runtime.transport,
            "depth": self._collector.depth,
            "adapts": self._tuner.adapts,
            "changes": list(self._tuner.changes),
            "late_shards": self._collector.late_shards,
            "cores": self._cores,
            "shared_mb": self._collector.reserved / 1e6,
            "picture_cache_mb": picture_cache_size() / 1e6,
            "remote_mb_per_s": sum(self.workers[id_].rates(now)["bytes"] for id_ in guests) / 1e6,
            "remote_trouble": remote_workers.trouble if remote_workers else "",
            "restarts": self._local_workers.restarts,
            "workers": workers[:_MOST_WORKERS_SHOWN],
            "streams": {name: self._stream(name, now) for name in self.streams},
            "verdict": {"code": "", "text": ""},
        }
        report["verdict"] = verdict(report)
        return report

    def _worker(self, worker: WorkerId, pid: int, kind: WorkerKind, now: float) -> WorkerStatus:
        meter = self.workers.get(worker) or Meter(now)
        rates, shards = meter.rates(now), int(meter.totals["shards"])
        return {"pid": pid, "kind": kind, "busy": min(rates["busy"], 1.0), "cpu": rates["cpu"], "shards": shards}

    def _stream(self, name: str, now: float) -> StreamStatus:
        ranks: list[RankStatus] = []
        for id_, session in self._collector.sessions.items():
            client, meter = self._clients[id_], self.sessions[id_]
            if session.lane.stream == name and client.holds_daemon:
                rates = meter.rates(now)
                ranks.append(
                    {
                        "rank": session.lane.rank,
                        "world_size": session.lane.world_size,
                        "pid": client.pid,
                        "steps": int(meter.totals["steps"]),
                        "steps_per_s": rates["steps"],
                        "waiting": min(rates["waited"], 1.0),
                        "finishing": min(rates["finishing"], 1.0),
                        "queued": session.ready(),
                        "queue_size": self._collector.window(session),
                    }
                )
        totals = self.streams[name].totals
        return {
            **self.streams[name].stream_report(now),
            "mb_per_image": totals["bytes"] / (totals["samples"] or 1) / 1e6,
            "dtype": self.dtypes[name],
            "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
        }
