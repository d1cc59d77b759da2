"""What the daemon measures, and what it makes of it. Each situation is set up for real, far from any threshold."""

import copy
import os
import re
import signal
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from prefetch import Loader, Sample
from prefetch.daemon.verdict import verdict as verdict_of
from tests.kit import (
    AUGMENTED,
    PREFETCHD,
    ROOT,
    cli,
    cli_json,
    config,
    free_port,
    noise,
    python_source,
    saved,
    take,
    undisturbed,
    wait_for,
    wait_for_full_queues,
    worker_pids,
)


@contextmanager
def training(settings, *step_seconds):
    """A rank for each step time. Gives a function that asks for the status."""
    stop = threading.Event()

    def train(loader, seconds):
        for _ in loader.steps(10**9):
            if stop.wait(seconds):
                return loader.close()
        return None

    loaders = [Loader(settings, rank=rank, world_size=len(step_seconds)) for rank in range(len(step_seconds))]
    threads = [threading.Thread(target=train, args=pair) for pair in zip(loaders, step_seconds, strict=True)]
    for thread in threads:
        thread.start()
    try:
        yield lambda: cli_json("status")[0]
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def settled_verdict(status):
    """The one that has stood for a second, after two seconds of training."""
    history = []

    def is_settled():
        report = status()
        history.append((time.monotonic(), report["verdict"]))
        recent = {verdict["code"] for at, verdict in history if at > history[-1][0] - 1}
        time.sleep(0.05)
        return history[-1][0] > history[0][0] + 2.5 and len(recent) == 1

    wait_for(is_settled)
    return history[-1][1]


@pytest.fixture
def slow_storage(monkeypatch, photos):
    def slow_down(ms):
        monkeypatch.syspath_prepend(ROOT / "benchmarks/slow_storage")
        monkeypatch.setenv("SLOW_STORAGE", f"{ms}:{photos['path']}")

    return slow_down


@pytest.mark.parametrize(
    ("cost", "step_seconds", "code", "words"),
    [
        ({"ms": 2}, [0.1], "trainer", "times as fast"),
        ({"ms": 10, "computes": True}, [0.001], "cpu", "short of CPU"),
        ({"ms": 0}, [0.05, 0.2], "rank", "Rank 1 of train lags"),
        ({"ms": 500, "every": 120}, [0.03], "queue", "--depth"),
        ({"ms": 10}, [0.001], "storage", "your own code waits for I/O"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_the_verdict_names_the_bottleneck(cost, step_seconds, code, words):
    with training(config(python_source("Costly", **cost), workers=1, runtime={"depth": 2}), *step_seconds) as status:
        verdict = settled_verdict(status)
    assert verdict["code"] == code and words in verdict["text"]


@pytest.mark.slow
def test_the_verdict_names_slow_storage(photos, slow_storage):
    slow_storage(300)
    with training(config(photos, 1, workers=1), 0.001) as status:
        assert settled_verdict(status)["code"] == "storage"


@pytest.mark.slow
def test_slow_storage_is_read_ahead_and_changes_no_byte(photos, slow_storage):
    slow_storage(20)
    settings = config(photos, workers=1, **AUGMENTED)
    with Loader(settings) as loader:
        threads = psutil.Process(*wait_for(lambda: worker_pids(loader))).num_threads
        assert take(loader, 30) == undisturbed(settings, 30)
        assert threads() > 4 + 3  # more reads at once than one shard has files, beside ZeroMQ's and the main thread


def test_status_json_and_stats_give_the_same_figures(photos, tmp_path):
    file = saved(config(photos, workers=2, cache={"path": "cache"}, **AUGMENTED), tmp_path)
    with Loader(file) as loader:
        batches = list(loader.steps(20))
        wait_for_full_queues(loader)
        ours, theirs = loader.stats(), cli_json("status", "job")
        screen = cli("status").out
    stream = theirs["streams"]["train"]
    assert ours.keys() == theirs.keys() and ours["streams"]["train"].keys() == stream.keys()
    assert ours["pid"] == theirs["pid"] and [rank["steps"] for rank in stream["ranks"]] == [20]
    waste = 1 - sum(b.sizes.prod(axis=1).sum() for b in batches) / sum(b.images[:, 0].size for b in batches)
    assert stream["padding_waste"] == pytest.approx(waste, abs=0.05)
    assert stream["images"] >= 80 and stream["cache_hits"] > stream["cache_misses"] > 0
    assert all(ms > 0 for ms in stream["stage_ms"].values()) and Path(stream["slowest"][0]["file"]).exists()
    assert all(10 < worker["private_mb"] < 100 for worker in theirs["workers"])
    assert all(word in screen for word in ("images/s", "waiting", "queue", "decode", "private MB", "slowest files"))


@pytest.mark.slow
def test_watch_redraws_until_it_is_interrupted(photos, spawn):
    screen, terminal = os.openpty()
    with Loader(config(photos, workers=1)):
        watcher = spawn(*PREFETCHD, "status", "--watch", stdout=terminal, env=os.environ | {"TERM": "xterm"})
        shown = b""
        while shown.count(b"images/s") < 2:
            shown += os.read(screen, 1 << 16)
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait() == 0


def test_prometheus_gets_the_figures_on_loopback_and_names_stay_text(photos):
    parser, port = pytest.importorskip("prometheus_client.parser"), free_port()
    name = 'a"} 1\nb'
    with Loader(config(photos, workers=1, runtime={"metrics": port}) | {"name": name}) as loader:
        take(loader, 7)

        def scrape():
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
                families = parser.text_string_to_metric_families(page.read().decode())
            samples = {sample.name: sample for family in families for sample in family.samples}
            return samples if getattr(samples.get("prefetchd_rank_steps_total"), "value", 0) == 7 else None

        samples = wait_for(scrape)
        listening = [one for one in psutil.Process(loader.stats()["pid"]).net_connections() if one.status == "LISTEN"]
    assert samples["prefetchd_images_total"].value >= 28 and samples["prefetchd_stage_seconds"].labels["daemon"] == name
    assert not [name for name in samples if re.search("_(ms|mb|per_s|busy|waiting|waste|cpu)$", name)]
    assert samples["prefetchd_worker_private_bytes"].value > 1e7
    assert [one.laddr.ip for one in listening] == ["127.0.0.1"]


def test_the_verdict_never_advises_what_is_set(photos):
    with Loader(config(photos, workers=1)) as loader:
        take(loader, 3)
        real = loader.stats()

    def advice(stream=(), rank=(), remote=None, **daemon):
        report = copy.deepcopy(real) | {"cores": 1, "adapts": []} | daemon
        report["workers"] = [
            real["workers"][0] | {"busy": 1},
            *([{"kind": "remote", "busy": remote}] if remote else []),
        ]
        own = report["streams"]["train"]
        own |= {"stage_ms": dict.fromkeys(own["stage_ms"], 1) | {"decode": 9}, "blocked_ms": 0} | dict(stream)
        own["ranks"][0] |= {"steps_per_s": 5, "waiting": 0.5} | dict(rank)
        return "{code}: {text}".format(**verdict_of(report))

    assert re.match(r'cpu: .*offload="decode"', advice()) and "offload" not in advice({"offload": "decode"})
    assert "offload" not in advice({"kept_in_workers": ["colour changes and filters"]})
    assert "scale" in advice(cores=4) and "scale" not in advice(cores=4, adapts=["workers"])
    assert re.match("storage: .*cache.*more workers", advice({"blocked_ms": 10}))
    assert not re.search("cache|more workers", advice({"blocked_ms": 10, "cache_hits": 1}, adapts=["workers"]))
    assert re.match("network: .*uint8", advice(remote=0.1)) and "uint8" not in advice({"dtype": "uint8"}, remote=0.1)
    assert re.match(r'device: .*offload="resize"', advice({"offload": "decode"}, {"waiting": 0, "finishing": 0.4}))


def test_many_masks_are_drawn_off_the_training_thread(monkeypatch):
    from prefetch.shard.masks import PackedMasks

    class Crowded:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return Sample(noise(20, 20, 3), masks=[[[1, 1, 9 + index, 1, 9, 9]]] * 70)

    threads, unpack = set(), PackedMasks.unpack
    monkeypatch.setattr(PackedMasks, "unpack", lambda masks: threads.add(threading.current_thread()) or unpack(masks))
    assert [batch.targets[0]["masks"].shape for batch in Loader(config(Crowded(), 1))] == [(70, 20, 20)] * 3
    assert threads and threading.current_thread() not in threads
