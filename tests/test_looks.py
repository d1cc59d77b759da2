"""A look at a batch, `next(iter(loader))`, costs nothing, and a `for` with `break` still ends its epoch."""

import pickle
from functools import partial

import pytest

from prefetch import ConfigError, Loader, SplitLoader
from tests.kit import config, noise, npz

EPOCH_0 = [(0, step) for step in range(5)]


@pytest.fixture
def settings(tmp_path):
    return config(npz(tmp_path, noise(20, 2, 2, 3)), order={"type": "shuffle"})


@pytest.fixture(params=[Loader, partial(SplitLoader, gpus=2)], ids=["Loader", "SplitLoader"])
def loader(request, settings):
    with request.param(settings) as made:
        yield made


def place(step):
    batch = step[-1] if isinstance(step, list) else step
    return batch.epoch, batch.step


def places(steps):
    return [place(step) for step in steps]


def look(loader):
    return next(iter(loader))


@pytest.mark.parametrize("step", [0, 2, 4])
@pytest.mark.parametrize("looks", [1, 2])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_the_rest_of_a_resumed_epoch_comes_after_a_look(loader, step, looks, sets_epoch):
    loader.load_state_dict(loader.state_dict() | {"step": step})
    for _ in range(looks):
        look(loader)
    if sets_epoch:
        loader.set_epoch(loader.epoch if looks == 1 else 0)
    assert places(loader) == EPOCH_0[step:]
    assert places(loader) == [(1, step) for step in range(5)]


def test_a_look_costs_no_epoch_however_the_batches_are_then_taken(loader):
    look(loader)
    assert places(list(loader)) == EPOCH_0
    loader.load_state_dict(loader.state_dict() | {"epoch": 0})
    look(loader)
    batches = iter(loader)
    assert [place(next(batches)) for _ in range(5)] == EPOCH_0


def test_a_break_at_the_first_batch_ends_the_epoch(loader):
    loader.load_state_dict(loader.state_dict() | {"step": 2})
    for _ in enumerate(loader):
        break
    assert places(loader)[0] == (1, 0)


def test_a_program_that_draws_every_batch_by_a_look_gets_new_ones(loader):
    assert [place(look(loader)) for _ in range(3)] == [(0, 0), (1, 0), (2, 0)]


def test_two_lines_that_draw_batches_by_looks_get_new_ones(loader):
    seen = [(place(next(iter(loader))), place(next(iter(loader)))) for _ in range(2)]
    assert seen == [((0, 0), (1, 0)), ((2, 0), (3, 0))]


def test_a_look_through_a_wrapper_or_before_pickling_costs_nothing(settings):
    def wrapped(batches):
        yield from batches

    with Loader(settings) as loader:
        look(wrapped(loader))
        with pickle.loads(pickle.dumps(loader)) as copy:
            assert places(copy) == places(loader) == EPOCH_0


def test_a_world_size_without_a_rank_allows_a_look_and_refuses_a_loop(settings, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # as in the processes that Lightning starts, before they make their group
    with Loader(settings) as loader, Loader(settings, rank=0, world_size=1) as told:
        assert len(look(loader)) == 4 and places(told) == EPOCH_0
        for loop in (places, list, lambda loader: list(loader.steps(1))):
            with pytest.raises(ConfigError, match=r"WORLD_SIZE is 2.*pass rank and world_size"):
                loop(loader)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_the_dataloader_resumes_after_a_look_and_not_after_a_break(options):
    make = partial(pytest.importorskip("prefetch.torch").DataLoader, range(20), 4, shuffle=True, **options)
    unbroken = make()
    batches, states = zip(*[(batch.tolist(), unbroken.state_dict()) for batch in unbroken], strict=True)
    resumed = make()
    resumed.load_state_dict(states[1])
    look(resumed), look(resumed)
    assert [batch.tolist() for batch in resumed] == list(batches[2:])
    assert len(list(resumed)) == 5
    resumed.load_state_dict(states[1])
    for _ in resumed:
        break
    assert len(list(resumed)) == 5
    resumed.load_state_dict(states[1])
    drawn = [(next(iter(resumed)).tolist(), next(iter(resumed)).tolist()) for _ in range(2)]
    assert batches[2] not in drawn[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::prefetch.DataWarning")
def test_an_iterable_dataset_resumes_between_epochs_and_is_refused_within_one():
    torch = pytest.importorskip("torch")

    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    loader = pytest.importorskip("prefetch.torch").DataLoader(Counting())
    states = [loader.state_dict() for _ in loader]
    loader.load_state_dict(loader.state_dict())
    assert [int(batch) for batch in loader] == [0, 1, 2]
    with pytest.raises(ConfigError, match=r"after 2 batches.*IterableDataset"):
        loader.load_state_dict(states[1])
