"""What the daemon measures, and the status report that it makes of it."""

import os
from collections.abc import Mapping
from typing import Any

from prefetch.daemon.clients import Client
from prefetch.daemon.collector import Collector
from prefetch.daemon.events import WorkerId
from prefetch.daemon.gateway import Gateway
from prefetch.daemon.ledger import Stage
from prefetch.daemon.pool import Pool
from prefetch.daemon.verdict import verdict
from prefetch.machine import usable_cores
from prefetch.meter import STAGES, Meter
from prefetch.protocol import Done, Launch
from prefetch.version import VERSION

_STAGE_KEYS = [f"seconds.{stage}" for stage in STAGES]
_MOST_WORKERS_SHOWN = 1200  # a report has to fit a message


class Monitor:
    def __init__(self, launch: Launch, collector: Collector, pool: Pool, clients: Mapping[int, Client]) -> None:
        self.streams: dict[str, Meter] = {}
        self.sessions: dict[int, Meter] = {}
        self.workers: dict[WorkerId, Meter] = {}
        self._launch, self._collector, self._pool, self._clients = launch, collector, pool, clients
        self._cores = usable_cores()

    def shard_made(self, worker: WorkerId, stream: str, done: Done) -> None:
        counts = done.counts
        self.streams[stream].add(counts, done.slowest)
        self.streams[stream].totals["bytes"] += done.size
        totals = self.workers[worker].totals
        totals["busy"] += sum([counts.get(key, 0) for key in _STAGE_KEYS])
        totals["cpu"] += counts.get("cpu", 0)
        totals["bytes"] += done.size
        totals["shards"] += 1

    def shard_taken(self, session: int, waited: float) -> None:
        totals = self.sessions[session].totals
        # The wait for a session's first shard is start-up, and says nothing about its pace.
        totals["waited"] += waited if totals["steps"] else 0
        totals["steps"] += 1

    def tick(self, now: float) -> None:
        for meter in (*self.streams.values(), *self.sessions.values(), *self.workers.values()):
            meter.tick(now)

    def is_wanted(self) -> bool:
        return self._launch.stays or any(client.holds_daemon for client in self._clients.values())

    def report(self, now: float, gateway: Gateway | None) -> dict[str, Any]:
        launch, guests = self._launch, gateway.guests if gateway else {}
        workers = [
            {"pid": child.process.pid, "kind": "local", "private_mb": child.private_memory() / 1e6}
            | self._load(id_, now)
            for id_, child in self._pool.children.items()
            if not child.retiring
        ]
        for id_, guest in guests.items():
            said = guest.application
            workers.append(
                {"pid": said.pid, "kind": "ray" if said.on_ray else "remote", "host": said.host} | self._load(id_, now)
            )
        report = {
            "name": launch.name,
            "pid": os.getpid(),
            "version": VERSION,
            "state": "ending" if not self.is_wanted() else "serving" if self.streams else "starting",
            "log": launch.log,
            "uptime_s": now,
            "transport": launch.runtime.transport,
            "depth": self._collector.depth,
            "cores": self._cores,
            "shared_mb": self._collector.reserved / 1e6,
            "remote_mb_per_s": sum(self.workers[id_].rates(now)["bytes"] for id_ in guests) / 1e6,
            "remote_trouble": gateway.trouble if gateway else "",
            "restarts": self._pool.restarts,
            "workers": workers[:_MOST_WORKERS_SHOWN],
            "streams": {name: self._stream(name, now) for name in self.streams},
        }
        return report | {"verdict": verdict(report)}

    def _load(self, worker: WorkerId, now: float) -> dict[str, Any]:
        meter = self.workers.get(worker) or Meter(now)
        rates = meter.rates(now)
        return {"busy": min(rates["busy"], 1.0), "cpu": rates["cpu"], "shards": int(meter.totals["shards"])}

    def _stream(self, name: str, now: float) -> dict[str, Any]:
        ranks = []
        for id_, session in self._collector.sessions.items():
            client, meter = self._clients[id_], self.sessions[id_]
            if session.lane.stream == name and client.holds_daemon:
                rates = meter.rates(now)
                ready = sum(
                    ticket > client.taken and work.stage is Stage.READY for ticket, work in session.tickets.items()
                )
                ranks.append(
                    {
                        "rank": session.lane.rank,
                        "world_size": session.lane.world_size,
                        "pid": client.pid,
                        "steps": int(meter.totals["steps"]),
                        "steps_per_s": rates["steps"],
                        "waiting": min(rates["waited"], 1.0),
                        "queued": ready,
                        "queue_size": self._collector.window(session),
                    }
                )
        totals = self.streams[name].totals
        return self.streams[name].stream_report(now) | {
            "mb_per_image": totals["bytes"] / (totals["samples"] or 1) / 1e6,
            "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
        }
