"""A Loader finds its rank however the job was launched."""

import json
import os
import pickle
import shutil
import sys
from types import SimpleNamespace

import pytest

from prefetch import DataWarning, Loader, SplitLoader
from tests.kit import ROOT, TORCHRUN, config, free_port, noise, npz, run, saved, take

SLURM = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4}
SCRIPT = ROOT / "tests/launched.py"


@pytest.fixture
def settings(tmp_path):
    return config(npz(tmp_path, noise(24, 6, 6, 3)), 8, order={"type": "shuffle"})


@pytest.fixture
def join_group(monkeypatch):
    """Stands in for `init_process_group`, so that the quick tests need no torch."""

    def join(rank, size):
        answers = {"is_available": True, "is_initialized": True, "get_rank": rank, "get_world_size": size}
        group = SimpleNamespace(**{name: lambda answer=answer: answer for name, answer in answers.items()})
        monkeypatch.setitem(sys.modules, "torch.distributed", group)

    return join


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param({}, (0, 1), id="alone"),
        pytest.param(SLURM | {"RANK": 5, "WORLD_SIZE": 8}, (5, 8), id="torchrun under srun"),
        pytest.param(SLURM | {"SLURM_PROCID": 1}, (1, 4), id="srun"),
        pytest.param({"SLURM_PROCID": 0, "SLURM_NTASKS": 4}, (0, 1), id="sbatch without srun"),
        pytest.param(SLURM | {"SLURM_PTY_PORT": 40000}, (0, 1), id="a shell from srun --pty"),
        pytest.param(SLURM | {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 8}, (3, 8), id="mpirun under Slurm"),
        pytest.param({"PMI_RANK": 1, "PMI_SIZE": 2}, (1, 2), id="MPICH"),
    ],
)
def test_ranks_come_from_the_launchers_variables(monkeypatch, settings, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with Loader(settings) as loader:
        assert (loader.rank, loader.world_size) == expected
        assert sum(map(len, loader)) == 24 // expected[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_follows_a_group_that_is_made_after_it(settings, join_group, workers):
    with Loader(settings, rank=1, world_size=2) as told:
        expected = take(told, 4)
    with Loader(settings | {"runtime": {"workers": workers}}) as loader:
        next(iter(loader))  # a look at the data, before training starts
        join_group(1, 2)
        loader.set_epoch(0)
        assert take(loader, 4) == expected and loader.state_dict()["world_size"] == 2


def test_a_pickled_loader_goes_on_from_its_position(settings):
    with Loader(settings | {"runtime": {"workers": 1}}) as loader:
        take(loader, 2)
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert take(copy, 3) == take(loader, 3)


def test_arguments_that_disagree_with_the_group_are_obeyed_and_said(settings, join_group):
    join_group(1, 2)
    with pytest.warns(DataWarning, match="told that it is rank 0 of 1.*group says rank 1 of 2") as said:
        assert sum(map(len, Loader(settings, rank=0, world_size=1).steps(6))) == 48
    assert len(said) == 1
    assert len(next(iter(SplitLoader(settings, gpus=4)))) == 4


def test_variables_that_disagree_with_the_group_are_overruled_and_said(settings, join_group, monkeypatch):
    monkeypatch.setenv("RANK", "0")  # as where the variables count machines, and each spawns its own processes
    monkeypatch.setenv("WORLD_SIZE", "2")
    join_group(3, 4)
    with pytest.warns(DataWarning, match="variables say rank 0 of 2.*rank 3 of 4"):
        assert sum(map(len, Loader(settings))) == 6


def launcher(name):
    """The command's start, and the arguments of `launched.py`."""
    torchrun = [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2]
    if name == "mpirun":
        if not shutil.which("mpirun.openmpi"):
            pytest.skip("needs Open MPI")
        local = ["--mca", "oob_tcp_if_include", "lo", "--allow-run-as-root", "--oversubscribe"]
        return ["mpirun.openmpi", *local, "-n", 2, sys.executable], ["without_group"]
    pytest.importorskip(name.split()[0] if name.startswith(("lightning", "accelerate")) else "torch")
    if name == "accelerate":
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
        return [*launch, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()], ["accelerated"]
    return (torchrun, ["without_group"]) if name == "torchrun" else ([sys.executable], name.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("torchrun", "mpirun", "spawned", "spawned_with_the_loader", "accelerate"),
        *("lightning ddp", "lightning ddp_spawn", "lightning ddp_fork"),
    ],
)
def test_real_launchers_give_two_processes_disjoint_halves(settings, tmp_path, name):
    start, (how, *more) = launcher(name)
    file = saved(settings | {"runtime": {"workers": 1}}, tmp_path)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run(*start, SCRIPT, how, file, tmp_path, *more, cwd=tmp_path, env=environment)
    first, second = (json.loads(part.read_text()) for part in tmp_path.glob("*.json"))
    assert len(first) == len(second) and sorted(first + second) == list(range(24))
