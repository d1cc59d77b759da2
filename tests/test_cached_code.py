"""With a cache, the user's code gives what it would give without one."""

import importlib
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from prefetch import DataWarning, Loader
from tests.kit import RAW, cli, config, saved, take, undisturbed, write

NOT_CACHED = "draws random numbers, so its results are not cached"
DATASET = """
import os, random, cv2, h5py, numpy as np
from pathlib import Path
class Data:
    def __init__(self): self.held = {held}
    def __len__(self): return 40
    def __getitem__(self, i): return {item}
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def dataset(item, held=None, imports="", cached=True):
    if not Path("code/cached_data.py").exists():
        write(Path("code"), {"cached_data.py": imports + DATASET.format(item=item, held=held)})
    source = {"type": "python", "factory": "cached_data:Data", "path": os.path.abspath("code")}
    return config(source, 40, **{"cache": {"path": os.path.abspath("cache")}} if cached else {})


def values_and_misses(settings):
    with Loader(settings) as loader:
        return next(iter(loader)).tolist(), loader.stats()["streams"]["train"]["cache_misses"]


@pytest.mark.parametrize(
    "item",
    ["random.random()", "int(np.random.rand() < 0.02)", "random.random() if i == 35 else 0.0"],
    ids=["always", "with a rare effect", "for one late sample"],
)
def test_draws_of_the_global_generators_stay_those_of_an_uncached_run(item):
    with pytest.warns(DataWarning, match=NOT_CACHED):
        batches = undisturbed(dataset(item), 4)
    assert batches == undisturbed(dataset(item, cached=False), 4) and len(set(batches)) > 1


@pytest.mark.parametrize(
    ("held", "item"),
    [
        ("np.random.default_rng(0)", "int(self.held.random() < 1e-9)"),
        ("[{'a': random.Random(0)}]", "int(self.held[0]['a'].random() < 1e-9)"),
        ("None", "int(np.random.default_rng().random() < 0.05)"),
    ],
    ids=["held", "held deep", "unseeded"],
)
def test_a_rare_draw_of_the_datasets_own_generator_is_not_cached(held, item):
    with pytest.warns(DataWarning, match=NOT_CACHED), Loader(dataset(item, held)) as loader:
        take(loader, 2)
        assert not loader.stats()["streams"]["train"]["cache_hits"]


@pytest.mark.parametrize("item", ["np.random.default_rng(i).random()", "self.held[i]"])
def test_draws_that_are_the_same_in_every_epoch_are_cached(item):
    settings = dataset(item, "np.random.permutation(40)")
    first, _ = values_and_misses(settings)
    assert values_and_misses(settings) == (first, 0)


def test_the_cache_command_says_that_random_code_is_not_cached(tmp_path):
    result = cli("cache", saved(dataset("random.random()"), tmp_path))
    assert result.code == 1 and NOT_CACHED in " ".join(result.err.split())


def noisy(image, target):
    return image ^ np.uint8(np.random.randint(256)), target


def unchanged(image, target):
    return image, target


@pytest.mark.slow
def test_a_random_function_before_materialize_draws_anew_in_each_epoch(photos, tmp_path):
    transforms = [noisy, unchanged, {"type": "materialize"}]
    with pytest.warns(DataWarning, match=NOT_CACHED):
        batches = undisturbed(config(photos, 21, transforms=transforms, cache={"path": str(tmp_path / "cache")}), 2)
    assert batches == undisturbed(config(photos, 21, transforms=transforms), 2)
    with Loader(config(photos, 21, transforms=transforms, output=RAW)) as loader:
        first, second = loader.steps(2)
    assert (first.images != second.images).any()


@pytest.mark.slow
def test_albumentations_is_cached_only_if_all_its_steps_are_certain(photos, tmp_path):
    library = pytest.importorskip("albumentations")

    def hits(chance):
        transforms = [library.Compose([library.InvertImg(p=chance)]), {"type": "materialize"}]
        with Loader(config(photos, 21, transforms=transforms, cache={"path": str(tmp_path / "cache")})) as loader:
            take(loader, 2)
            return loader.stats()["streams"]["train"]["cache_hits"]

    assert hits(1) >= 21
    with pytest.warns(DataWarning, match=NOT_CACHED):
        assert not hits(1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "item",
    [
        "int(np.frombuffer(Path(f'{i}.bmp').read_bytes(), np.uint8)[54])",
        "int(cv2.imread(f'{i}.bmp').max())",
        "7 * os.path.exists(f'{i}.new')",
    ],
    ids=["read", "read by OpenCV", "looked for"],
)
@pytest.mark.parametrize("changed", [0, 35])
def test_a_change_to_one_samples_file_makes_that_sample_again(item, changed):
    for number in range(40):
        Image.new("RGB", (4, 4)).save(f"{number}.bmp")
    assert values_and_misses(settings := dataset(item))[0] == [0] * 40
    status = os.stat(file := f"{changed}.bmp")
    Image.new("RGB", (4, 4), (7, 7, 7)).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    Path(f"{changed}.new").touch()
    assert values_and_misses(settings) == ([7 * (number == changed) for number in range(40)], 1)


def test_a_file_that_the_code_reads_at_its_first_sample_counts_for_all():
    item = "self.held.get(0) or self.held.setdefault(0, int(Path('gain').read_text()))"
    for gain in (1, 2):
        Path("gain").write_text(str(gain))
        assert values_and_misses(dataset(item, "{}"))[0] == [gain] * 40


def test_a_file_that_a_c_library_holds_open_counts():
    for value in (1, 2):
        with h5py.File("new.h5", "w") as file:
            file["values"] = np.full(40, value)
        os.replace("new.h5", "data.h5")
        settings = dataset("int(self.held['values'][i])", "h5py.File('data.h5')")
        assert values_and_misses(settings)[0] == [value] * 40


@pytest.mark.parametrize("upgraded", ["gauge", "gauge_core"])
def test_a_new_version_of_a_library_or_of_one_that_it_requires_starts_a_new_cache(tmp_path, upgraded):
    site = tmp_path / "site-packages"

    def install(name, version, code, requires=""):
        metadata = f"Name: {name}\nVersion: {version}\n{requires}"
        write(site, {f"{name}.py": code.format(version), f"{name}.dist-info/METADATA": metadata})
        sys.modules.pop(name, None)

    sys.path.append(str(site))
    for version in (1, 10):
        install(
            "gauge",
            version if upgraded == "gauge" else 1,
            "from gauge_core import *\nvalue *= {}",
            "Requires-Dist: gauge_core>=1",
        )
        install("gauge_core", version if upgraded == "gauge_core" else 1, "value = {}")
        importlib.invalidate_caches()
        sys.modules.pop("cached_data", None)
        assert values_and_misses(dataset("gauge.value", imports="import gauge"))[0] == [version] * 40
