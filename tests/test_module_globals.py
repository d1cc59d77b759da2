"""Workers see what the program has set in its own modules, as `workers: 0` does."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest

from prefetch import ConfigError, Loader, sources
from prefetch.config.loading import load_config
from prefetch.system.inputs import Surroundings
from prefetch.trainer.daemon_feed import launch_of
from tests.kit import RAW, config, epoch, npz, write

MODULE = """
import functools, random, threading
import numpy as np
import gain_settings

GAIN = 1
OPTIONS = {"gain": 1}
TABLE = np.ones((300, 300), order="F")
UNUSED = 1
LOCK = threading.Lock()
DATABASE = None
GENERATOR = random.Random()
_handle = None

def helper(): return 1
def scaled(image, target): return image * GAIN, target
def collate(samples): return np.array(samples) * GAIN
def from_options(): return [OPTIONS["gain"]]
def from_table(): return [int(TABLE[0, 0])]
def from_helper(): return [helper()]
def from_settings(): return [gain_settings.GAIN]
def from_database(): return [1 if DATABASE is None else 2]
def from_default(gain=gain_settings.GAIN): return [gain]
def drawn(): return [GENERATOR.random()]

def lazily():
    global _handle
    with LOCK:
        _handle = _handle or threading.Lock()
    return [GAIN]

@functools.cache
def remembered(): return GAIN

class Base:
    gain = 1
    def __len__(self): return 1

class Data(Base):
    def __getitem__(self, index): return self.gain

class Indirect(Base):
    @property
    def value(self): return remembered()
    def __getitem__(self, index): return self.value
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    named = "from gain_settings import GAIN\nimport gain_settings\ndef make(): return [gain_settings.GAIN]"
    write(tmp_path / "code", {"gains.py": MODULE, "gain_settings.py": "GAIN = 1", "gain_named.py": named})
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield importlib.import_module("gains")
    for name in ("gains", "gain_settings", "gain_named"):
        sys.modules.pop(name, None)


def first_value(source, workers=1, **stream):
    return np.ravel(epoch(config(source, 1, workers, **stream))[0])[0]


@pytest.mark.slow
def test_a_transform_sees_a_global_that_the_program_has_set(mine, tmp_path):
    source = npz(tmp_path, np.ones((1, 2, 2, 3), np.uint8))
    with Loader(config(source, 1, 1, transforms=[mine.scaled], output=RAW)) as before:
        mine.GAIN = 2
        with Loader(config(source, 1, 1, transforms=[mine.scaled], output=RAW)) as after:
            assert [next(iter(loader)).images.max() for loader in (before, after)] == [1, 2]


WAYS = {
    "collate": ("mine.GAIN = 2", lambda mine: sources.Python(lambda: [1], collate=mine.collate)),
    "an inherited class attribute": ("mine.Base.gain = 2", lambda mine: mine.Data()),
    "a new class attribute": ("mine.Data.gain = 2", lambda mine: sources.Python(mine.Data)),
    "a method": ("mine.Data.__getitem__ = lambda self, index: 2", lambda mine: mine.Data()),
    "a property and a decorator": ("mine.GAIN = 2", lambda mine: mine.Indirect()),
    "a dict": ("mine.OPTIONS['gain'] = 2", lambda mine: sources.Python(mine.from_options)),
    "an array": ("mine.TABLE *= 2", lambda mine: sources.Python(mine.from_table)),
    "a function": ("mine.helper = lambda: 2", lambda mine: sources.Python(mine.from_helper)),
    "another module": ("mine.gain_settings.GAIN = 2", lambda mine: sources.Python(mine.from_settings)),
    "a default that was set before the import": (
        "import importlib; mine.gain_settings.GAIN = 2; importlib.reload(mine)",
        lambda mine: sources.Python(mine.from_default),
    ),
    "a lambda": ("mine.GAIN = 2", lambda mine: sources.Python(lambda: [mine.GAIN])),
    "an argument": ("mine.GAIN = 2", lambda mine: sources.Python(lambda get: [get()], {"get": mine.remembered})),
    "a name": ("mine.Base.gain = 2", lambda mine: sources.Python("gains:Data")),
    "a name that is not imported": ("mine.gain_settings.GAIN = 2", lambda mine: sources.Python("gain_named:make")),
    "after first use": ("mine.GAIN = 2; mine.lazily()", lambda mine: sources.Python(mine.lazily)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_workers_see_what_the_program_has_set(mine, way):
    statement, source = WAYS[way]
    exec(statement, {"mine": mine})
    assert first_value(source(mine)) == 2


@pytest.mark.parametrize("factory", ["Data", "gains:Data"])
def test_a_cache_keeps_the_results_for_each_value_apart(mine, tmp_path, factory, monkeypatch):
    monkeypatch.setattr("prefetch.system.user_modules.psutil.Process.create_time", lambda self: 1e12)  # no recent edit
    source = sources.Python(getattr(mine, factory, factory))
    for gain in (1, 2):
        mine.Base.gain = gain
        assert first_value(source, 0, cache={"path": str(tmp_path / "cache")}) == gain


@pytest.mark.slow
def test_globals_that_are_as_imported_or_not_used_keep_nobody_apart(mine):
    def keys():
        return [load_config(config(sources.Python(code))).key() for code in ("gains:drawn", mine.from_table)]

    before = keys()
    mine.UNUSED = 2
    mine.GENERATOR.random()  # it has no seed, so each worker keeps one of its own
    assert keys() == before
    del sys.modules["gains"], sys.modules["gain_settings"]  # as in `prefetchd start`
    assert load_config(config(sources.Python("gains:drawn"))).key() == before[0]


def test_a_module_of_plain_constants_is_not_imported_once_more(mine, monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    assert first_value(mine.Indirect(), 0) == 1


def test_a_global_that_cannot_be_sent_is_refused(mine):
    mine.DATABASE = mine.threading.Lock()
    with pytest.raises(ConfigError, match=r"has set gains\.DATABASE.*args"):
        Loader(config(sources.Python(mine.from_database)))


def test_the_brief_for_remote_workers_holds_what_the_program_has_set(mine):
    mine.Base.gain = 2
    settings = config(sources.Python("gains:Data"), runtime={"remote": {"listen": "127.0.0.1:1", "keys": "keys"}})
    brief = launch_of(load_config(settings), "key", Surroundings.here(), stays=False).brief
    del sys.modules["gains"]  # as on the other machine
    assert epoch(json.loads(brief) | {"runtime": {"workers": 0}})[0].tolist() == [2]


@pytest.mark.slow
def test_an_albumentations_chain_in_a_module_does_not_pass_for_changed(tmp_path, monkeypatch):
    pytest.importorskip("albumentations")
    code = "import albumentations as A\nCHAIN = A.Compose([A.HorizontalFlip(), A.Blur()])\ndef make(): return [CHAIN]"
    monkeypatch.syspath_prepend(write(tmp_path, {"chained.py": code}))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    settings = config(sources.Python("chained:make"))
    before = load_config(settings).key()
    importlib.import_module("chained")
    assert load_config(settings).key() == before
