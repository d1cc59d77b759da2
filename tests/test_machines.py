"""Two training machines under real torchrun, each with a daemon of its own."""

import json
import os
import subprocess

import pytest

import prefetch
from tests.kit import AUGMENTED, TORCHRUN, config, fingerprint, free_port, saved

RANK = """
import json, pathlib, sys, torch.distributed
from prefetch.torch import Loader
from tests.kit import fingerprint

torch.distributed.init_process_group("gloo")
with Loader(sys.argv[1]) as loader:
    loader.check_ranks()
    seen = [fingerprint([batch.images, batch.indices]) for batch in loader.steps(8)]
    torch.distributed.barrier()
    report = loader.stats()
    ranks = [rank["rank"] for rank in report["streams"]["train"]["ranks"]]
    pathlib.Path(sys.argv[1]).with_name(f"{loader.rank}.json").write_text(json.dumps([seen, report["pid"], ranks]))
    torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def train(spawn, tmp_path, runtime_folder):
    pytest.importorskip("torch")
    (tmp_path / "rank.py").write_text(RANK)

    def on_machines(*configs):
        layout = ["--nnodes", 2, "--nproc-per-node", 2, "--master-port", free_port()]
        machines = [
            spawn(
                *[*TORCHRUN, *layout, "--node-rank", n, tmp_path / "rank.py", saved(settings, tmp_path, f"m{n}")],
                env=os.environ | {"PREFETCH_RUNTIME_DIR": f"{runtime_folder}/{n}"},
                stderr=subprocess.STDOUT,
            )
            for n, settings in enumerate(configs)
        ]
        return [(machine.communicate()[0], machine.returncode) for machine in machines]

    return on_machines


@pytest.mark.slow
def test_two_machines_together_give_the_one_machine_run(train, photos, own_photos, tmp_path):
    outputs = train(*(config(source, 8, workers=1, **AUGMENTED) for source in (photos, own_photos)))
    assert [code for _, code in outputs] == [0, 0], outputs
    seen, daemons, served = zip(*(json.loads((tmp_path / f"{r}.json").read_text()) for r in range(4)), strict=True)
    assert daemons[0] == daemons[1] != daemons[2] == daemons[3] and served == ([0, 1], [0, 1], [2, 3], [2, 3])
    with prefetch.SplitLoader(config(photos, 8, **AUGMENTED), gpus=4) as one_machine:
        expected = [tuple(fingerprint([b.images, b.indices]) for b in step) for step in one_machine.steps(8)]
    assert list(zip(*seen, strict=True)) == expected


@pytest.mark.slow
def test_machines_with_other_settings_fail_with_what_differs(train, photos):
    for output, code in train(config(photos, workers=1, seed=1), config(photos, workers=1, seed=2)):
        assert code and "seed is 1 on rank 0 and 2 on rank 2" in output


def test_ranks_with_other_data_or_another_position_are_told_so(photos, own_photos):
    os.remove(f"{own_photos['path']}/a/00.jpg")
    with prefetch.Loader(config(photos)) as first, prefetch.Loader(config(own_photos)) as second:
        start = first.state_dict()
        prefetch.check_agreement([start, start])
        with pytest.raises(prefetch.ConfigError, match=r"data\.samples is 21 on rank 0 and 20 on rank 1"):
            prefetch.check_agreement([start, second.state_dict()])
        next(iter(first))
        with pytest.raises(prefetch.ConfigError, match="step is 0 on rank 0 and 1 on rank 2"):
            prefetch.check_agreement([start, start, first.state_dict()])
