"""Which daemon a Loader gets, and when it ends."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefetch import DaemonError, Loader, connect
from tests.kit import (
    AUGMENTED,
    PREFETCHD,
    cli,
    cli_json,
    config,
    is_running,
    picture,
    run,
    saved,
    take,
    undisturbed,
    wait_for,
    wait_for_full_queues,
    with_runtime,
    worker_pids,
)


@pytest.mark.slow
def test_eight_ranks_at_one_instant_start_one_daemon_which_goes_after_the_last(photos, runtime_folder):
    settings, barrier = config(photos, 8, workers=1), threading.Barrier(8)

    def start(rank):
        barrier.wait()
        return Loader(settings, rank=rank, world_size=8)

    with ThreadPoolExecutor(8) as threads:
        loaders = list(threads.map(start, range(8)))
    (daemon,), workers = {loader.stats()["pid"] for loader in loaders}, worker_pids(loaders[0])
    assert [next(iter(loader)).indices.tolist() for loader in loaders] == [[rank] for rank in range(8)]
    held = next(iter(loaders[0]))
    for loader in loaders:
        loader.close()
    wait_for(lambda: not any(map(is_running, [daemon, *workers])))
    assert held.images.any() and not list(runtime_folder.iterdir())


@pytest.mark.slow
def test_a_started_daemon_serves_its_streams_to_anyone_and_stays_until_stop(photos, tmp_path, runtime_folder):
    settings = config(photos, workers=2, **AUGMENTED)
    file, log = saved(settings, tmp_path, "cats"), tmp_path / "cats.log"
    assert "Started cats" in cli("start", file, "--detach", "--log", log).out
    report = cli_json("status", "cats")
    assert "already running" in cli("start", file, "--detach").err
    with Loader(with_runtime(settings, workers=5)) as by_config, connect("cats", "train") as by_name:
        assert by_config.stats()["pid"] == by_name.stats()["pid"] == report["pid"]
        assert take(by_name, 7) == take(by_config, 7) == undisturbed(settings, 7)
    wait_for(lambda: cli_json("status", "cats")["uptime_s"] > 3.5)
    with connect("cats") as loader:
        take(loader, 1)
        wait_for_full_queues(loader)
        assert cli("stop", "cats").out == "Stopped cats.\n"
        assert not any(is_running(worker["pid"]) for worker in report["workers"])
    assert "Serving train: 21 samples" in log.read_text() and log.read_text().endswith("Stopped.\n")
    assert not list(runtime_folder.iterdir())


@pytest.mark.slow
def test_two_experiments_never_read_each_others_data(own_photos, tmp_path):
    settings = config(own_photos, 100, workers=1)
    with Loader(saved(settings, tmp_path)) as first:
        picture(tmp_path / "photos/a/new.png")
        with Loader(saved(settings, tmp_path)) as second:
            assert [len(next(iter(loader))) for loader in (first, second)] == [21, 22]
            candidates = [loader.stats()["pid"] for loader in (first, second)]
            with pytest.raises(DaemonError, match="ambiguous") as caught:
                connect("job")
    assert all(str(pid) in str(caught.value) for pid in candidates)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_foreground_daemon_cleanly(photos, tmp_path, spawn, runtime_folder, number):
    file = saved(config(photos, workers=2), tmp_path)
    daemon = spawn(*PREFETCHD, "start", file, stderr=subprocess.PIPE, process_group=0)
    with connect("job", wait=30) as loader:
        take(loader, 2)
        workers = worker_pids(loader)
        os.killpg(daemon.pid, number)
        assert daemon.wait() == 0
    assert not any(map(is_running, workers)) and not list(runtime_folder.iterdir())
    assert [line.split()[2] for line in daemon.stderr] == ["Starting", "Serving", "Stopped."]


@pytest.mark.slow
def test_run_gives_its_command_the_daemon_and_the_overrides_and_passes_on_its_status(photos, tmp_path):
    file = saved(config(photos, workers=1), tmp_path)
    script = f"import prefetch, sys; loader = prefetch.Loader({str(file)!r}); sys.exit(len(next(iter(loader))))"
    command = [*PREFETCHD, "run", file, "--set", "streams.train.batch_size=7", "--", sys.executable, "-c", script]
    assert subprocess.run(command).returncode == 7
    assert json.loads(run(*PREFETCHD, "status", "--json")) == []


@pytest.mark.slow
def test_scaling_changes_no_byte(photos):
    settings, seen = config(photos, workers=1, **AUGMENTED), []
    with Loader(settings) as loader:
        for workers in (3, 1):
            assert cli("scale", "prefetch", workers).code == 0
            wait_for(lambda: not seen.extend(take(loader, 1)) and all(w["shards"] for w in loader.stats()["workers"]))
            seen.extend(take(loader, 10))
            assert len(worker_pids(loader)) == workers
        assert loader.stats()["restarts"] == 0
    assert seen == undisturbed(settings, len(seen))


@pytest.mark.slow
def test_a_daemon_that_is_about_to_end_does_not_make_a_name_ambiguous(photos, tmp_path):
    assert cli("start", saved(config(photos, workers=1), tmp_path), "--detach").code == 0
    started = cli_json("status", "job")["pid"]
    Loader(config(photos, workers=1, seed=1) | {"name": "job"}).close()
    assert cli_json("status", "job")["pid"] == started


def test_scale_may_fix_the_depth_and_let_the_workers_adapt(photos):
    with Loader(config(photos, workers="auto")) as loader:
        pid = loader.stats()["pid"]
        assert cli("scale", pid).code == 2 and "a depth of 9" in cli("scale", pid, "--depth", 9).out
        assert (loader.stats()["depth"], loader.stats()["adapts"]) == (9, ["workers"])
