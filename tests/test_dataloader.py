"""The stand-in for PyTorch's DataLoader, against the real one."""

import os
import sys
import threading

import pytest

from prefetch import ConfigError, SampleError
from tests.kit import ROOT, fingerprint, run
from tests.user_code import Faulty, Numbers, Random

torch = pytest.importorskip("torch")
DataLoader = pytest.importorskip("prefetch.torch").DataLoader
data = torch.utils.data

pytestmark = pytest.mark.slow  # each worker has to import PyTorch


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


def test_what_it_cannot_honour_is_an_error():
    with pytest.raises(ConfigError, match="IterableDataset"):
        DataLoader(data.ChainDataset([]))
    with pytest.raises(ConfigError, match="cannot be sent to the workers"):
        iter(DataLoader([threading.Lock()], num_workers=1))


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
