"""The daemon hands over the bytes of `workers: 0`, and they stay as they are."""

import os
import time

import numpy as np
import psutil
import pytest

from prefetch import DaemonError, Loader, SampleError, SplitLoader
from prefetch.system.resources import available_memory, usable_cores
from tests.kit import (
    AUGMENTED,
    config,
    epoch,
    fingerprint,
    is_shared,
    python_source,
    take,
    trainer,
    undisturbed,
    wait_for,
    wait_for_full_queues,
    worker_pids,
)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "transport"), [(1, "shm"), (2, "zmq"), (7, "shm")])
def test_workers_and_transports_change_no_byte(shapes, workers, transport):
    source = shapes | {"targets": ["boxes", "masks"]}
    settings = config(source, workers=workers, runtime={"transport": transport}, **AUGMENTED)
    with Loader(settings) as loader:
        assert take(loader, 30) == undisturbed(settings, 30)


@pytest.mark.slow
def test_two_separate_trainers_read_their_shards_of_real_photos_from_one_daemon(coco, spawn):
    transforms = [{"type": "resize", "short_edge": 800, "max_size": 1333}, {"type": "flip"}]
    settings = config(coco, workers=2, **AUGMENTED | {"transforms": transforms})
    ranks = [spawn(*trainer(settings, 13, rank=rank, world_size=2)) for rank in range(2)]
    outputs = [[process.stdout.readline().strip() for _ in range(14)] for process in ranks]
    assert [lines[:13] for lines in outputs] == [
        undisturbed(settings, 13, rank=rank, world_size=2) for rank in range(2)
    ]
    assert outputs[0][13] == outputs[1][13]


@pytest.mark.slow
def test_streams_and_ranks_go_each_at_their_own_pace(photos, shapes):
    settings = config(photos, workers=2, **AUGMENTED) | {"reference": None}
    settings["streams"]["val"] = {"source": shapes, "batch_size": 6}
    with SplitLoader(settings, "train", gpus=2) as train, Loader(settings, "val") as val, Loader(settings) as other:
        assert take(val, 20) == undisturbed(settings, 20, "val")
        steps = [list(map(fingerprint, step)) for step in train]
        assert take(other, 3) == undisturbed(settings, 3)
        assert (len(train), train.epoch, train.stats()["pid"]) == (5, 1, val.stats()["pid"])
    for rank in range(2):
        assert [step[rank] for step in steps] == undisturbed(settings, 5, rank=rank, world_size=2)


def test_a_pass_after_a_peek_is_whole_and_the_next_epoch_is_prefetched(photos):
    with Loader(config(photos, workers=1)) as loader:
        for batch in loader:
            if batch.step == 1:
                break
        assert [(batch.epoch, index) for batch in loader for index in batch.indices] == [(1, n) for n in range(21)]
        wait_for_full_queues(loader)
        assert loader.stats()["streams"]["train"]["ranks"][0]["queued"] >= 2
        loader.set_epoch(7)
        assert [(batch.epoch, batch.step) for batch in loader.steps(7)][-2:] == [(7, 5), (8, 0)]


@pytest.mark.slow
def test_kept_batches_and_views_never_change_and_cost_no_descriptors(photos):
    settings = config(photos, workers=2, **AUGMENTED)
    with Loader(settings) as loader:
        corners = [(batch.images[0, :, :9].T, batch.images[0, :, :9].T.copy()) for batch in loader.steps(3)]
        kept = list(loader.steps(20))
        descriptors = psutil.Process().num_fds()
        kept += loader.steps(200)
        assert psutil.Process().num_fds() <= descriptors + 8
        assert loader.stats()["shared_mb"] < 20 * kept[0].images.nbytes / 1e6 * 2
    assert all((view == copy).all() for view, copy in corners)
    assert list(map(fingerprint, kept)) == undisturbed(settings, 223)[3:]
    with pytest.raises(DaemonError, match="closed"):
        next(iter(loader))


def test_pixels_are_a_writable_view_and_an_edit_reaches_no_later_batch(photos):
    settings, seen = config(photos, workers=1, **AUGMENTED), []
    with Loader(settings) as loader:
        for batch in loader.steps(20):
            seen.append(fingerprint(batch))
            assert is_shared(batch.images)
            batch.images[...] = np.nan
    assert seen == undisturbed(settings, 20)


@pytest.mark.slow
def test_an_idle_trainer_means_an_idle_daemon_of_one_thread_a_worker(photos):
    with Loader(config(photos, workers=2, **AUGMENTED)) as loader:
        wait_for(lambda: take(loader, 5) and all(worker["shards"] for worker in loader.stats()["workers"]))
        wait_for_full_queues(loader)
        time.sleep(0.2)  # for the last shard in the making
        before, workers = loader.stats(), list(map(psutil.Process, worker_pids(loader)))
        switches = [worker.num_ctx_switches() for worker in workers]
        time.sleep(0.6)
        after = loader.stats()
        assert [worker.num_ctx_switches() for worker in workers] == switches
        assert all(worker.num_threads() <= 3 for worker in workers)  # two of them are ZeroMQ's
    assert (after["shared_mb"], after["streams"]["train"]["images"]) == (
        before["shared_mb"],
        before["streams"]["train"]["images"],
    )


def test_an_error_in_a_worker_arrives_in_its_turn_with_the_sample_and_the_traceback(tmp_path):
    with Loader(config(python_source("Faulty", fault="bug", marks=str(tmp_path)), workers=2)) as loader:
        assert len(take(loader, 3)) == 3
        with pytest.raises(SampleError, match=r"(?s)Faulty\[13\]: ZeroDivisionError.*user_code.py.*in bug"):
            take(loader, 1)
        assert loader.state_dict()["step"] == 3


def test_a_deep_working_and_temporary_folder_do_no_harm(photos, tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 200)).mkdir()
    (deep / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(deep)
    monkeypatch.setenv("TMPDIR", str(deep))
    assert len(epoch(config(photos, workers=1))) == 6


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}),
    ],
    ids=["v2", "v1"],
)
def test_auto_obeys_the_cgroup_quota(tmp_path, cgroup, files):
    write_system(tmp_path, cgroup, files)
    assert usable_cores(tmp_path) == 1


def test_auto_obeys_affinity(photos):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with Loader(config(photos, workers="auto")) as loader:
            assert len(worker_pids(loader)) == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_available_memory_obeys_the_cgroup_and_counts_its_file_cache(tmp_path):
    files = {"job/memory.max": "1000", "job/memory.current": "900", "job/memory.stat": "anon 5\ninactive_file 50\n"}
    write_system(tmp_path, "0::/job", files)
    assert available_memory(tmp_path) == 150


def write_system(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
