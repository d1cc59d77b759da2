"""Watching the user's code sees what it reads, and leaves the trainer's process and the user's files as they were."""

import importlib
import json
import os
import pickle
import py_compile
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prefetch import ConfigError, Loader
from prefetch.system.tracing import traced
from tests.kit import config, epoch, run, write


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "code"), *sys.path])
    yield
    sys.modules.pop("watched", None)


def experiment(code, workers=0, **more):
    write(Path("code"), {"watched.py": code})
    importlib.invalidate_caches()
    source = {"type": "python", "factory": "watched:make", "path": os.path.abspath("code")}
    return config(source, 8, workers, cache={"path": os.path.abspath("cache")}, **more)


def values(settings):
    with Loader(settings) as loader:
        return set(next(iter(loader)).tolist())


TRAINER = """
import builtins, io, json, os, sys, tarfile, cv2, prefetch
def state():
    return builtins.open, io.open, tarfile.bltn_open, cv2.imread, type(os.environ), dict(vars(os))
hooks, before = [], state()
sys.addaudithook(lambda event, _: event == "sys.addaudithook" and hooks.append(event))
for settings in json.loads(sys.argv[1]):
    with prefetch.Loader(settings) as loader:
        assert next(iter(loader)).tolist() == [7] * 8
watched = sys.modules["watched"]
print(hooks, state() == before, watched.listdir is os.listdir, watched.imread is cv2.imread)
"""
READS_FOR_EACH_SAMPLE = """
from os import listdir
from cv2 import imread
class make:
    def __len__(self): return 8
    def __getitem__(self, i): return int(open("value").read())
"""


@pytest.mark.slow
def test_nothing_stays_installed_in_the_trainers_process(tmp_path):
    write(tmp_path, {"value": "7"})
    both = [experiment(READS_FOR_EACH_SAMPLE, 2, runtime={"backend": "threads"}), experiment(READS_FOR_EACH_SAMPLE)]
    assert run(sys.executable, "-c", TRAINER, json.dumps(both), cwd=tmp_path) == "[] True True True\n"


def test_threads_that_overlap_each_see_their_own_reads_and_leave_nothing_behind(tmp_path):
    write(tmp_path, {"first": "", "second": ""})
    before = open, os.stat, type(os.environ)
    first_began, second_began, first_ended = threading.Event(), threading.Event(), threading.Event()

    def first():
        with traced(lambda: None) as trace:
            first_began.set()
            second_began.wait()
            Path("first").read_text()
        first_ended.set()
        return trace.read

    def second():
        first_began.wait()
        with traced(lambda: None) as trace:
            second_began.set()
            first_ended.wait()
            Path("second").read_text()
        return trace.read

    with ThreadPoolExecutor(2) as pool:
        reads = [pool.submit(first), pool.submit(second)]
    assert [read.result() for read in reads] == [{str(tmp_path / "first")}, {str(tmp_path / "second")}]
    assert (open, os.stat, type(os.environ)) == before


def store(value):
    write(Path("data"), {"value": str(value)} | {f"{number}.item": "" for number in range(value)})
    np.save("data/value.npy", value)
    with tarfile.open("data/value.tar", "w") as archive:
        archive.add("data/value", "value")


@pytest.mark.parametrize(
    "read",
    [
        "np.loadtxt('data/value')",
        "np.fromfile('data/value', sep=' ')[0]",
        "np.load('data/value.npy')",
        "tarfile.open('data/value.tar').extractfile('value').read()",
        "os.read(os.open('data/value', os.O_RDONLY), 9)",
        "opened(file='data/value', mode='r+').read()",
        "len(listdir('data')) - 3",
        "len(next(os.walk('data'))[2]) - 3",
        "len(list(Path('data').glob('*.item')))",
        "ThreadPoolExecutor().submit(Path('data/value').read_text).result()",
    ],
)
def test_a_change_is_seen_however_code_that_the_program_imported_reads_it(read):
    imports = "import os, tarfile, numpy as np\nfrom io import open as opened\nfrom os import listdir\n"
    imports += "from pathlib import Path\nfrom concurrent.futures import ThreadPoolExecutor\n"
    settings = experiment(f"{imports}def make(): return [int({read})] * 8")
    os.utime("code/watched.py", (1e9, 1e9))  # code that was edited after the program began is not cached
    importlib.import_module("watched")
    for value in (1, 2):
        store(value)
        assert values(settings) == {value}
    assert os.listdir("cache")


@pytest.mark.slow
def test_workers_also_see_a_read_that_no_wrapper_could():
    settings = experiment("import io\ndef make(): return [int(io.FileIO('data/value').read())] * 8", workers=1)
    for value in (1, 2):
        store(value)
        assert values(settings) == {value}


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_late_samples_image_counts_when_imread_was_imported_by_name(workers):
    code = "from cv2 import imread\nclass make:\n  def __len__(self): return 40\n"
    settings = experiment(code + "  def __getitem__(self, i): return int(imread(f'{i}.bmp').max())", workers)
    for number in range(40):
        Image.new("L", (4, 4)).save(f"{number}.bmp")
    for value in (1, 2):
        Image.new("L", (4, 4), value).save("35.bmp")
        assert max(batch.max() for batch in epoch(settings)) == value


def test_a_function_that_the_code_keeps_goes_on_working(tmp_path):
    with traced(lambda: None):

        class Reader:
            names_in = os.listdir

    write(tmp_path / "folder", {"file": ""})
    assert Reader().names_in("folder") == ["file"]
    assert pickle.loads(pickle.dumps(Reader.names_in)) is os.listdir


def edited_within_a_second(code, monkeypatch):
    """Gives the settings, and bytecode of the earlier code that Python would trust."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    experiment("def make(): return [1] * 8")
    os.utime("code/watched.py", (1e9, 1e9))
    compiled = py_compile.compile("code/watched.py")
    os.utime(compiled, (1e9 + 0.1, 1e9 + 0.1))
    settings = experiment(code)
    os.utime("code/watched.py", (1e9 + 0.2, 1e9 + 0.2))
    return settings, Path(compiled)


def test_edited_code_runs_and_its_old_bytecode_is_not_deleted(monkeypatch):
    settings, compiled = edited_within_a_second("def make(): return [2] * 8", monkeypatch)
    assert values(settings) == {2}
    assert compiled.exists()


def test_old_bytecode_does_not_hide_a_syntax_error(monkeypatch):
    settings, _ = edited_within_a_second("def make(): return [2) * 8", monkeypatch)
    with pytest.raises(ConfigError, match="SyntaxError"):
        values(settings)
