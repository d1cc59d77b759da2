"""What `offload` takes off the workers. No GPU is needed: the shards are taken as they arrive."""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.classify import classify_stream
from benchmarks.contenders import Batches, config_of
from benchmarks.data import coco_photos
from benchmarks.detect import detect_stream
from benchmarks.race import Referee
from benchmarks.report import at_least, table, under
from prefetch.commands.harness import Harness
from prefetch.config.loading import load_config
from prefetch.sampling.plan import Position
from prefetch.trainer.feed import open_feed
from prefetch.trainer.loader import requests_from


def _delivered(stream: dict[str, Any], level: Any) -> Batches:
    with closing(open_feed(load_config(config_of(stream)), None)) as feed:
        for shard in feed.shards(requests_from(feed.info.schedule(1), Position(0, 0), level)):
            yield shard.value


def _bare_decode_ms(files: list[bytes]) -> float:
    start = time.process_time()
    for data in files:
        cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    return 1000 * (time.process_time() - start) / len(files)


def offload(referee: Referee, folder: Path) -> None:
    """The workers' CPU time and bytes on `detect`, and the images that they deliver on `classify`."""
    cv2.setNumThreads(0)
    config, files = load_config(config_of(detect_stream(folder))), [Path(p.path).read_bytes() for p in coco_photos()]
    with Harness(config, None, 1) as plain, Harness(config, None, 1, offload="resize") as ours:

        def cpu_ms(harness: Harness) -> float:
            return harness.measure(referee.seconds).cpu_ms

        costs = referee.medians(
            {
                "bare": partial(_bare_decode_ms, files * 3),
                "plain": partial(cpu_ms, plain),
                "ours": partial(cpu_ms, ours),
            }
        )
        sizes = [harness.status()["streams"]["train"]["mb_per_image"] for harness in (plain, ours)]
    rates = referee.race({level: partial(_delivered, classify_stream(folder), level) for level in (None, "decode")})
    cpu, share = costs["ours"] / costs["bare"], sizes[1] / sizes[0]
    rows = [
        [
            "`detect`, CPU ms an image",
            f"{costs['plain']:.2f}",
            f"{costs['ours']:.2f}",
            f"{cpu:.2f}x a bare decode",
            under(cpu, 1.25, "x"),
        ],
        ["`detect`, MB an image", f"{sizes[0]:.2f}", f"{sizes[1]:.2f}", f"{share:.3f}x", under(share, 0.1, "x")],
        [
            "`classify`, images/s",
            f"{rates[None]:,.0f}",
            f"{rates['decode']:,.0f}",
            f"{rates['decode'] / rates[None]:.1f}x",
            at_least(rates["decode"], 10_000),
        ],
    ]
    table(["Measure", "Without", "With offload", "Ratio", "Target"], rows)
