"""The status report as a Prometheus endpoint."""

from collections.abc import Iterator
from typing import Any

from prefetch.errors import ConfigError
from prefetch.ipc.status import Status

_DAEMON = {
    "restarts": "Workers replaced",
    "shared_mb": "Shared memory in slots",
    "remote_mb_per_s": "Taken in over TCP",
}
_WORKER = {"busy": "Share of time on tasks", "cpu": "Cores in use", "private_mb": "Private memory"}
_STREAM = {
    "images": "Images made",
    "images_per_s": "Images made a second",
    "padding_waste": "Share of pixels that are padding",
    "cache_hits": "Records found in the cache",
    "cache_misses": "Records missing from the cache",
    "bad_samples": "Stand-ins used",
}
_RANK = {"steps": "Batches taken", "waiting": "Share of time spent waiting for data", "queued": "Batches ready"}
_COUNTERS = {"restarts", "images", "cache_hits", "cache_misses", "bad_samples", "steps"}


class Exporter:
    """Serves `report`, which the daemon replaces every second, from a thread."""

    def __init__(self, address: int | str) -> None:
        self.report: Status | None = None
        host, _, port = str(address).rpartition(":")
        try:
            from prometheus_client import CollectorRegistry, start_http_server

            registry = CollectorRegistry()
            registry.register(self)
            start_http_server(int(port), host or "127.0.0.1", registry)
        except ImportError:
            raise ConfigError("runtime.metrics needs an extra: pip install 'prefetchd[metrics]'.") from None
        except (OSError, OverflowError) as error:
            raise ConfigError(f"runtime.metrics is {address}, which cannot be used: {error}.") from None

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        report = self.report
        if report is None:
            return

        def families(prefix: str, texts: dict[str, str], labels: list[str], rows: list[Any]) -> Iterator[Any]:
            for key, text in texts.items():
                kind = CounterMetricFamily if key in _COUNTERS else GaugeMetricFamily
                family = kind(f"prefetchd_{prefix}{key}", text, labels=["daemon", *labels])
                for row in rows:
                    if key in row:
                        family.add_metric([report["name"], *(str(row.get(label, "")) for label in labels)], row[key])
                yield family

        streams = [{**stream, "stream": name} for name, stream in report["streams"].items()]
        ranks = [{**rank, "stream": name} for name, stream in report["streams"].items() for rank in stream["ranks"]]
        stages = [
            {"stream": name, "stage": k, "ms": ms}
            for name, s in report["streams"].items()
            for k, ms in s["stage_ms"].items()
        ]
        yield from families("", _DAEMON, [], [report])
        yield from families("worker_", _WORKER, ["host", "pid"], report["workers"])
        yield from families("", _STREAM, ["stream"], streams)
        yield from families("stage_", {"ms": "Time an image"}, ["stream", "stage"], stages)
        yield from families("rank_", _RANK, ["stream", "rank", "pid"], ranks)
