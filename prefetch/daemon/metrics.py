"""The status report as a Prometheus endpoint."""

from collections.abc import Iterator
from typing import Any

from prefetch.errors import ConfigError
from prefetch.ipc.status import Status
from prefetch.system.terminal import printable_lines

# By each figure's key in the status: its metric's name, the factor to that name's unit, and its help.
Metrics = dict[str, tuple[str, float, str]]

_DAEMON: Metrics = {
    "restarts": ("restarts_total", 1, "Workers replaced"),
    "late_shards": ("late_shards_total", 1, "Shards that another worker made sooner"),
    "depth": ("depth", 1, "Batches kept ready for each rank"),
    "shared_mb": ("shared_bytes", 1e6, "Shared memory in slots"),
    "picture_cache_mb": ("picture_cache_bytes", 1e6, "Memory in the picture cache"),
    "remote_mb_per_s": ("remote_bytes_per_second", 1e6, "Taken in over TCP"),
}
_WORKER: Metrics = {
    "busy": ("worker_busy_ratio", 1, "Share of time on tasks"),
    "cpu": ("worker_cpu_ratio", 1, "Cores in use"),
    "private_mb": ("worker_private_bytes", 1e6, "Private memory"),
}
_STREAM: Metrics = {
    "images": ("images_total", 1, "Images made"),
    "images_per_s": ("images_per_second", 1, "Images made a second"),
    "padding_waste": ("padding_ratio", 1, "Share of pixels that are padding"),
    "cache_hits": ("cache_hits_total", 1, "Records found in the cache"),
    "cache_misses": ("cache_misses_total", 1, "Records missing from the cache"),
    "picture_cache_hits": ("picture_cache_hits_total", 1, "Images found in the picture cache"),
    "picture_cache_misses": ("picture_cache_misses_total", 1, "Images missing from the picture cache"),
    "bad_samples": ("bad_samples_total", 1, "Substitutes used"),
}
_STAGE: Metrics = {"ms": ("stage_seconds", 1e-3, "Time an image")}
_RANK: Metrics = {
    "steps": ("rank_steps_total", 1, "Batches taken"),
    "waiting": ("rank_waiting_ratio", 1, "Share of time spent waiting for data"),
    "queued": ("rank_queued_batches", 1, "Batches ready"),
}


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

        def families(metrics: Metrics, labels: list[str], rows: list[Any]) -> Iterator[Any]:
            for key, (name, factor, text) in metrics.items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"prefetchd_{name}", text, labels=["daemon", *labels])
                for row in rows:
                    if key in row:
                        values = [report["name"], *(row.get(label, "") for label in labels)]
                        # The format has an escape of its own for a line break.
                        family.add_metric([printable_lines(str(value)) for value in values], factor * row[key])
                yield family

        streams = [{**stream, "stream": name} for name, stream in report["streams"].items()]
        ranks = [{**rank, "stream": name} for name, stream in report["streams"].items() for rank in stream["ranks"]]
        stages = [
            {"stream": name, "stage": k, "ms": ms}
            for name, s in report["streams"].items()
            for k, ms in s["stage_ms"].items()
        ]
        yield from families(_DAEMON, [], [report])
        yield from families(_WORKER, ["host", "pid"], report["workers"])
        yield from families(_STREAM, ["stream"], streams)
        yield from families(_STAGE, ["stream", "stage"], stages)
        yield from families(_RANK, ["stream", "rank", "pid"], ranks)
