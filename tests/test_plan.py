"""Which sample stands where: orders, tails and the split over ranks."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from prefetch import ConfigError, Loader
from prefetch.sampling.draws import Draws
from prefetch.sampling.orders import Batching, Population, RepeatFactor, Sequential, Shuffle
from prefetch.sampling.plan import Plan, Schedule
from tests.kit import config, epoch, noise, npz

counts, small = st.integers(1, 60), st.integers(1, 5)
orders = st.sampled_from([Sequential(), Shuffle(), Shuffle(group_by_aspect=True)])
tails = st.sampled_from(["drop", "short", "pad", "wrap"])


def steps_of(order, count, shard_size, ranks, tail, number=0, seed=0, population=None):
    """For each step of an epoch, each rank's rows."""
    population = population or Population(count, portrait=np.arange(count) % 3 == 0)
    batching = Batching(shard_size * ranks, ranks)
    schedule = Schedule.checked("s", order, order.length(population, batching.batch_size), batching, tail)
    plan = Plan(order, population, schedule, seed, ranks)
    return [[plan.shard(number, step, rank) for rank in range(ranks)] for step in range(schedule.steps(number))]


def valid_samples(steps):
    return [sample for step in steps for rows in step for sample in rows.samples[rows.valid].tolist()]


@given(orders, counts, small, small, st.sampled_from(["short", "pad"]))
def test_evaluation_scores_each_sample_once(order, count, shard_size, ranks, tail):
    steps = steps_of(order, count, shard_size, ranks, tail)
    assert sorted(valid_samples(steps)) == list(range(count))
    assert tail == "short" or all(len(rows.samples) == shard_size for step in steps for rows in step)


@given(orders, counts, small, small)
def test_drop_loses_less_than_a_batch_and_repeats_nothing(order, count, shard_size, ranks):
    assume(count >= shard_size * ranks)
    samples = valid_samples(steps_of(order, count, shard_size, ranks, "drop"))
    assert len(set(samples)) == len(samples) == count - count % (shard_size * ranks)


@given(orders, counts, small, small)
def test_wrap_runs_whole_epochs_back_to_back(order, count, shard_size, ranks):
    samples = [
        s for number in range(5) for s in valid_samples(steps_of(order, count, shard_size, ranks, "wrap", number))
    ]
    assert len(samples) % (shard_size * ranks) == 0
    for first in range(0, 5 * count, count):
        assert sorted(samples[first : first + count]) == list(range(count))


@given(orders, counts, small, small, tails, st.integers(0, 3))
def test_a_step_has_the_same_samples_and_draws_on_any_number_of_ranks(order, count, shard_size, ranks, tail, number):
    assume(tail != "drop" or count >= shard_size * ranks)
    alone = steps_of(order, count, shard_size * ranks, 1, tail, number)
    for (one,), many in zip(alone, steps_of(order, count, shard_size, ranks, tail, number), strict=True):
        assert one.samples.tolist() == [sample for rows in many for sample in rows.samples]
        assert one.draws.keys.tolist() == [key for rows in many for key in rows.draws.keys]


@given(counts, small, small)
def test_only_the_remainders_of_the_aspect_groups_are_mixed(count, shard_size, ranks):
    steps = steps_of(Shuffle(group_by_aspect=True), count, shard_size, ranks, "short")
    assert sum(len({sample % 3 == 0 for sample in valid_samples([step])}) > 1 for step in steps) <= 1


def test_epochs_and_seeds_all_differ():
    runs = [steps_of(Shuffle(), 40, 4, 1, "drop", number, seed) for seed in range(3) for number in range(3)]
    assert len({tuple(valid_samples(steps)) for steps in runs}) == 9
    assert len({key for steps in runs for (rows,) in steps for key in rows.draws.keys.tolist()}) == 9 * 40


def test_draws_are_uniform_and_independent():
    values = Draws.keyed(0, 0, np.arange(50_000)).uniform(3)
    assert abs(np.histogram(values, 10, (0, 1))[0] / 15_000 - 1).max() < 0.03
    assert abs(np.corrcoef(np.hstack([values[1:], values[:-1]]).T) - np.eye(6)).max() < 0.02


def test_repeat_factor_shows_rare_classes_by_the_lvis_formula():
    classes = np.stack([np.r_[np.arange(100), 0, 1, 1], np.r_[np.zeros(100, int), 1, 1, 1]])
    population, order = Population(100, object_classes=classes), RepeatFactor(threshold=0.125)
    epochs = [valid_samples(steps_of(order, 100, 1, 1, "drop", n, population=population)) for n in range(40)]
    shown = Counter(sample for samples in epochs for sample in samples)
    assert shown[0] / 40 == pytest.approx((0.125 / 0.02) ** 0.5, abs=0.2)
    assert {shown[sample] for sample in range(2, 100)} == {40}


@pytest.mark.parametrize(("count", "ranks"), [(21, 2), (21, 4), (2, 4)])
def test_every_rank_gets_len_loader_steps_and_together_each_sample(tmp_path, count, ranks):
    settings, seen = config(npz(tmp_path, noise(count, 8, 8, 3))), []
    for rank in range(ranks):
        with Loader(settings, rank=rank, world_size=ranks) as loader:
            batches = list(loader)
            assert len(batches) == len(loader) == -(-count // 4)
        assert all(batch.images.shape == (len(batch), 3, 8, 8) for batch in batches)
        seen += [index for batch in batches for index in batch.indices]
    assert sorted(seen) == list(range(count))


def test_filler_is_marked(photos):
    assert epoch(config(photos, tail="pad"))[-1].valid.tolist() == [True, False, False, False]


def test_a_batch_that_the_ranks_cannot_share_is_refused_with_both_numbers(photos):
    with pytest.raises(ConfigError, match=r"batch_size is 10, which 4 ranks cannot share equally\. Use 8 or 12"):
        Loader(config(photos, 10), rank=0, world_size=4)


def test_a_dataset_smaller_than_a_dropped_batch_is_refused_with_both_numbers(photos):
    with pytest.raises(ConfigError, match=r"21 samples.*batch_size of 32"):
        Loader(config(photos, 32, tail="drop"))
