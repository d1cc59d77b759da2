"""Machines as people have them: odd file names, tight limits, slow folders and cleaners of /tmp."""

import json
import os
import pty
import resource
import shutil
import signal
import socket
import sys
import unicodedata
from contextlib import suppress

import numpy as np
import pytest

from prefetch import DaemonError, DataWarning, Loader, SplitLoader
from prefetch.ipc import serialize
from tests.kit import (
    PREFETCHD,
    cli,
    cli_json,
    config,
    epoch,
    free_port,
    picture,
    python_source,
    run,
    saved,
    take,
    undisturbed,
    wait_for,
    whole,
    worker_pids,
    write,
)


def test_a_file_name_that_is_not_utf8_is_loaded(tmp_path):
    name = os.fsdecode(b"caf\xe9/\xff.png")
    picture(tmp_path / "d" / name)
    settings = config({"type": "folder", "path": str(tmp_path / "d")}, workers=1)
    with Loader(settings) as loader:
        assert next(iter(loader)).names == [name] and loader.stats()["restarts"] == 0
    assert cli_json("check", saved(settings, tmp_path))["train"]["errors"] == {}
    from_afar = np.array(serialize.dump([name, "é"], remote=True))
    assert serialize.load(from_afar, remote=True) == [name, "é"]


@pytest.mark.parametrize(("on_disk", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("kind", ["list", "coco", "voc", "yolo"])
def test_accents_match_however_they_are_composed(tmp_path, kind, on_disk, written):
    stem = unicodedata.normalize(written, "café")
    files = {
        f"images/{unicodedata.normalize(on_disk, stem)}.jpg": None,
        "list.txt": f"images/{stem}.jpg",
        "coco.json": json.dumps({"images": [{"id": 1, "file_name": f"{stem}.jpg"}]}),
        f"Annotations/{stem}.xml": "<annotation/>",
        "data.yaml": "{train: images, names: [a]}",
        f"labels/{stem}.txt": "0 .5 .5 .2 .2",
    }
    path = write(tmp_path, files)
    keys = {
        "list": {"path": f"{path}/list.txt"},
        "coco": {"images": f"{path}/images", "annotations": f"{path}/coco.json"},
    }
    batch = whole({"type": kind} | keys.get(kind, {"path": path}))
    assert batch.sizes.tolist() == [[80, 100]] and len(batch.targets[0].get("boxes", [])) == (kind == "yolo")


def test_a_limit_on_file_sizes_is_named_with_its_remedy(photos):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**11, limits[1]))
    try:
        with pytest.raises(DaemonError, match=r"100,000,000,000 bytes.*ulimit -f unlimited"):
            Loader(config(photos, workers=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
def test_deep_queues_for_many_gpus_take_no_descriptors():
    with SplitLoader(config(python_source("Numbers", size=8), 8, workers=1, runtime={"depth": 128}), gpus=8) as loader:
        before = len(os.listdir("/proc/self/fd"))
        assert len(list(loader.steps(140))) == 140 and len(os.listdir("/proc/self/fd")) <= before


SLOW_LISTING = """
import os, time
scandir = os.scandir
def slow(path="."):
    time.sleep(0.25 * ("slow_folder" in str(path)))
    return scandir(path)
os.scandir = slow
import prefetch.config.sections
prefetch.config.sections.START_PATIENCE = 6
"""


@pytest.mark.slow
def test_a_long_listing_shows_a_bar_and_is_not_taken_for_a_hang(tmp_path, spawn):
    path = write(tmp_path / "slow_folder", {f"{number}/a.png": None for number in range(36)})
    file = saved(config({"type": "folder", "path": path}, workers=1, runtime={"timeout": 6}), tmp_path)
    hooks = write(tmp_path / "hooks", {"sitecustomize.py": SLOW_LISTING})
    environment = os.environ | {"PYTHONPATH": f"{hooks}:{os.environ['PYTHONPATH']}", "TERM": "xterm", "COLUMNS": "200"}
    screen, terminal = pty.openpty()
    check = spawn(*PREFETCHD, "check", file, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as reading:
        while True:
            shown += reading.read(4096)
    assert check.wait() == 0 and b"entries so far" in shown, shown


@pytest.mark.slow
def test_a_run_goes_on_when_the_runtime_folder_is_deleted_and_a_worker_dies(photos, runtime_folder):
    settings = config(photos, workers=1, runtime={"timeout": 1e9})  # as the drop-in DataLoader sets it
    with Loader(settings) as loader:
        seen = take(loader, 1)
        shutil.rmtree(runtime_folder)
        os.kill(worker_pids(loader)[0], signal.SIGKILL)
        assert seen + take(loader, 12) == undisturbed(settings, 13)
        wait_for(lambda: str(loader.stats()["pid"]) in cli("status").out)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_is_never_closed_ends_in_silence(photos, tmp_path, workers):
    # An object that outlives its own module keeps the modules alive until Python empties them.
    script = f"""
import os, sys, prefetch
os.dup2(1, 2)
os.kept = [prefetch.Loader({config(photos, workers=workers, cache={"path": str(tmp_path)})!r}), *sys.modules.values()]
next(iter(os.kept[0]))
"""
    assert run(sys.executable, "-c", script) == ""


def test_a_runtime_folder_from_plain_mkdir_gets_the_real_remedy(photos, runtime_folder):
    runtime_folder.chmod(0o755)
    with pytest.raises(DaemonError, match=f"chmod 700 {runtime_folder}"):
        Loader(config(photos, workers=1))
    runtime_folder.chmod(0o700)


def test_listening_on_a_name_that_means_loopback_is_said(photos, tmp_path):
    assert cli("keys", tmp_path / "keys").code == 0
    assert socket.gethostbyname("127.1") == "127.0.0.1"  # stands in for a machine's own name in /etc/hosts
    remote = {"listen": f"127.1:{free_port()}", "keys": str(tmp_path / "keys")}
    with pytest.warns(DataWarning, match="no other machine can join.*0.0.0.0"):
        epoch(config(photos, workers=1, runtime={"remote": remote}))
