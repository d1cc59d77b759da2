"""`prefetchd trace`, against the Trace Event Format's rules."""

import json
from itertools import pairwise

import pytest

from prefetch.config.sections import Runtime
from prefetch.daemon import events
from prefetch.daemon.collector import Collector
from prefetch.ipc.protocol import ShardRequest
from prefetch.system.meter import STAGES
from prefetch.workers.recorder import Recorder
from tests.kit import AUGMENTED, cli, config
from tests.test_status import training

REQUIRED = {"M": {"name", "pid", "args"}, "X": {"name", "pid", "tid", "ts", "dur"}, "C": {"name", "pid", "ts", "args"}}


@pytest.mark.slow
def test_the_timeline_has_each_workers_stages_and_each_ranks_queue_and_waits(photos, tmp_path):
    with training(config(photos, workers=2, **AUGMENTED), 0, 0) as status:
        assert cli("trace", status()["pid"], "--seconds", 1.5, "--output", tmp_path / "t.json").code == 0
    found = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert all(
        REQUIRED[event["ph"]] <= event.keys() and event.get("ts", 0) >= 0 <= event.get("dur", 0) for event in found
    )
    tracks = {event["pid"]: event["args"]["name"] for event in found if event["ph"] == "M"}
    assert sorted(name.split()[0] for name in tracks.values()) == ["train", "train", "worker", "worker"]
    for pid, name in tracks.items():
        slices, counters = ([event for event in found if (event["pid"], event["ph"]) == (pid, kind)] for kind in "XC")
        assert all(one["ts"] + one["dur"] <= later["ts"] for one, later in pairwise(slices))  # they may not overlap
        assert {one["name"] for one in slices} == (set(STAGES) if "worker" in name else {"waiting"})
        assert bool(counters) == ("rank" in name) and all(
            type(n) is int for one in counters for n in one["args"].values()
        )
    assert any(event["args"]["about"].endswith(".jpg") for event in found if event["name"] == "decode")


def test_nothing_is_recorded_unless_it_is_asked_for():
    collector, recorder = Collector(Runtime()), Recorder()
    collector.handle(events.Attached(0, "train", 0, 1))
    collector.handle(events.Joined(b"a"))
    (assign,) = collector.handle(events.Asked(0, 0, ShardRequest(0, 0), 0))
    with recorder.working_on("read"):
        assert not assign.task.is_traced and recorder.stopwatch.spans is None
