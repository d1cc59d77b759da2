"""Validation on ranks that cannot share the last step equally."""

import json

import numpy as np
import pytest

from prefetch.sampling.orders import Population, Sequential
from prefetch.sampling.plan import Plan, Schedule
from tests.kit import TORCHRUN, config, epoch, free_port, noise, npz, run


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_a_frameworks_validation_loss_is_the_mean_over_all_samples(tmp_path, framework):
    pytest.importorskip(framework)
    from tests.validating import CASES

    run(*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2, "-m", "tests.validating", framework, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for (samples, batch_size), (mean, steps), (other_mean, other_steps) in zip(CASES, *ranks, strict=True):
        assert mean == other_mean == pytest.approx(np.mean(np.arange(samples) ** 2))
        assert sorted(index for step in steps + other_steps for index in step) == list(range(samples))
        assert len(steps) == len(other_steps)
        if batch_size > 2 and samples > 1:
            assert all(steps + other_steps)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_spread_tail_has_each_sample_once_and_no_empty_shard_that_can_be_avoided(ranks, size):
    for samples in range(1, 3 * ranks * size):
        schedule = Schedule(samples, ranks * size, "short")
        plan, steps = Plan(Sequential(), Population(samples), schedule, 0, ranks), schedule.steps(0)
        shards = [plan.shard(0, step, rank, spread=True).samples for step in range(steps) for rank in range(ranks)]
        assert np.concatenate(shards).tolist() == list(range(samples)) and max(map(len, shards)) <= size
        assert all(map(len, shards)) == (samples >= steps * ranks)


def test_a_plain_loop_keeps_each_steps_samples_and_an_equal_number_of_steps(tmp_path):
    settings = config(npz(tmp_path, noise(9, 2, 2, 3)), 8)
    shards = [[batch.indices.tolist() for batch in epoch(settings, rank=rank, world_size=2)] for rank in range(2)]
    assert shards == [[[0, 1, 2, 3], [8]], [[4, 5, 6, 7], []]]
