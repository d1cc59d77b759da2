"""The programs in `examples/`, run as a user would."""

import os
import re
import sys
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from tests.kit import ROOT, TORCHRUN, config, free_port, noise, npz, run, saved, wait_for

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def last_figure(output):
    return float(re.findall(r"\d\.\d{3}$", output, re.MULTILINE)[-1])


def test_a_detector_that_is_killed_and_resumed_mid_epoch_ends_with_the_same_weights(demo, tmp_path, spawn):
    pytest.importorskip("pycocotools")

    def command(name):
        script = ROOT / "examples/train_detector.py", demo, demo.parent / "val.json", "--epochs", 3
        return *TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2, *script, "--checkpoint", tmp_path / name

    assert last_figure(run(*command("whole.pt"))) > 0.05
    job = psutil.Process(spawn(*command("broken.pt")).pid)
    wait_for((tmp_path / "broken.pt").exists, 120)
    for process in [*job.children(), job]:
        process.kill()
    assert torch.load(tmp_path / "broken.pt")["loader"]["step"] > 0
    run(*command("broken.pt"))
    whole, resumed = (torch.load(tmp_path / name)["model"] for name in ("whole.pt", "broken.pt"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def colours(folder, **output):
    """A config whose classes are red, green and blue noise."""
    labels = np.arange(97) % 3
    source = npz(folder, noise(97, 16, 16, 3) // 2 + 100 * np.eye(3, dtype=np.uint8)[labels, None, None], labels=labels)
    val = {"source": source, "batch_size": 8, "output": {"normalize": "dataset", **output}}
    return saved({"streams": {"train": val | {"order": {"type": "shuffle"}}, "val": val}}, folder)


@pytest.mark.parametrize("devices", [1, 2])
def test_lightning_learns_and_keeps_the_loaders_position(tmp_path, devices):
    pytest.importorskip("lightning")
    script = ROOT / "examples/with_lightning.py"
    assert last_figure(run(sys.executable, script, colours(tmp_path), devices, cwd=tmp_path)) == 1
    checkpoint = torch.load(next(tmp_path.glob("checkpoints/*.ckpt")))
    assert checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["epoch"] == 5


def test_keras_learns(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)}
    if not find_spec("keras"):
        pytest.skip("needs keras")
    output = run(sys.executable, ROOT / "examples/with_keras.py", colours(tmp_path, layout="HWC"), env=environment)
    assert last_figure(output) == 1


def test_jax_learns(tmp_path):
    if not find_spec("jax"):
        pytest.skip("needs jax")
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    assert last_figure(run(sys.executable, ROOT / "examples/with_jax.py", colours(tmp_path), env=environment)) == 1


def test_the_jax_examples_arrays_hold_no_slot_and_outlast_its_refilling(tmp_path):
    if not find_spec("jax"):
        pytest.skip("needs jax")
    settings = config(npz(tmp_path, noise(160, 64, 64, 3), labels=np.arange(160)), workers=1)
    script = f"""
import numpy as np, prefetch
from examples.with_jax import on_device
from tests.kit import epoch, is_shared
with prefetch.Loader({settings}) as loader:
    kept = [images for images, _ in on_device(loader)]
    assert is_shared(next(iter(loader)).images)
assert not any(is_shared(np.asarray(images)) for images in kept)
print(sum(np.array_equal(images, batch.images) for images, batch in zip(kept, epoch({settings}))))
"""
    assert run(sys.executable, "-c", script, env=os.environ | {"JAX_PLATFORMS": "cpu"}).split() == ["40"]


def test_ray_train_gives_each_worker_its_half(tmp_path, cluster):
    cluster.start_node(0, cores=2)
    output = run(*cluster.inside(0), sys.executable, ROOT / "examples/with_ray_train.py", colours(tmp_path))
    assert all(f"rank {rank} of 2: 48 images an epoch, accuracy 1.000" in output for rank in (0, 1))
