"""Running totals, and their growth over the last few seconds."""

import heapq
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import TypedDict

STAGES = ("read", "decode", "transform", "write", "transport")
OFFLOADS = ("normalize", "resize", "decode")
FED = 0.05  # a trainer that waits for less than this share of its time is fed

_SECONDS = 5
_SLOWEST = 5
_STEPS = 32

Counts = defaultdict[str, float]


class SlowSample(TypedDict):
    file: str
    ms: float


class StreamFigures(TypedDict):
    images_per_s: float
    images: int
    stage_ms: dict[str, float]  # for an image
    cpu_ms: float
    blocked_ms: float  # in which a worker neither computed nor waited for a core
    padding_waste: float  # the share of pixels
    decodes: int
    cache_hits: int
    cache_misses: int
    picture_cache_hits: int
    picture_cache_misses: int
    picture_cache_lacks_room: bool  # whether it has lately had to turn pictures away
    decoded_set_mb: float  # an estimate of what all the stream's images take when they are decoded, or 0
    dropped_boxes: int
    bad_samples: int
    slowest: list[SlowSample]
    offload: str | None  # the level that trainers ask for
    device_share: dict[str, float]  # of the images, for each stage
    kept_in_workers: list[str]  # the steps that the device cannot run


class Waiting:
    """Tells from a trainer's last few steps whether it waits for data. One slow step does not count."""

    def __init__(self) -> None:
        self.matters = False
        self._steps: deque[tuple[float, float]] = deque(maxlen=_STEPS)  # when each began, and how long it was awaited

    def note_step(self, waited: float, now: float) -> None:
        self._steps.append((now, waited))
        waits = sorted(seconds for _, seconds in list(self._steps)[1:])
        self.matters = sum(waits[:-1]) > FED * (now - self._steps[0][0])


class Meter:
    def __init__(self, now: float) -> None:
        self.totals: Counts = defaultdict(float)
        self._history: deque[tuple[float, dict[str, float]]] = deque([(now, {})], maxlen=_SECONDS + 1)
        self._slowest: dict[str, float] = {}

    def add(self, counts: Mapping[str, float], slowest: tuple[float, str] = (0, "")) -> None:
        totals = self.totals
        for name, count in counts.items():
            totals[name] += count
        seconds, sample = slowest
        if sample and seconds > self._slowest.get(sample, 0):
            self._slowest[sample] = seconds
            if len(self._slowest) > 16 * _SLOWEST:
                self._slowest = dict(self.slowest())

    def tick(self, now: float) -> None:
        if now - self._history[-1][0] >= 1:
            self._history.append((now, dict(self.totals)))

    def rates(self, now: float) -> Counts:
        """Each total's recent growth a second."""
        since, before = self._history[0]
        elapsed = max(now - since, 1e-3)
        return defaultdict(
            float, {name: (total - before.get(name, 0)) / elapsed for name, total in self.totals.items()}
        )

    def slowest(self) -> list[tuple[str, float]]:
        return heapq.nlargest(_SLOWEST, self._slowest.items(), key=lambda item: item[1])

    def stream_report(self, now: float) -> StreamFigures:
        """For a meter of workers' counts."""
        rates, totals = self.rates(now), self.totals
        recent = rates if rates["samples"] else totals
        per_image = 1000 / (recent["samples"] or 1)
        return {
            "images_per_s": rates["samples"],
            "images": int(totals["samples"]),
            "stage_ms": {stage: recent[f"seconds.{stage}"] * per_image for stage in STAGES},
            "cpu_ms": recent["cpu"] * per_image,
            "blocked_ms": max(sum(recent[f"seconds.{s}"] for s in STAGES) - recent["cpu"] - recent["runnable"], 0)
            * per_image,
            "padding_waste": 1 - recent["pixels.used"] / recent["pixels.written"] if recent["pixels.written"] else 0.0,
            "decodes": int(totals["decodes"]),
            "cache_hits": int(totals["cache.hits"]),
            "cache_misses": int(totals["cache.misses"]),
            "picture_cache_hits": int(totals["pictures.hits"]),
            "picture_cache_misses": int(totals["pictures.misses"]),
            "picture_cache_lacks_room": recent["pictures.refused"] > 0,
            "decoded_set_mb": recent["pictures.set_bytes"] / (recent["samples"] or 1) / 1e6,
            "dropped_boxes": int(totals["boxes.dropped"]),
            "bad_samples": int(totals["bad_samples"]),
            "offload": next((level for level in OFFLOADS[::-1] if recent[f"offload.{level}"]), None),
            "device_share": {stage: recent[f"device.{stage}"] / (recent["samples"] or 1) for stage in OFFLOADS},
            "kept_in_workers": [name[5:] for name, count in recent.items() if count and name.startswith("kept.")],
            "slowest": [{"file": file, "ms": 1000 * seconds} for file, seconds in self.slowest()],
        }
