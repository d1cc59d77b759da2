"""The drop-in replacement for PyTorch's DataLoader, against the real one."""

import os
import sys
import threading

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch import ConfigError, DataWarning, SampleError
from tests.kit import ROOT, fingerprint, is_running, run, wait_for
from tests.user_code import Faulty, Numbers, Random

torch = pytest.importorskip("torch")
DataLoader = pytest.importorskip("prefetch.torch").DataLoader
pinned_ahead = pytest.importorskip("prefetch.torch.device_stage").pinned_ahead
data = torch.utils.data

pytestmark = pytest.mark.slow


def two_epochs(kind, dataset, **options):
    torch.manual_seed(5)
    loader, epochs = kind(dataset, num_workers=2, **options), []
    for epoch in range(2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        epochs.append([fingerprint(batch) for batch in loader])
    return len(loader), epochs


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 6, "shuffle": True},
        {"batch_size": 6, "shuffle": True, "drop_last": True, "persistent_workers": True},
        {"batch_size": 3, "sampler": data.DistributedSampler(Numbers(), num_replicas=2, rank=1)},
        {"batch_sampler": [[3, 3, 1], [39]], "collate_fn": lambda samples: tuple(zip(*samples, strict=True))},
        {"batch_size": None},
    ],
    ids=lambda options: " ".join(options),
)
def test_it_gives_pytorchs_batches_whatever_the_rank_variables_say(options, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert two_epochs(DataLoader, Numbers(), **options) == two_epochs(data.DataLoader, Numbers(), **options)


def test_random_draws_differ_for_each_sample_and_epoch_and_follow_the_seed():
    _, (first, second) = result = two_epochs(DataLoader, Random(8))
    assert len({*first, *second}) == 16 and two_epochs(DataLoader, Random(8)) == result


def test_a_change_to_the_dataset_reaches_workers_that_are_not_persistent():
    loader = DataLoader(Numbers(4, size=1), batch_size=4, num_workers=1)
    assert next(iter(loader))[0].shape == (4, 1)
    loader.dataset.size = 2
    assert next(iter(loader))[0].shape == (4, 2)


def test_a_crash_is_survived_and_a_bug_is_named(tmp_path):
    crashing = DataLoader(Faulty("segfault", tmp_path, times=1), batch_size=8, num_workers=1)
    assert torch.cat([indices for _, indices in crashing]).tolist() == list(range(40))
    with pytest.raises(SampleError, match=r"Faulty\[13\]: ZeroDivisionError"):
        list(DataLoader(Faulty("bug", tmp_path), batch_size=8, num_workers=1))


def test_an_iterable_dataset_runs_with_one_notice():
    class Counting(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

    with pytest.warns(DataWarning, match="IterableDataset") as caught:
        loader = DataLoader(Counting(), 2, num_workers=1)
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == [[[0, 1], [2, 3], [4]]] * 2
    assert len(caught) == 1


KINDS = {
    "tensors": lambda count: data.TensorDataset(torch.arange(count * 3.0).view(-1, 3), torch.arange(count)),
    "views": lambda count: list(zip(torch.arange(count * 9000.0).view(count, -1), "ab" * count, strict=False)),
    "dicts": lambda count: data.Subset([{"x": np.full(2, n), "y": [n, 0.5]} for n in range(2 * count)], range(count)),
}
SAMPLERS = {
    "none": lambda count: {},
    "shuffle": lambda count: {"shuffle": True},
    "generator": lambda count: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "subset": lambda count: {"sampler": data.SubsetRandomSampler(torch.randperm(count))},
    "weighted": lambda count: {"sampler": data.WeightedRandomSampler(torch.rand(count), 2 * count)},
    "distributed": lambda count: {"sampler": data.DistributedSampler(range(count), 3, 1)},
}


@settings(max_examples=40)
@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from(list(SAMPLERS)),
    st.integers(1, 12),
    st.integers(1, 5),
    st.integers(0, 2),
    st.booleans(),
    st.booleans(),
)
def test_it_is_pytorchs_for_random_datasets_samplers_and_arguments(
    kind, sampler, count, size, workers, drops, persists
):
    def trace(loader_class):
        torch.manual_seed(count)
        options = {"num_workers": workers, "drop_last": drops, "persistent_workers": persists and workers > 0}
        loader = loader_class(KINDS[kind](count), size, **SAMPLERS[sampler](count), **options)
        return [(len(epoch := iter(loader)), fingerprint(list(epoch))) for _ in range(2)], torch.rand(1).item()

    assert trace(DataLoader) == trace(data.DataLoader)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("persists", [False, True])
def test_a_checkpoint_resumes_with_the_same_samples_and_draws(sampler, persists, tmp_path):
    def make():
        torch.manual_seed(0)
        return DataLoader(
            data.StackDataset(range(9), Random(9)),
            2,
            num_workers=1,
            persistent_workers=persists,
            **SAMPLERS[sampler](9),
        )

    loader, batches = make(), []
    list(loader)
    getattr(loader.sampler, "set_epoch", int)(1)
    for step, batch in enumerate(loader):
        batches.append(fingerprint(batch))
        torch.save(loader.state_dict(), tmp_path / f"{step}.pt")
    for step in (0, len(batches) - 1):
        (resumed := make()).load_state_dict(torch.load(tmp_path / f"{step}.pt"))
        before = torch.manual_seed(77).get_state()
        assert list(map(fingerprint, resumed)) == batches[step + 1 :] and torch.equal(before, torch.get_rng_state())
        assert len(list(resumed)) == len(batches)


def test_a_checkpoint_of_another_sampler_is_refused():
    loader, other = DataLoader(range(99), 2, shuffle=True), DataLoader(range(98), 3, shuffle=True)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ConfigError, match="does not repeat"):
        iter(other)


SCALE = 1


def test_workers_see_globals_shared_tensors_locks_and_maps_as_pytorchs_do(monkeypatch, tmp_path):
    class Shared:
        lock, shift, mapped = (
            threading.Lock(),
            torch.zeros(1).share_memory_(),
            np.memmap(tmp_path / "m", "i8", "w+", shape=1),
        )

        def __len__(self):
            return 1

        def __getitem__(self, index):
            with self.lock:
                return SCALE, int(self.shift), int(self.mapped[0])

    monkeypatch.setitem(globals(), "SCALE", 5)
    loader = DataLoader(Shared(), None, num_workers=1, persistent_workers=True)
    assert list(loader) == [[5, 0, 0]]
    Shared.shift[0], Shared.mapped[0] = 6, 7
    assert list(loader) == [[5, 6, 7]]


def test_ranks_draw_differently_and_worker_init_fn_decides_the_draws():
    def draws(seed, **options):
        torch.manual_seed(seed)
        return [float(numpys) for _, numpys in DataLoader(Random(8), num_workers=2, **options)]

    assert not set(draws(0, sampler=[0, 2])) & set(draws(0, sampler=[1, 3]))
    assert not set(draws(0)) & set(draws(1))
    seeded = [
        draws(seed, worker_init_fn=lambda worker, own=own: np.random.seed(own + worker))
        for seed, own in ((0, 5), (1, 5), (0, 6))
    ]
    assert seeded[0] == seeded[1] != seeded[2]


def test_tensors_as_keys_do_not_bring_their_whole_storage():
    sampler = data.SubsetRandomSampler(torch.randperm(1_000_000))
    batch = next(iter(DataLoader(torch.arange(1_000_000), 512, sampler=sampler, num_workers=1)))
    assert len(set(batch.tolist())) == 512


@pytest.mark.parametrize("workers", [0, 2])
def test_after_a_samples_error_the_next_batch_comes(tmp_path, workers):
    batches = iter(DataLoader(Faulty("bug", tmp_path), 8, num_workers=workers))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [indices[0] for _, indices in batches] == [16, 24, 32]


def test_workers_end_with_their_epoch_and_a_killed_daemon_is_forked_again():
    before = set(psutil.Process().children(recursive=True))
    batches = iter(DataLoader(Numbers(), 4, num_workers=1))
    first = next(batches)
    started = set(psutil.Process().children(recursive=True)) - before
    next(iter(set(psutil.Process().children()) - before)).kill()
    assert torch.cat([indices for _, indices in (first, *batches)]).tolist() == list(range(40))
    started |= set(psutil.Process().children(recursive=True)) - before
    wait_for(lambda: not any(is_running(process.pid) for process in started))


def test_pinning_runs_in_another_thread_and_keeps_the_order_of_batches_and_errors():
    def batches():
        yield from range(3)
        raise KeyError

    seen = []
    with pytest.raises(KeyError):
        seen.extend(
            pinned_ahead(batches(), lambda batch: (batch, threading.current_thread() is threading.main_thread()))
        )
    assert seen == [(0, False), (1, False), (2, False)]


SCRIPT = """
import collections, torch
from prefetch.torch import DataLoader

Sample = collections.namedtuple("Sample", "value worker")
OFFSET = 100

class Mine(torch.utils.data.Dataset):
    def __len__(self):
        return 5
    def __getitem__(self, index):
        return Sample(torch.tensor(index + OFFSET), self.mark)

def init(worker):
    torch.utils.data.get_worker_info().dataset.mark = f"worker {worker}"

for batch in DataLoader(Mine(), 3, num_workers=1, worker_init_fn=init):
    print(type(batch) is Sample, batch.value.tolist(), batch.worker[0])
"""


def test_a_dataset_from_an_unguarded_main_script_works(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = run(sys.executable, tmp_path / "train.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert output.splitlines() == ["True [100, 101, 102] worker 0", "True [103, 104] worker 0"]


def test_a_dataset_whose_repr_fails_is_read():
    class Shy(list):
        def __repr__(self):
            raise AttributeError("root")

    assert [batch.tolist() for batch in DataLoader(Shy(range(4)), 2, num_workers=1)] == [[0, 1], [2, 3]]
