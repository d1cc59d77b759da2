"""Two Loaders share a daemon, an index or a cache only if they would compute the same thing."""

import os
import signal
import sys
from pathlib import Path

import pytest

from prefetch import DataWarning, Loader, SampleError
from prefetch.system import user_modules
from tests.kit import (
    cli,
    cli_json,
    config,
    epoch,
    picture,
    python_source,
    said,
    saved,
    take,
    with_runtime,
    worker_pids,
    write,
)

READERS = {
    "at import": "value = {read}\ndef make(): return [value] * 8",
    "in the factory": "def make(): return [{read}] * 8",
    "for each sample": "class make:\n  def __len__(self): return 8\n  def __getitem__(self, i): return {read}",
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def experiment(folder, code, workers, cache=None, **files):
    write(folder, {"experiment.py": f"import os\n{code}\n", **files})
    source = {"type": "python", "factory": "experiment:make", "path": str(folder)}
    return config(source, 8, workers, **{"cache": {"path": str(cache)}} if cache else {})


def values(loader):
    return set(next(iter(loader)).tolist())


@pytest.fixture(params=["a daemon", "a cache"])
def sharing(request, tmp_path):
    return (1, None) if request.param == "a daemon" else (0, tmp_path / "cache")


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_experiments_in_two_folders_each_read_their_own_relative_file(tmp_path, monkeypatch, sharing, reader):
    settings = experiment(tmp_path, READERS[reader].format(read="int(open('train.txt').read())"), *sharing)
    monkeypatch.chdir(write(tmp_path / "one", {"train.txt": "1"}))
    with Loader(settings) as first:
        assert values(first) == {1}
        monkeypatch.chdir(write(tmp_path / "two", {"train.txt": "2"}))
        with Loader(settings) as second:
            assert values(second) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_experiments_each_read_their_own_variable(tmp_path, monkeypatch, sharing, reader):
    settings = experiment(tmp_path, READERS[reader].format(read="int(os.getenv('FOLD', 1))"), *sharing)
    with Loader(settings) as first:
        assert values(first) == {1}
        monkeypatch.setenv("FOLD", "2")
        with Loader(settings) as second:
            assert values(second) == {2}


def test_a_variable_that_the_code_does_not_read_keeps_nobody_apart(tmp_path, monkeypatch):
    settings = experiment(tmp_path, "def make(): return [int(os.getenv('FOLD', 1))] * 8", 1)
    with Loader(settings) as first:
        monkeypatch.setenv("LOCAL_RANK", "1")
        with Loader(settings) as second:
            assert values(first) == values(second) and first.stats()["pid"] == second.stats()["pid"]


def test_a_new_daemon_has_the_surroundings_that_the_loader_was_made_in(tmp_path, monkeypatch):
    code = "def make(): return [int(open('train.txt').read()) + int(os.getenv('FOLD', 0))] * 8"
    with Loader(experiment(tmp_path, code, 1, **{"train.txt": "1"})) as loader:
        monkeypatch.chdir(write(tmp_path / "outputs", {"train.txt": "2"}))
        monkeypatch.setenv("FOLD", "10")
        os.kill(loader.stats()["pid"], signal.SIGKILL)
        assert values(loader) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["train.txt", "helper.py"])
def test_an_edit_of_a_file_or_module_that_the_code_reads_is_seen(tmp_path, sharing, changed):
    code = "def make():\n  from helper import gain\n  return [gain * int(open('train.txt').read())] * 8"
    settings = experiment(tmp_path, code, *sharing, **{"train.txt": "1", "helper.py": "gain = 1"})
    with Loader(settings) as first:
        assert values(first) == {1}
        Path(changed).write_text(Path(changed).read_text().replace("1", "7"))
        with Loader(settings) as second:
            assert values(second) == {7}


def test_a_worker_is_not_replaced_by_one_that_would_read_other_data(tmp_path):
    code = "def make(): return [int(open('train.txt').read())] * 8"
    with Loader(experiment(tmp_path, code, 1, **{"train.txt": "1"})) as loader:
        take(loader, 1)
        Path("train.txt").write_text("2")
        os.kill(worker_pids(loader)[0], signal.SIGKILL)
        with pytest.raises(SampleError, match=r"train\.txt has changed"):
            take(loader, 20)


def test_modules_of_one_name_in_two_folders_stay_apart_in_one_process(tmp_path):
    one, two = (experiment(tmp_path / str(n), f"def make(): return [{n}] * 8", 0) for n in (1, 2))
    assert [values(Loader(settings)) for settings in (one, two, one)] == [{1}, {2}, {1}]


def imported_by_the_program(monkeypatch, folder):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(user_modules, "_imported", {})
    sys.modules.pop("experiment", None)
    return __import__("experiment")


def test_a_module_that_the_program_imported_before_its_edit_is_not_cached_as_the_new_one(tmp_path, monkeypatch):
    settings = experiment(tmp_path, "value = 1\ndef make(): return [value] * 8", 0, tmp_path / "cache")
    imported_by_the_program(monkeypatch, tmp_path).value = 3
    Path("experiment.py").write_text("def make(): return [2] * 8")
    assert values(Loader(settings)) == {3}
    assert values(Loader(with_runtime(settings, workers=1))) == {2}


def test_a_variable_counts_that_a_module_read_when_the_program_imported_it(tmp_path, monkeypatch):
    settings = experiment(tmp_path, READERS["at import"].format(read="int(os.environ['FOLD'])"), 0, tmp_path / "cache")
    for fold in (1, 2):
        monkeypatch.setenv("FOLD", str(fold))
        imported_by_the_program(monkeypatch, tmp_path)
        assert values(Loader(settings)) == {fold}


@pytest.mark.parametrize("read", ["int(np.memmap('data')[0]) - 48", "1 + 6 * os.path.exists('more')"])
def test_a_mapped_file_and_one_that_was_absent_count(tmp_path, read):
    settings = experiment(tmp_path, f"import numpy as np\ndef make(): return [{read}] * 8", 0, tmp_path / "c", data="1")
    assert values(Loader(settings)) == {1}
    write(tmp_path, {"data": "77", "more": ""})
    assert values(Loader(settings)) == {7}


def test_code_that_writes_into_the_folder_that_it_lists_gets_a_cache(tmp_path):
    code = "import tempfile\ndef make():\n  os.listdir('.')\n  tempfile.mkdtemp(dir='.')\n  return [1] * 8"
    assert values(Loader(experiment(tmp_path, code, 0, tmp_path / "cache"))) == {1}
    assert len(os.listdir("cache")) == 1


@pytest.mark.slow
def test_a_file_that_is_added_deep_in_a_folder_is_seen_beside_a_running_daemon(tmp_path):
    source = {"type": "folder", "path": write(tmp_path / "d", {"a/sub/0.jpg": None, "b/0.jpg": None})}
    file = saved(config(source, 8, workers=1), tmp_path)
    assert cli("start", file, "--detach").code == 0
    picture(tmp_path / "d/a/sub/1.jpg")
    assert epoch(file)[0].names == ["a/sub/0.jpg", "a/sub/1.jpg", "b/0.jpg"]
    assert cli_json("check", file)["train"]["samples"] == 3
    assert [cli("start", file, "--detach").code for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("name", ["Flipping", "WithItsOwnGenerator"])
def test_a_cache_that_would_freeze_augmentation_is_said(tmp_path, name):
    said(config(python_source(name), cache={"path": str(tmp_path / "cache")}), "its results are not cached")


def test_a_random_function_before_materialize_is_said(photos, tmp_path):
    transforms = [{"type": "python", "function": "tests.user_code:noisy"}, {"type": "materialize"}]
    with pytest.warns(DataWarning, match="its results are not cached"):
        Loader(config(photos, transforms=transforms, cache={"path": str(tmp_path / "cache")}))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("Flipping", 0), ("Numbers", 1)])
def test_tune_suggests_a_cache_only_if_that_freezes_nothing(tmp_path, name, count):
    file = saved(config(python_source(name), workers=1), tmp_path)
    assert len(cli_json("tune", file, "--seconds", 2)["suggestions"]) == count
