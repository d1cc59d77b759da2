"""Several jobs on one stream."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from prefetch import Loader
from tests.kit import AUGMENTED, config, fingerprint, python_source, take, trainer, undisturbed


def shared(source, jobs=2, wait=600, **stream):
    """Under the default `wait`, a job that is held up fails the test by its time limit."""
    return config(source, workers=2, runtime={"share": jobs, "share_wait": wait}, **stream)


def together(loaders, steps):
    with ThreadPoolExecutor(len(loaders)) as threads:
        return list(threads.map(take, loaders, [steps] * len(loaders)))


def test_three_jobs_of_two_ranks_get_their_own_batches_and_share_the_work(tmp_path):
    settings = shared(python_source("Counted", log=str(tmp_path / "log"), count=400), 3, order={"type": "shuffle"})
    with ExitStack() as stack:
        loaders = [stack.enter_context(Loader(settings, rank=n % 2, world_size=2)) for n in range(6)]
        results = together(loaders, 20)
    made = (tmp_path / "log").read_text().split()
    assert len(made) < 1.5 * len(set(made))  # a shard that is late is made a second time
    assert results == [undisturbed(settings, 20, rank=rank, world_size=2) for rank in (0, 1)] * 3


def test_one_jobs_edit_is_never_seen_by_another(photos):
    settings = shared(photos, **AUGMENTED)

    def spoil(loader):
        seen = []
        for batch in loader.steps(15):
            seen.append(fingerprint(batch))
            batch.images[...] = batch.indices[...] = 0
        return seen

    with Loader(settings) as first, Loader(settings) as second, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(spoil, [first, second])) == [undisturbed(settings, 15)] * 2


@pytest.mark.slow
def test_a_job_goes_on_alone_after_the_wait_and_a_late_one_starts_from_its_own_beginning(photos):
    settings = shared(photos, wait=0.5, **AUGMENTED)
    expected = undisturbed(settings, 400)
    with Loader(settings) as early:
        assert take(early, 380) == expected[:380]  # not 380 waits
        with Loader(settings) as late:
            assert together([early, late], 20) == [expected[380:], expected[:20]]


@pytest.mark.slow
def test_a_job_may_seek_or_stall(photos):
    settings = shared(photos, 3, wait=0.5, **AUGMENTED)
    expected = undisturbed(settings, 60)
    with Loader(settings) as steady, Loader(settings) as seeking, Loader(settings) as stalling:
        together([steady, seeking, stalling], 5)
        seeking.set_epoch(6)
        assert together([steady, seeking], 30) == [expected[5:35], expected[30:]]
        assert take(stalling, 10) == expected[5:15]


@pytest.mark.slow
def test_a_dead_job_holds_nobody_up(photos, spawn):
    settings = shared(photos, **AUGMENTED)
    other = spawn(*trainer(settings, 5))
    with Loader(settings) as loader:
        seen = take(loader, 5)
        other.send_signal(signal.SIGKILL)
        assert seen + take(loader, 30) == undisturbed(settings, 35)


@pytest.mark.slow
def test_jobs_with_other_numbers_of_ranks_are_not_confused(photos):
    settings = shared(photos, wait=0.3, **AUGMENTED)
    with Loader(settings) as whole, Loader(settings, rank=0, world_size=2) as half:
        assert together([whole, half], 8) == [undisturbed(settings, 8), undisturbed(settings, 8, rank=0, world_size=2)]
