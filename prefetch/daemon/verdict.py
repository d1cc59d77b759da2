"""Turns a status report into one sentence: what limits training, and what to try."""

from prefetch.config.sections import MAX_DEPTH
from prefetch.ipc.status import Status, StreamStatus, Verdict
from prefetch.system.meter import FED

_SATURATED = 0.75
_UNUSED = 0.5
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
    if slowest["steps_per_s"] < _LAGGING * pace and slowest["waiting"] < FED:
        return "rank", (
            f"Rank {slowest['rank']} of {name} lags, at {slowest['steps_per_s']:.1f} steps/s against {pace:.1f}, "
            f"although its batches are ready: look at its GPU and at what else process {slowest['pid']} does."
        )

    waiting = max(rank["waiting"] for rank in ranks)
    finishing, level = max((rank["finishing"], str(s["offload"])) for s in streams.values() for rank in s["ranks"])
    if finishing > max(waiting, FED):
        lower = {"decode": 'offload="resize"', "resize": 'offload="normalize"'}.get(level)
        return "device", (
            f"Training waits {finishing:.0%} of the time for batches to be copied and finished on its device: "
            f"try {lower or 'fewer masks or smaller images'}."
        )
    local = [worker for worker in workers if worker["kind"] == "local"]
    busy = sum(worker["busy"] for worker in local) / max(len(local), 1)
    if waiting < FED:
        headroom = max(report["cores"] / max(len(local), 1), 1) if "workers" in report["adapts"] else 1
        return "trainer", (
            f"The trainer is the bottleneck, and the loader could go {headroom / max(busy, 0.01):.1f} times as fast: "
            "tune the model, not the loader."
        )
    waits = f"Training waits for {name} {waiting:.0%} of the time"
    remote = [worker["busy"] for worker in workers if worker["kind"] != "local"]
    if remote and busy >= _SATURATED and sum(remote) / len(remote) < _UNUSED:
        is_lean = stream["dtype"] == "uint8" or stream["offload"]
        remedy = "a faster link, or more cores here" if is_lean else 'output.dtype: uint8 or offload="resize"'
        return "network", (
            f"{waits} while remote workers mostly wait for the network, at {stream['mb_per_image']:.2g} MB an image: "
            f"they need {remedy}."
        )
    if busy < _SATURATED:
        idle = f"workers are only {busy:.0%} busy, as work comes in bursts"
        return "queue", f"{waits} although {idle}: {_deeper(report)}."
    if stream["blocked_ms"] > sum(stream["stage_ms"].values()) / 2:
        is_reading = stream["stage_ms"]["read"] > stream["blocked_ms"] / 2
        remedies = ["a cache on a local disk"] * (not stream["cache_hits"] and not stream["cache_misses"])
        remedies += ["more workers, or workers: auto"] * ("workers" not in report["adapts"])
        return "storage", (
            f"{waits} because {'storage is slow' if is_reading else 'your own code waits for I/O'} "
            f"({stream['blocked_ms']:.0f} ms an image): try {', or '.join(remedies) or 'faster storage'}."
        )
    if len(local) < report["cores"]:
        remedy = f"try `prefetchd scale {report['pid']} {report['cores']}`"
        remedy = "more are added as memory allows" if "workers" in report["adapts"] else remedy
        return "cpu", f"{waits} because workers are short of CPU: {remedy}."
    if stream["picture_cache_lacks_room"] and stream["stage_ms"]["decode"] > sum(stream["stage_ms"].values()) / 4:
        return "memory", (
            f"{waits} while workers decode the same images in each epoch. They take about "
            f"{stream['decoded_set_mb'] / 1000:.3g} GB decoded, and the picture cache holds "
            f"{report['picture_cache_mb'] / 1000:.3g} GB: more memory or a higher runtime.picture_cache_gb would help."
        )
    return "cpu", (
        f"{waits} because workers are short of CPU and all {report['cores']} cores are in use: {_offloading(stream)}"
        "`prefetchd tune` measures cheaper settings."
    )


def _deeper(report: Status) -> str:
    if report["depth"] == MAX_DEPTH:
        return "look at the slowest files"
    if "depth" in report["adapts"]:
        return "the queue grows as memory allows"
    return f"try `prefetchd scale {report['pid']} --depth {min(4 * report['depth'], MAX_DEPTH)}`"


def _offloading(stream: StreamStatus) -> str:
    """The level that would take the largest stage off the workers, unless it is set or cannot help."""
    stages, level = stream["stage_ms"], stream["offload"]
    largest = max(stages, key=stages.__getitem__)
    if level == "decode" or stream["kept_in_workers"] or not stream["decodes"] or largest not in ("decode", "write"):
        return ""
    better = "decode" if largest == "decode" or level == "resize" else "resize"
    return f'offload="{better}" gives that work to the GPU, and '
