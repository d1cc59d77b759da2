"""`backend: threads`, which needs no daemon."""

import json
import os
import random
import sys
from pathlib import Path

import psutil
import pytest

from prefetch import DataWarning, Loader, SampleError
from prefetch.ipc.connection import running_daemons
from tests.kit import AUGMENTED, config, python_source, python_transform, run, take, undisturbed, wait_for

THREADS = {"backend": "threads"}


def test_threads_prefetch_without_a_daemon_or_a_process(photos, tmp_path):
    before = psutil.Process().children()
    settings = config(photos, workers=3, runtime=THREADS, cache={"path": str(tmp_path)}, **AUGMENTED)
    with Loader(settings) as loader:
        seen = take(loader, 1)
        (cache,) = tmp_path.glob("*.cache")
        wait_for(lambda: cache.stat().st_size > 16 * 3 * 120 * 70)  # four steps' pixels, of which one was asked for
        seen += take(loader, 20)
        assert not running_daemons() and set(psutil.Process().children()) <= set(before)
        assert loader.stats()["streams"]["train"]["images"] == 84
    assert seen == undisturbed(config(photos, **AUGMENTED), 21)


@pytest.mark.slow
def test_only_the_damaged_file_is_blamed_among_those_that_are_decoded_at_once(own_photos):
    file = Path(own_photos["path"], "b/08.jpg")
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3] + b"\xff\xd9")
    settings = config(own_photos, 1, workers=6, runtime=THREADS, on_error="substitute", **AUGMENTED)
    with pytest.warns(DataWarning) as caught:
        assert take(Loader(settings), 400) == undisturbed(settings, 400)
    assert all("b/08.jpg" in str(warning.message) for warning in caught)
    with pytest.raises(SampleError, match=r"b/08\.jpg"):
        take(Loader(config(own_photos, workers=2, runtime=THREADS)), 5)


def test_your_code_and_the_trainer_do_not_disturb_each_others_draws_and_a_dead_helper_is_replaced(photos):
    settings = config(photos, workers=1, runtime=THREADS, transforms=[python_transform("noisy")])
    before, own = set(psutil.Process().children()), []
    with Loader(settings) as loader:
        random.seed(1)
        seen = [own.append(random.random()) or take(loader, 1)[0] for _ in range(6)]
        (helper,) = set(psutil.Process().children()) - before
        helper.kill()
        seen += take(loader, 9)
    expected = random.Random(1)
    assert own == [expected.random() for _ in own] and seen == undisturbed(settings, 15)
    wait_for(lambda: set(psutil.Process().children()) <= before)


@pytest.mark.slow
def test_an_error_of_your_code_arrives_at_its_step(tmp_path):
    with Loader(
        config(python_source("Faulty", fault="bug", marks=str(tmp_path)), workers=2, runtime=THREADS)
    ) as loader:
        assert len(take(loader, 3)) == 3
        with pytest.raises(SampleError, match="a bug of the user's"):
            take(loader, 1)


ELSEWHERE = """
import json, os, select, signal, socket, sys, warnings
import multiprocessing.connection, sysconfig; sysconfig.get_paths()
import cv2, h5py, numpy, psutil, PIL.Image, concurrent.futures, ctypes, subprocess, tarfile, typer, zmq

system, settings = sys.argv[1], json.loads(sys.argv[2])
gone = {os: "memfd_create sched_getaffinity eventfd posix_fallocate", select: "epoll", socket: "SOCK_SEQPACKET"}
if system == "win32":
    gone |= {socket: "AF_UNIX send_fds", signal: "SIGKILL SIGCHLD"}
    ctypes.CDLL = None
    gone[os] += " fork register_at_fork pread pwrite preadv pwritev getuid lockf killpg"
    sys.modules.update(fcntl=None, resource=None)
for module, names in gone.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.platform = system
warnings.simplefilter("ignore")

import prefetch
from prefetch.commands import app

loader = prefetch.Loader(settings)
print(json.dumps([batch.images.sum(dtype=float) for batch in loader.steps(12)]), "threads" in str(loader.stats()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.parametrize("has_code", [False, True])
def test_a_clusters_config_runs_without_linuxs_facilities(photos, tmp_path, system, has_code):
    stream = AUGMENTED | {"transforms": AUGMENTED["transforms"] + [python_transform("noisy")] * has_code}
    expected = [
        batch.images.sum(dtype=float)
        for batch in Loader(config(photos, runtime={"picture_cache_gb": 0}, **stream)).steps(12)
    ]
    settings = config(photos, workers="auto", cache={"path": str(tmp_path)}, **stream)
    assert run(sys.executable, "-c", ELSEWHERE, system, json.dumps(settings)) == f"{json.dumps(expected)} True\n"
    assert not os.listdir(os.environ["PREFETCH_RUNTIME_DIR"])


def test_the_verdict_tells_waiting_for_storage_from_computing():
    with Loader(config(python_source("Costly", ms=10), workers=1, runtime=THREADS)) as loader:
        take(loader, 20)
        assert loader.stats()["verdict"]["code"] == "storage"
