"""A fork has none of its parent's threads, and must not wait for them."""

import multiprocessing
import threading
import time

import numpy as np
import pytest

from prefetch import Loader
from prefetch.workers.storage.read_ahead import ReadAhead
from tests.kit import config, take, undisturbed
from tests.user_code import Random

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    answers, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    try:
        assert answers.poll(30), "the fork hangs"
        return answers.recv()
    finally:
        child.kill()
        child.join()


@pytest.fixture
def numpys_generator_is_held():
    """By another thread, as during a long draw."""
    is_held, may_end = threading.Event(), threading.Event()

    def hold():
        with np.random.get_bit_generator().lock:
            is_held.set()
            may_end.wait()

    thread = threading.Thread(target=hold)
    yield lambda: (thread.start(), is_held.wait())
    may_end.set()
    thread.join()


def test_a_loader_without_workers_goes_on_in_a_fork_on_slow_storage(photos, monkeypatch):
    settings = config(photos)
    expected = undisturbed(settings, 8)
    monkeypatch.setattr(ReadAhead, "is_slow", True)
    with Loader(settings) as loader:
        take(loader, 4)
        time.sleep(0.05)  # for the reading threads to fall idle, since only then does their pool start no others
        assert in_a_fork(lambda: take(loader, 4)) == expected[4:] == take(loader, 4)


def test_a_fork_can_seed_numpy_while_a_thread_holds_its_generator(numpys_generator_is_held):
    settings = config({"type": "python", "factory": "tests.user_code:Random"})
    expected = undisturbed(settings, 1)
    numpys_generator_is_held()
    assert in_a_fork(lambda: undisturbed(settings, 1)) == expected


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_the_dataloader_starts_while_a_thread_holds_numpys_generator(numpys_generator_is_held, monkeypatch):
    forked_daemon = pytest.importorskip("prefetch.torch.forked_daemon")
    fork = forked_daemon.Fork
    monkeypatch.setattr(
        forked_daemon, "Fork", lambda *given, **more: numpys_generator_is_held() and fork(*given, **more)
    )
    loader = pytest.importorskip("prefetch.torch").DataLoader(Random(8), 4, num_workers=1, timeout=5)
    assert len(list(loader)) == 2
