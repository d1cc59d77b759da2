"""Whatever fails, the trainer gets the batches of an undisturbed run, or a clear error."""

import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from prefetch import DaemonError, Loader, PrefetchError, SampleError, connect
from prefetch.ipc.connection import Connection
from tests.kit import (
    AUGMENTED,
    cli,
    config,
    fingerprint,
    is_running,
    python_source,
    saved,
    take,
    trainer,
    undisturbed,
    wait_for,
    worker_pids,
)

SOUND = config(python_source("Numbers"))


def faulty(fault, marks, times=1000, workers=2, **runtime):
    return config(python_source("Faulty", fault=fault, marks=str(marks), times=times), workers=workers, runtime=runtime)


@pytest.mark.parametrize("transport", ["shm", "zmq"])
def test_killed_workers_change_no_byte(photos, transport):
    settings, seen = config(photos, workers=2, runtime={"transport": transport}, **AUGMENTED), []
    with Loader(settings) as loader:
        for victims in (1, 2):
            seen += take(loader, 7)
            for pid in worker_pids(loader)[:victims]:
                os.kill(pid, signal.SIGKILL)
            wait_for(lambda victims=victims: loader.stats()["restarts"] == 2 * victims - 1)
        seen += take(loader, 16)
    assert seen == undisturbed(settings, 30)


@pytest.mark.parametrize("fault", ["segfault", "hang", "stop"])
def test_a_worker_that_fails_on_a_sample_is_replaced_and_can_never_write_again(tmp_path, fault):
    with Loader(faulty(fault, tmp_path, times=1, timeout=2 if fault == "hang" else 60)) as loader:
        assert take(loader, 12) == undisturbed(SOUND, 12)
        wait_for(lambda: loader.stats()["restarts"] == 1)  # another worker may have made the shard meanwhile
    assert not is_running(int((tmp_path / "mark0").read_text()))


@pytest.mark.parametrize(("fault", "cause"), [("exit", "exited with code 3"), ("hang", "runtime.timeout")])
@pytest.mark.slow
def test_a_sample_that_costs_three_workers_is_named(tmp_path, fault, cause):
    with Loader(faulty(fault, tmp_path, timeout=1.5)) as loader:
        with pytest.raises(SampleError, match=rf"Faulty\[13\] has cost 3 workers in a row.*{cause}"):
            take(loader, 4)
        assert loader.state_dict()["step"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["io_error", "time_out"])
def test_a_passing_error_is_retried_and_a_lasting_one_is_raised_and_never_substituted(tmp_path, fault):
    assert undisturbed(faulty(fault, tmp_path, times=2), 10) == undisturbed(SOUND, 10)
    settings = faulty(fault, tmp_path)
    settings["streams"]["train"] |= {"on_error": "substitute", "tail": "drop"}
    with pytest.raises(SampleError, match=r"Faulty\[13\]"):
        undisturbed(settings, 10)


@pytest.mark.slow
def test_suspending_the_whole_job_trips_no_deadline(spawn):
    settings = config(python_source("Costly", ms=20), workers=1, runtime={"timeout": 2})
    job = spawn(*trainer(settings, 20))
    first = job.stdout.readline()
    processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    for process in processes:
        process.suspend()
    time.sleep(3)
    for process in processes:
        process.resume()
    # The job is still waiting for its line, since the daemon would end soon after it.
    assert (first + "".join(job.stdout.readline() for _ in range(19))).split() == undisturbed(settings, 20)
    assert len(processes) == 3 and all(process.is_running() for process in processes[1:])


@pytest.mark.slow
def test_a_trainer_that_pauses_far_beyond_the_deadline_loses_nothing(photos):
    settings = config(photos, workers=1, runtime={"timeout": 0.5}, **AUGMENTED)
    with Loader(settings) as loader:
        held = list(loader.steps(2))
        time.sleep(2.5)
        assert list(map(fingerprint, held)) + take(loader, 8) == undisturbed(settings, 10)


@pytest.mark.slow
def test_a_crashed_rank_gives_its_slots_back_and_can_attach_again(photos, spawn):
    settings = config(photos, workers=1, **AUGMENTED)
    with Loader(settings, rank=0, world_size=2) as loader:
        for _ in range(2):
            other = spawn(*trainer(settings, 6, rank=1, world_size=2))
            *lines, daemon = (other.stdout.readline().strip() for _ in range(7))
            assert (lines, int(daemon)) == (undisturbed(settings, 6, rank=1, world_size=2), loader.stats()["pid"])
            other.kill()
            wait_for(lambda: loader.stats()["shared_mb"] == 0)
        assert take(loader, 6) == undisturbed(settings, 6, rank=0, world_size=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trainer_that_forks_harms_nothing_and_its_child_keeps_its_batch(photos):
    settings = config(photos, workers=1, **AUGMENTED)
    expected, (reading, writing) = undisturbed(settings, 31), os.pipe()
    with Loader(settings) as loader:
        (batch,) = loader.steps(1)
        if not (child := os.fork()):
            os.read(reading, 1)
            loader.close()
            os._exit(fingerprint(batch) != expected[0])
        del batch
        assert take(loader, 15) == expected[1:16]
        os.write(writing, b"!")
        assert os.waitpid(child, 0)[1] == 0
        assert take(loader, 15) == expected[16:]


@pytest.mark.slow
def test_a_forked_child_keeps_its_batch_after_its_parent_has_closed_the_loader(photos):
    settings, (reading, writing) = config(photos, workers=1, **AUGMENTED), os.pipe()
    expected = undisturbed(settings, 21)
    with Loader(settings) as witness:
        with Loader(settings) as loader:
            (batch,) = loader.steps(1)
            if not (child := os.fork()):
                os.read(reading, 1)
                os._exit(fingerprint(batch) != expected[0])
        del batch, loader
        gc.collect()
        assert take(witness, 21) == expected
        os.write(writing, b"!")
        assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_right_after_a_message_changes_no_batch(photos, monkeypatch):
    def interrupted(line, request):
        monkeypatch.setattr(Connection, "send", send)
        send(line, request)
        raise KeyboardInterrupt

    settings, send = config(photos, workers=1, **AUGMENTED), Connection.send
    with Loader(settings) as loader:
        monkeypatch.setattr(Connection, "send", interrupted)
        with pytest.raises(KeyboardInterrupt):
            take(loader, 1)
        assert take(loader, 12) == undisturbed(settings, 12)


@pytest.mark.slow
def test_another_thread_may_ask_for_stats(photos):
    settings = config(photos, workers=1, **AUGMENTED)
    with Loader(settings) as loader, ThreadPoolExecutor(1) as thread:
        reports = [thread.submit(loader.stats) for _ in range(200)]
        assert take(loader, 60) == undisturbed(settings, 60)
        assert len({report.result(30)["pid"] for report in reports}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_old_and_new_code_of_a_helper_module_are_never_mixed(tmp_path, victim):
    (tmp_path / "mine.py").write_text("import helper\ndef make(): return [helper.VALUE] * 8")
    (tmp_path / "helper.py").write_text("VALUE = 1")
    file = saved(config({"type": "python", "factory": "mine:make"}, workers=1), tmp_path)
    with Loader(file) as old:
        next(old.steps(1))
        (tmp_path / "helper.py").write_text("VALUE = 22")
        with Loader(file) as new:
            assert [{int(batch[0]) for batch in loader.steps(9)} for loader in (old, new)] == [{1}, {22}]
        os.kill(worker_pids(old)[0] if victim == "worker" else old.stats()["pid"], signal.SIGKILL)
        with pytest.raises(PrefetchError, match=r"helper\.py"):
            for batch in old.steps(20):
                assert batch[0] == 1


@pytest.mark.slow
def test_a_killed_daemon_takes_its_workers_along_and_the_loaders_go_on(photos):
    settings = config(photos, workers=2, **AUGMENTED)
    with Loader(settings, rank=0, world_size=2) as first, Loader(settings, rank=1, world_size=2) as second:
        held, workers = [list(loader.steps(2)) for loader in (first, second)], worker_pids(first)
        os.kill(workers[0], signal.SIGSTOP)
        os.kill(first.stats()["pid"], signal.SIGKILL)
        wait_for(lambda: not any(map(is_running, workers)))
        for rank, loader in enumerate((first, second)):
            rest = take(loader, 12)
            assert list(map(fingerprint, held[rank])) + rest == undisturbed(settings, 14, rank=rank, world_size=2)
        assert first.stats()["pid"] == second.stats()["pid"]


@pytest.mark.slow
def test_connect_waits_a_bounded_time_for_the_next_daemon(photos, tmp_path):
    settings = config(photos, workers=1, **AUGMENTED)
    file = saved(settings, tmp_path)
    cli("start", file, "--detach")
    with connect("job", wait=0.3) as loader:
        seen = take(loader, 2)
        os.kill(loader.stats()["pid"], signal.SIGKILL)
        with pytest.raises(DaemonError, match="No daemon named 'job'"):
            for batch in loader.steps(20):
                seen.append(fingerprint(batch))
        cli("start", file, "--detach")
        assert seen + take(loader, 20 - len(seen)) == undisturbed(settings, 20)


@pytest.mark.slow
def test_a_stopped_daemon_is_an_error_and_no_hang(photos):
    with Loader(config(photos, workers=1, runtime={"timeout": 1})) as loader:
        daemon = loader.stats()["pid"]
        os.kill(daemon, signal.SIGSTOP)
        try:
            with pytest.raises(DaemonError, match="has not answered for 1 s"):
                take(loader, 20)
        finally:
            os.kill(daemon, signal.SIGCONT)


@pytest.mark.slow
def test_after_kill_9_of_everything_nothing_is_left_and_a_restart_works(photos, spawn, runtime_folder):
    settings = config(photos, workers=1)
    job = spawn(*trainer(settings, 1))
    job.stdout.readline()
    processes = [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]
    named_memory = [one.path for process in processes for one in process.memory_maps() if "/dev/shm" in one.path]
    for process in reversed(processes):
        process.kill()
    wait_for(lambda: not any(is_running(process.pid) for process in processes))
    assert not named_memory and list(runtime_folder.glob("*.sock"))
    with Loader(settings) as loader:
        assert take(loader, 3) == undisturbed(settings, 3)


@pytest.mark.slow
def test_a_leaking_worker_is_recycled():
    with Loader(config(python_source("Leaky"), workers=1, runtime={"max_leak_mb": 20})) as loader:
        seen = []
        wait_for(lambda: not seen.extend(take(loader, 1)) and loader.stats()["restarts"])
        assert seen + take(loader, 6) == undisturbed(SOUND, len(seen) + 6)


@pytest.mark.slow
@pytest.mark.parametrize("change", [Path.touch, lambda file: file.write_text("{}")], ids=["touched", "rewritten"])
def test_a_run_goes_on_when_its_annotation_file_changes(shapes, tmp_path, change):
    (file := tmp_path / "copy.json").write_text(Path(shapes["annotations"]).read_text())
    with Loader(config(shapes | {"annotations": str(file)}, workers=1)) as loader:
        seen = take(loader, 1)
        change(file)
        os.kill(worker_pids(loader)[0], signal.SIGKILL)
        assert seen + take(loader, 12) == undisturbed(config(shapes), 13)
