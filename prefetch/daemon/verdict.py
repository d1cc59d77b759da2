"""Turns a status report into one sentence: what limits training, and what to try."""

from prefetch.ipc.status import Status, StreamStatus, Verdict

_FED = 0.05  # a trainer that waits for less than this share of its time is fed
_SATURATED = 0.75
_LAGGING = 0.75  # of the fastest rank's pace


def verdict(report: Status) -> Verdict:
    code, text = _judge(report)
    return {"code": code, "text": text}


def _judge(report: Status) -> tuple[str, str]:
    streams = {name: s for name, s in report["streams"].items() if any(rank["steps_per_s"] for rank in s["ranks"])}
    if not streams:
        return "idle", "No trainer is taking batches."
    name, stream = max(streams.items(), key=lambda item: max(rank["waiting"] for rank in item[1]["ranks"]))
    ranks, workers = stream["ranks"], report["workers"]

    slowest = min(ranks, key=lambda rank: rank["steps_per_s"])
    peers = [r for r in ranks if r["world_size"] == slowest["world_size"] and r["rank"] != slowest["rank"]]
    pace = max((rank["steps_per_s"] for rank in peers), default=0)
    if slowest["steps_per_s"] < _LAGGING * pace and slowest["waiting"] < _FED:
        return "rank", (
            f"Rank {slowest['rank']} of {name} lags, at {slowest['steps_per_s']:.1f} steps/s against {pace:.1f}, "
            f"although its batches are ready: look at its GPU and at what else process {slowest['pid']} does."
        )

    waiting = max(rank["waiting"] for rank in ranks)
    busy = sum(worker["busy"] for worker in workers) / max(len(workers), 1)
    if waiting < _FED:
        return "trainer", (
            f"The trainer is the bottleneck, and the loader could go {1 / max(busy, 0.01):.1f} times as fast: "
            "tune the model, not the loader."
        )
    waits = f"Training waits for {name} {waiting:.0%} of the time"
    local = [worker for worker in workers if worker["kind"] == "local"]
    if len(local) < len(workers) and report["remote_mb_per_s"] > 0 and stream["mb_per_image"] > 2 and busy < _SATURATED:
        return "network", (
            f"{waits} while remote workers send {stream['mb_per_image']:.0f} MB an image: they pay off with "
            "output.dtype: uint8, normalised on the GPU."
        )
    if busy < _SATURATED:
        return "queue", (
            f"{waits} although workers are only {busy:.0%} busy, so the queue is too shallow for the bursts: "
            f"try `prefetchd scale {report['pid']} {len(local)} --depth {4 * report['depth']}`."
        )
    working = sum(stream["stage_ms"].values())
    if stream["stage_ms"]["read"] > working / 2 and stream["cpu_ms"] < working / 2:
        return "storage", (
            f"{waits} because storage is slow ({stream['stage_ms']['read']:.0f} ms an image): add a cache on a local "
            "disk, or more workers."
        )
    if len(local) < report["cores"]:
        return (
            "cpu",
            f"{waits} because workers are short of CPU: try `prefetchd scale {report['pid']} {report['cores']}`.",
        )
    return "cpu", (
        f"{waits} because workers are short of CPU and all {report['cores']} cores are in use: {_offloading(stream)}"
        "`prefetchd tune` measures cheaper settings."
    )


def _offloading(stream: StreamStatus) -> str:
    """The level that would take the largest stage off the workers, unless it is set or cannot help."""
    stages, level = stream["stage_ms"], stream["offload"]
    largest = max(stages, key=stages.__getitem__)
    if level == "decode" or stream["kept_in_workers"] or not stream["decodes"] or largest not in ("decode", "write"):
        return ""
    better = "decode" if largest == "decode" or level == "resize" else "resize"
    return f'offload="{better}" gives that work to the GPU, and '
