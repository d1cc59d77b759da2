import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

from prefetch import DataWarning, Loader
from tests.kit import (
    AUGMENTED,
    PREFETCHD,
    cli,
    config,
    epoch,
    noise,
    npz,
    picture,
    python_source,
    python_transform,
    saved,
    take,
    undisturbed,
    wait_for,
    whole,
)

FIXED = [{"type": "resize", "size": 64}, {"type": "materialize"}, {"type": "random_crop", "size": 48}]
REDUCED = [{"type": "random_resized_crop", "size": 16, "interpolation": "antialias"}]


@pytest.fixture
def cache(tmp_path):
    return {"path": str(tmp_path / "cache")}


def misses_of(settings, steps):
    with Loader(settings) as loader:
        return take(loader, steps), loader.stats()["streams"]["train"]["cache_misses"]


@pytest.mark.slow
@pytest.mark.parametrize("transforms", [AUGMENTED["transforms"], FIXED, REDUCED], ids=["decoded", "fixed", "reduced"])
@pytest.mark.parametrize("kind", ["photos", "shapes", "arrays"])
def test_the_bytes_are_the_same_without_a_cache_and_with_a_cold_and_a_warm_one(
    request, tmp_path, monkeypatch, cache, kind, transforms
):
    monkeypatch.setattr("prefetch.workers.storage.read_ahead.SLOW", 60)  # from slow storage, the files are kept too
    source = npz(tmp_path, noise(21, 30, 30, 3)) if kind == "arrays" else request.getfixturevalue(kind)
    source = source | {"targets": ["boxes", "masks"]} if kind == "shapes" else source
    expected = undisturbed(config(source, 8, transforms=transforms), 9)
    (cold, cold_misses), warm = (misses_of(config(source, 8, transforms=transforms, cache=cache), 9) for _ in range(2))
    assert cold == expected and cold_misses and warm == (expected, 0)
    assert len(list(Path(cache["path"]).iterdir())) == 1


def test_an_expensive_function_runs_once_a_sample_for_all_workers_ranks_and_restarts(photos, cache, tmp_path):
    log = tmp_path / "calls"
    transforms = [python_transform("expensive", log=str(log)), {"type": "materialize"}, {"type": "flip"}]
    file = saved(config(photos, workers=2, transforms=transforms, cache=cache), tmp_path)
    assert "21 samples are cached" in cli("cache", file).out
    batches = [batch for rank in range(2) for batch in epoch(file, rank=rank, world_size=2)]
    assert sorted(map(int, log.read_text().split())) == list(range(21))
    assert all([len(rows) for rows in batch.extras.get("rows", [])] == list(batch.indices + 1) for batch in batches)


def test_a_python_sources_samples_are_cached_on_request(cache, tmp_path):
    log = tmp_path / "calls"
    source = python_source("Counted", log=str(log))
    cached = undisturbed(config(source, cache=cache), 30)
    calls = log.read_text().split()  # each start reads the first, to see whether it is a Sample
    assert len(set(calls)) == 40 and len(calls) == 43  # two are made twice, to see whether they are random
    assert cached == undisturbed(config(source, cache=cache), 30) and log.read_text().split() == [*calls, "0"]
    assert cached == undisturbed(config(source), 30)


@pytest.mark.parametrize("transforms", [[], FIXED], ids=["decoded", "fixed"])
def test_a_changed_picture_is_made_again(tmp_path, cache, transforms):
    source = {"type": "folder", "path": str(tmp_path / "images")}
    picture(path := tmp_path / "images/a.bmp")
    before = whole(source, transforms=transforms, cache=cache).images
    path.write_bytes(path.read_bytes()[:-3000] + bytes(3000))
    os.utime(path, ns=(0, 1))
    after = whole(source, transforms=transforms, cache=cache).images
    assert (after != before).any() and (after == whole(source, transforms=transforms).images).all()


def test_a_changed_setting_module_or_version_is_made_again(photos, cache, tmp_path):
    (module := tmp_path / "cached_steps.py").write_text("def step(image, target, n): return image * 0 + n, target\n")

    def level_and_misses(n=2, **options):
        step = {"type": "python", "function": "cached_steps:step", "path": str(tmp_path), "args": {"n": n}}
        with Loader(config(photos, transforms=[step, {"type": "materialize"}], cache=cache | options)) as loader:
            return next(iter(loader)).images.max(), bool(loader.stats()["streams"]["train"]["cache_misses"])

    runs = [level_and_misses(), level_and_misses(), level_and_misses(n=3), level_and_misses(version="b")]
    assert runs == [(2, True), (2, False), (3, True), (2, True)]
    module.write_text(module.read_text().replace("0 + n", "0 - n"))  # of the same size, and within the same second
    assert level_and_misses() == (254, True)


@pytest.mark.slow
def test_a_killed_build_goes_on_where_it_stopped(cache, tmp_path, spawn):
    log = tmp_path / "calls"
    file = saved(
        config(python_source("Gated", log=str(log), gate=str(tmp_path / "gate"), at=100), cache=cache), tmp_path
    )
    build = spawn(*PREFETCHD, "cache", file)
    wait_for(lambda: log.exists() and "99" in log.read_text().split())
    build.kill()
    assert build.wait() == -signal.SIGKILL
    log.write_text("")
    (tmp_path / "gate").touch()
    assert np.concatenate([images[:, 0] for images, _ in epoch(file)]).tolist() == list(range(200))
    assert list(map(int, log.read_text().split())) == [0, *range(100, 200)]


@pytest.mark.parametrize("share", [0, 0.002, 0.5])
def test_a_file_that_is_cut_short_is_never_served(photos, cache, share, monkeypatch):
    monkeypatch.setattr("prefetch.workers.storage.read_ahead.SLOW", 60)  # or a busy machine may get a second file
    settings = config(photos, cache=cache)
    expected = undisturbed(settings, 6)
    (file,) = Path(cache["path"]).iterdir()
    os.truncate(file, int(file.stat().st_size * share))
    assert undisturbed(settings, 6) == undisturbed(settings, 6) == expected


def test_the_size_limit_holds_and_costs_only_speed(photos, cache, tmp_path):
    settings = config(photos, cache=cache | {"max_gb": 0.0002})
    with pytest.warns(DataWarning, match="max_gb"):
        assert undisturbed(settings, 12) == undisturbed(config(photos), 12)
    assert 100_000 < next(Path(cache["path"]).iterdir()).stat().st_size <= 200_000
    result = cli("cache", saved(settings, tmp_path))
    assert result.code == 1 and "max_gb" in result.err


def test_a_full_disk_gives_a_warning_and_the_right_samples(photos, cache):
    expected, limits = undisturbed(config(photos), 12), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.warns(DataWarning, match="takes no more samples"):
            during = undisturbed(config(photos, cache=cache), 12)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert during == expected == undisturbed(config(photos, cache=cache), 12)


def test_editing_a_batch_does_not_reach_the_cache(cache):
    source = python_source("Numbers", count=1) | {"collate": "tests.user_code:first"}  # stacking would copy it
    with Loader(config(source, 1, cache=cache)) as loader:
        for image, _ in loader.steps(3):
            assert not np.any(image)
            image += 1
        assert loader.stats()["streams"]["train"]["cache_hits"] == 3


@pytest.mark.slow
def test_forked_loaders_fill_one_cache_without_harm(cache):
    settings = config(python_source("Numbers", count=3000, size=100), 100, cache=cache)
    with Loader(settings) as loader:
        child, status = os.fork(), 1
        try:
            loader.load_state_dict(loader.state_dict() | {"step": 15 * bool(child)})
            status = int(len(list(loader.steps(15))) != 15)
        finally:
            if not child:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    with Loader(settings) as loader:
        assert all((rows == indices[:, None]).all() for rows, indices in loader)
        assert loader.stats()["streams"]["train"]["cache_hits"] == 3000
