"""`workers: auto` and `depth: auto`: the tuner on a model of a machine, and then on real ones."""

import math
import time
from dataclasses import replace

import pytest

from prefetch import Loader, Runtime
from prefetch.daemon.state import Phase, SessionState, Work
from prefetch.daemon.tuner import Measurement, Tuner
from tests.kit import cli, config, python_source, take, undisturbed, wait_for
from tests.test_status import training


def measurement(tuner, now, cores, demand, cpu=0.1, io=0.0, most=math.inf, depth_needed=1):
    """A shard takes `cpu` and `io` seconds. The storage gives at most `most` a second."""
    supply = min(tuner.workers / (cpu + io), cores / cpu, most)
    is_jammed = tuner.depth < depth_needed
    rate = min(demand, supply * (math.sqrt(tuner.depth / depth_needed) if is_jammed else 1))
    busy = tuner.workers * rate / supply if rate < demand else rate * (cpu + io)
    computing = min(rate * cpu, busy)
    spare = max(tuner.depth - depth_needed + 1, 0) if rate == demand else 0
    return Measurement(
        now,
        rate,
        1 - rate / demand,
        busy,
        computing,
        (busy - computing) * bool(io),
        is_jammed or rate == demand,
        spare,
        50e6,
        10e6,
    )


def settled(tuner, seconds, start=0, **machine):
    """The pace after that long, and the number of changes."""
    changes = 0
    for now in range(start, start + seconds):
        before = tuner.workers, tuner.depth
        tuner.read(measurement(tuner, now, **machine))
        changes += before != (tuner.workers, tuner.depth)
    return measurement(tuner, now, **machine).steps_per_s, changes


@pytest.mark.parametrize(
    ("machine", "best", "most_workers"),
    [
        ({"cores": 8, "demand": 1000}, 80, 8),
        ({"cores": 64, "demand": 20}, 20, 4),
        ({"cores": 4, "demand": 1000, "io": 0.9}, 40, 64),
        ({"cores": 4, "demand": 20, "io": 0.9}, 20, 32),
        ({"cores": 4, "demand": 1000, "io": 0.9, "most": 10}, 10, 20),
        ({"cores": 8, "demand": 70, "depth_needed": 50}, 70, 8),
    ],
    ids=["light trainer", "heavy trainer", "slow storage", "slow storage, enough", "narrow storage", "heavy tail"],
)
def test_it_reaches_the_best_pace_cheaply_and_then_stays(machine, best, most_workers):
    tuner = Tuner(Runtime(), machine["cores"], 1e10)
    assert settled(tuner, 15, **machine)[0] >= 0.9 * best and tuner.workers <= most_workers
    pace, changes = settled(tuner, 3600, 15, **machine)
    assert pace >= 0.9 * best and changes <= 8


def test_it_follows_a_load_that_changes_and_gives_back_what_it_took():
    tuner = Tuner(Runtime(), 4, 1e10)
    settled(tuner, 15, cores=4, demand=1000, io=0.9, depth_needed=20)
    assert tuner.workers > 30 and tuner.depth >= 20
    assert settled(tuner, 15, 15, cores=4, demand=1000)[0] == 40 and tuner.workers == 4
    assert settled(tuner, 30, 30, cores=4, demand=5)[0] == 5 and (tuner.workers, tuner.depth) == (1, 2)
    assert settled(tuner, 15, 60, cores=4, demand=1000)[0] == 40
    assert "workers went from 1 to 4: training waited" in tuner.changes[-1]


def test_a_load_that_swings_makes_it_stop_shrinking():
    tuner = Tuner(Runtime(), 8, 1e10)
    changes = [settled(tuner, 20, 20 * turn, cores=8, demand=(5, 70)[turn % 2])[1] for turn in range(60)]
    assert sum(changes[:4]) and not sum(changes[10:])


def test_it_keeps_to_its_memory_and_to_what_was_set():
    machine = {"cores": 4, "demand": 1000, "io": 0.9, "depth_needed": 200}
    settled(small := Tuner(Runtime(), 4, 600e6), 60, **machine)
    assert 500e6 < 50e6 * small.workers + 10e6 * small.depth <= 600e6
    assert settled(Tuner(Runtime(workers=3, depth=5), 4, 1e10), 60, **machine)[1] == 0


@pytest.mark.slow
def test_workers_that_wait_grow_past_the_cores_change_no_byte_and_are_given_back():
    settings = config(python_source("Costly", ms=20), 2, workers="auto")
    with Loader(settings) as loader:
        seen = []
        wait_for(lambda: seen.extend(take(loader, 5)) or len((now := loader.stats())["workers"]) > now["cores"], 60)
        assert "mostly waited for I/O" in cli("status").out.replace("\n", " ")
        wait_for(lambda: time.sleep(0.2) or seen.extend(take(loader, 1)) or len(loader.stats()["workers"]) == 1, 60)
        assert "the trainer is the bottleneck" in loader.stats()["changes"][-1]
        assert cli("scale", loader.stats()["pid"], 3).code == 0 and loader.stats()["adapts"] == ["depth"]
    assert seen == undisturbed(config(python_source("Costly", ms=0), 2), len(seen))


@pytest.mark.slow
def test_a_heavy_tail_deepens_the_queue():
    with training(config(python_source("Costly", ms=700, every=120), workers=2), 0.03) as status:
        assert "depth went from 2" in wait_for(lambda: status()["changes"], 60)[0]


def test_one_pause_of_the_trainer_does_not_deepen_the_queue():
    tuner = Tuner(Runtime(), 4, 1e10)
    for now in range(100):
        tuner.read(replace(measurement(tuner, now, cores=4, demand=1000), was_jammed=now % 10 == 0))
    assert tuner.depth == 2


def test_one_slow_shard_ahead_of_a_full_queue_deepens_it_at_once():
    tuner = Tuner(Runtime(workers=4), 4, 1e10)
    depths = []
    for now in range(3):
        tuner.read(replace(measurement(tuner, now, cores=4, demand=30, depth_needed=200), was_stuck=True))
        depths.append(tuner.depth)
    assert depths[0] > 2 and depths[-1] >= 128


def test_batches_behind_a_slow_one_are_no_lead():
    phases = [Phase.READY, Phase.READY, Phase.GATHERING, Phase.READY, Phase.READY]
    tickets = {ticket: Work(None, None, 0, phase) for ticket, phase in enumerate(phases)}
    session = SessionState(0, None, 1, tickets, taken=0)
    assert (session.ready(), session.lead()) == (3, 1)
