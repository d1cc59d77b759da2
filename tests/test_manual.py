"""The manual's fragments and shell commands, run as they stand. Its whole programs are in `test_recipes`."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import prefetch
from prefetch.ipc.connection import running_daemons
from tests.kit import PREFETCHD, ROOT, TORCHRUN, config, free_port, run, saved, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def workplace(shapes, tmp_path, monkeypatch):
    """Holds the configs that the manual names, and has its programs on the path."""
    monkeypatch.chdir(tmp_path)
    stream = {"transforms": [{"type": "resize", "size": 64}], "order": {"type": "shuffle"}}
    saved(config(shapes, 8, workers=1, output={"normalize": "imagenet"}, **stream), tmp_path, "coco")
    saved(config(shapes, 8, output={"dtype": "uint8"}, **stream), tmp_path, "uint8")
    (tmp_path / "venv/bin").mkdir(parents=True)
    for name, command in {"prefetchd": PREFETCHD, "torchrun": TORCHRUN}.items():
        (tmp_path / "venv/bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (tmp_path / "venv/bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)


def block(page, start):
    """The code block of that page which holds `start`."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    return next(code for code in blocks if start in code)


def test_the_loaders_and_their_checkpoint(spawn):
    service = re.search(r"ExecStart=(.*)", block("clusters", "[Service]"))[1]
    spawn(*service.replace("%h", os.getcwd()).split())
    wait_for(running_daemons)
    loaders = [eval(line, {"prefetch": prefetch}) for line in block("interface", "prefetch.connect").splitlines()]
    assert [len(loader) for loader in loaders] == [6] * 3
    next(iter(loaders[0]))
    exec(block("interface", "load_state_dict"), names := {"loader": loaders[0]})
    assert names["state"]["step"] == 1 and len(list(loaders[0])) == 5
    watch = spawn(
        "sh", "-c", "exec " + block("tuning", "--watch"), env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    )
    assert any("coco" in line for line in watch.stdout)


def test_tensors_on_a_device():
    torch = pytest.importorskip("torch")
    code = block("frameworks", "devices=")
    code = code if torch.cuda.device_count() > 1 else re.sub(r"cuda(:\d)?", "cpu", code)
    exec(code, names := {})
    assert [len(batch.images) for batch in next(iter(names["loader"]))] == [4, 4]


def test_offloading():
    torch, steps = pytest.importorskip("torch"), []
    exec(
        block("offload", "offload=").replace("cuda", "cuda" if torch.cuda.is_available() else "cpu"),
        {"train_step": steps.append},
    )
    assert steps[0].dtype == torch.bfloat16


def test_the_index_and_the_timeline():
    assert (
        run("sh", "-ec", block("storage", "--beside-data").replace(" --beside-data", ""), cwd=".").count("50 samples")
        == 2
    )
    with prefetch.Loader("coco.yaml"):
        run("sh", "-ec", block("tuning", "prefetchd trace").replace("5", "0.2"), cwd=".")
    assert "traceEvents" in Path("trace.json").read_text()


def test_detection_models_get_their_arguments():
    loader = pytest.importorskip("prefetch.torch").Loader
    for_torchvision, for_detr = block("frameworks", "for_detr").splitlines()
    names = {"batch": next(iter(loader("uint8.yaml"))), "model": lambda images, targets: len(targets)}
    exec(for_torchvision, names)
    names |= {"batch": next(iter(loader("coco.yaml"))), "model": lambda **inputs: type("", (), {"loss": inputs})}
    exec(for_detr, names)
    assert names["losses"] == 8 and names["loss"].keys() == {"pixel_values", "pixel_mask", "labels"}


def test_bench_and_tune():
    assert "images/s" in run("sh", "-ec", block("tuning", "prefetchd tune").replace("60", "6"), cwd=".")


def test_the_slurm_script_runs_with_both_nodes_on_this_machine():
    pytest.importorskip("torch")
    Path("train.py").write_text("import prefetch\nprint('took', len(next(iter(prefetch.Loader('coco.yaml')))))")
    slurm = 'scontrol() { echo 127.0.0.1; }\nsrun() { "$@" & wait_for=$!; "$@"; wait $wait_for; }\n'
    script = block("clusters", "#SBATCH").replace("--nproc-per-node 8", "--nproc-per-node 1 --local-addr 127.0.0.1")
    assert run("sh", "-ec", slurm + script.replace("29500", str(free_port())), cwd=".").count("took") == 2


def test_a_remote_worker_joins(spawn):
    commands = block("clusters", "prefetchd keys").replace("trainer1:5555", f"127.0.0.1:{free_port()}").splitlines()
    subprocess.run(commands[0], shell=True, check=True)
    for command in commands[1:]:
        spawn(shutil.which("sh"), "-c", f"exec {command}")
    wait_for(lambda: any(w["kind"] == "remote" for one in running_daemons().values() for w in one["workers"]), 60)
