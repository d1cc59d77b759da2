import json
from types import SimpleNamespace

import pytest

from prefetch import ConfigError
from prefetch.commands import tune
from prefetch.commands.harness import Throughput
from prefetch.commands.yamledit import set_runtime
from prefetch.config.loading import load_config
from tests.kit import AUGMENTED, cli, cli_json, config, python_source, saved


@pytest.mark.slow
def test_bench_cannot_beat_the_simulated_trainer_and_leaves_no_daemon(photos, tmp_path):
    file = saved(config(photos, workers=1, **AUGMENTED), tmp_path)
    result = cli_json("bench", file, "--seconds", 0.5, "--step-ms", 50, "--ranks", 2)
    assert 0 < result["images_per_s"] <= 4 / 0.05 and result["worker_mb"] > 10 and result["shared_mb"] > 0
    assert result["total_ms"] == pytest.approx(sum(result["stage_ms"].values()))
    assert "CPU ms an image" in cli("bench", file, "--seconds", 0.1).out and cli_json("status") == []


@pytest.mark.parametrize(
    ("cores", "demand", "depth_needed", "expected"), [(2, 50, 1, (1, 1)), (16, 600, 2, (6, 2)), (8, 9999, 4, (8, 4))]
)
def test_the_search_finds_the_cheapest_settings_of_a_known_machine(cores, demand, depth_needed, expected):
    search = tune.Search(cores)
    for setting in search.trials():
        rate = min(100 * min(setting.workers, cores), demand) * (1 if setting.depth >= depth_needed else 0.8)
        search.results[setting].append(Throughput(rate, 0, 0))
    assert search.choice() == expected and sum(map(len, search.results.values())) <= search.most_trials


@pytest.mark.slow
def test_tune_adds_workers_that_wait_and_writes_its_choice(tmp_path):
    file = saved(config(python_source("Costly", ms=10), 1, workers=1), tmp_path)
    result = cli_json("tune", file, "--seconds", 8, "--write")
    assert result["runtime"]["workers"] > 1 and load_config(file).runtime.workers == result["runtime"]["workers"]


@pytest.mark.slow
def test_tune_only_suggests_what_would_change_the_data(photos, tmp_path, monkeypatch, capsys):
    file = saved(config(photos, workers=1, **AUGMENTED), tmp_path)
    streams = load_config(file).streams
    monkeypatch.setattr(tune, "time", SimpleNamespace(monotonic=lambda: 0))  # so that a busy machine cuts nothing
    tune.tune(file, seconds=3, write=True, as_json=True)
    gains = json.loads(capsys.readouterr().out)["suggestions"]
    assert len(gains) == 5 and min(gains.values()) > 0
    assert load_config(file).streams == streams


def test_tune_says_what_it_had_no_time_to_try(photos, tmp_path):
    output = cli("tune", saved(config(photos, workers=1, **AUGMENTED), tmp_path), "--seconds", 1).out
    for words in ("####", "uint8", "antialias", "cache", "not tried", "Raise --seconds"):
        assert words in output


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# é\nstreams: {a: 1}  # why\n", "# é\nruntime: {workers: 3, depth: 1}\nstreams: {a: 1}  # why\n"),
        ("runtime:\r\n  depth: 9  # why\r\nb: 1\r\n", "runtime:\r\n  workers: 3\r\n  depth: 1  # why\r\nb: 1\r\n"),
        ("\ufeffruntime: {}\n", "\ufeffruntime: {workers: 3, depth: 1}\n"),
    ],
)
def test_writing_settings_keeps_every_other_character(tmp_path, before, after):
    (tmp_path / "a.yaml").write_bytes(before.encode())
    set_runtime(tmp_path / "a.yaml", {"workers": 3, "depth": 1})
    assert (tmp_path / "a.yaml").read_bytes().decode() == after


def test_a_file_that_cannot_be_edited_safely_stays_as_it_is(tmp_path):
    text = "runtime: {workers: &n 2}\nstreams: {a: {batch_size: *n}}\n"
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match="by hand"):
        set_runtime(tmp_path / "a.yaml", {"workers": 3})
    assert (tmp_path / "a.yaml").read_text() == text
