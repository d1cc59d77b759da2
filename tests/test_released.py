"""What the first release (1eaddd4) stored opens, and gives the batches that it gave then."""

import json
import shutil

import cv2
import numpy as np
import pytest

from prefetch import Loader
from tests.kit import ROOT
from tests.released.record import AFTER, BEFORE, STREAMS, described, fix_times

RECORDED = json.loads((ROOT / "tests/released/recorded.json").read_text())

every_stream = pytest.mark.parametrize("stream", STREAMS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests/released", tmp_path / "released")
    fix_times(folder)
    for file in (folder / "cache").iterdir():
        file.touch()  # it was filled after the images were written
    monkeypatch.chdir(folder)
    monkeypatch.setattr(cv2, "__version__", RECORDED["opencv"])  # a cache is for one version of OpenCV
    return folder


@every_stream
def test_a_released_config_gives_the_same_batches(stream, folder):
    shutil.rmtree(folder / "cache")
    with Loader("job.yaml", stream) as loader:
        assert list(map(described, loader.steps(BEFORE + AFTER))) == RECORDED[stream]["batches"]


@every_stream
def test_a_released_checkpoint_resumes_with_the_same_batches(stream):
    with Loader("job.yaml", stream) as loader:
        loader.load_state_dict(RECORDED[stream]["checkpoint"])
        assert list(map(described, loader.steps(AFTER))) == RECORDED[stream]["batches"][BEFORE:]


@every_stream
def test_a_released_cache_serves_every_sample(stream, folder):
    files = {file: file.read_bytes() for file in (folder / "cache").iterdir()}
    with Loader("job.yaml", stream) as loader:
        assert list(map(described, loader.steps(BEFORE + AFTER))) == RECORDED[stream]["batches"]
        figures = loader.stats()["streams"][stream]
    assert figures["cache_hits"] and not figures["cache_misses"]
    assert {file: file.read_bytes() for file in files} == files


def test_a_released_cache_of_other_results_is_not_served(folder):
    """Its name does not tell which experiment filled it, so a few of its samples are compared."""
    ours, theirs = np.full(4, 25).tobytes(), np.full(4, 26).tobytes()
    (file,) = [file for file in (folder / "cache").iterdir() if ours in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(ours, theirs))
    with Loader("job.yaml", "own") as loader:
        batches = list(loader.steps(BEFORE + AFTER))
    squares = {int(index): square.tolist() for batch in batches for square, index in zip(*batch, strict=True)}
    assert squares == {index: [[index**2] * 2] * 2 for index in range(6)}
