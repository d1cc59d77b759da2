"""What many tests need."""

import gc
import hashlib
import io
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

import prefetch
from prefetch.commands.app import main

ROOT = Path(__file__).parent.parent
PREFETCHD = [sys.executable, str(ROOT / "run_pipeline.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
RAW = {"dtype": "uint8", "layout": "HWC"}
AUGMENTED = {
    "order": {"type": "shuffle", "group_by_aspect": True},
    "transforms": [{"type": "resize", "short_edge": [96, 112, 128]}, {"type": "flip"}],
    "output": {"normalize": "imagenet", "pad_to_multiple": 32},
}

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def config(source, batch_size=4, workers=0, runtime=(), **stream):
    streams = {"train": {"source": source, "batch_size": batch_size, **stream}}
    return {"runtime": {"workers": workers, **dict(runtime)}, "streams": streams}


def with_runtime(settings, **runtime):
    return settings | {"runtime": settings.get("runtime", {}) | runtime}


def saved(settings, folder, name="job"):
    file = folder / f"{name}.yaml"
    file.write_text(yaml.safe_dump(settings, sort_keys=False))
    return file


def epoch(settings, stream=None, **ranks):
    with prefetch.Loader(settings, stream, **ranks) as loader:
        return list(loader)


def whole(source, **stream):
    """The first thousand samples, in one batch."""
    return epoch(config(source, 1000, **stream))[0]


def fingerprint(value):
    """Of every byte, shape and type."""
    if isinstance(value, prefetch.Batch):
        value = {name: field for name, field in vars(value).items() if not name.startswith("_")}
    if hasattr(value, "numpy"):
        value = value.cpu().numpy()
    if isinstance(value, np.ndarray):
        text = f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, dict):
        text = str({key: fingerprint(item) for key, item in value.items()}).encode()
    elif isinstance(value, list | tuple):
        text = str([type(value).__name__, *map(fingerprint, value)]).encode()
    else:
        text = repr(value).encode()
    return hashlib.sha1(text).hexdigest()[:12]


def is_shared(array):
    start = array.ctypes.data
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:prefetchd" in line]
    return any(int(low, 16) <= start < int(high, 16) for low, high in spans)


def said(settings, pattern):
    """The first batch, after the Loader has warned once with `pattern`, and `check` has said the same."""
    with pytest.warns(prefetch.DataWarning, match=pattern) as caught:
        batches = epoch(settings)
    with tempfile.TemporaryDirectory() as folder:
        assert re.search(pattern, cli("check", saved(settings, Path(folder))).out)
    assert [one.category for one in caught].count(prefetch.DataWarning) == 1
    return batches[0]


def write(folder, files):
    """Text files, and a picture 100 wide and 80 high for each None."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(folder / name, 100, 80) if text is None else (folder / name).write_text(text)
    return str(folder)


def take(loader, steps):
    return [fingerprint(batch) for batch in loader.steps(steps)]


def undisturbed(settings, steps, stream=None, **ranks):
    """What `workers: 0` gives, without the picture cache."""
    with prefetch.Loader(settings | {"runtime": {"workers": 0, "picture_cache_gb": 0}}, stream, **ranks) as loader:
        return take(loader, steps)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.01)
    return result


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(pid):
    process = psutil.Process(pid)
    for one in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            one.kill()


def worker_pids(loader):
    return [worker["pid"] for worker in loader.stats()["workers"]]


def picture_keepers():
    """The processes that keep a picture cache for this test."""
    folder, found = os.environ["PREFETCH_RUNTIME_DIR"], []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_keeper = process.cmdline()[2:4] == ["-m", "prefetch.daemon.picture_keeper"]
            found += [process] * (is_keeper and process.environ().get("PREFETCH_RUNTIME_DIR") == folder)
    return found


def wait_for_full_queues(loader):
    def are_full():
        ranks = [rank for stream in loader.stats()["streams"].values() for rank in stream["ranks"]]
        return all(rank["queued"] >= rank["queue_size"] - 1 for rank in ranks)

    wait_for(are_full)


def cli(*arguments):
    """Runs the command line in this process. An exception that would show a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["prefetchd", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        warnings.catch_warnings(action="default"),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return SimpleNamespace(code=ending.value.code or 0, out=out.getvalue(), err=err.getvalue())


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    assert result.out, result.err
    return json.loads(result.out)


def run(*command, **options):
    """The output of a command that has to succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **{"cwd": ROOT} | options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def trainer(settings, steps, **ranks):
    """A command that prints a fingerprint a step, and then waits for a line before it ends."""
    return [sys.executable, "-m", "tests.trainer", json.dumps([settings, steps, ranks])]


def leave_group():
    """A rank's last act. One of gloo's threads that frees a tensor while Python ends would abort the process."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        gc.collect()  # a model that is still about would keep the group, and with it those threads
        distributed.destroy_process_group()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def picture(path, width=40, height=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(width * height).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def npz(folder, images, name="arrays", **columns):
    np.savez(folder / f"{name}.npz", images=images, **columns)
    labels = {"labels": "labels"} if "labels" in columns else {}
    return {"type": "npz", "path": str(folder / f"{name}.npz"), **labels}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def shift_between(image, expected, compared=True):
    """By how many pixels one (H, W, C) image is moved against the other, from a fit of their difference to its slopes.

    Noise and blur leave it near 0. So does an image without slopes, in which a shift does not show.
    """
    slopes = np.stack(np.gradient((image + expected) / 2, axis=(0, 1)), axis=-1)
    compared = np.broadcast_to(compared, image.shape)
    slopes, differences = slopes[compared], (image - expected)[compared]
    return abs(np.linalg.solve(slopes.T @ slopes + np.eye(2) * (0.1 * len(slopes) + 1), slopes.T @ differences)).max()


def python_source(name, **arguments):
    return {"type": "python", "factory": f"tests.user_code:{name}", "args": arguments}


def python_transform(name, **arguments):
    return {"type": "python", "function": f"tests.user_code:{name}", "args": arguments}


def each_sample(batches):
    """A fingerprint of all that each sample has, without the padding that its neighbours bring."""

    def one(batch, i):
        (height, width), is_planar = batch.sizes[i], batch.images.shape[1] <= 3
        planes = {"": batch.images} | batch.maps
        cut = {
            k: v[i, :, :height, :width] if is_planar and v.ndim == 4 else v[i, :height, :width]
            for k, v in planes.items()
        }
        labels = [None if column is None else column[i] for column in (batch.labels, batch.soft_labels)]
        box = None if np.isnan(batch.scales[i]).any() else batch.to_original(i, [1, 2, 3, 4])
        return fingerprint([cut, batch.targets[i], batch.names[i], batch.scales[i], labels, box])

    return [
        [one(view, i) for view in itertools.chain([batch], *batch.views.values())]
        for batch in batches
        for i in range(len(batch))
    ]
