"""What the second release (735f695) stored opens. What it misread comes right, also from its caches."""

import gzip
import json
import os
import shutil

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image

from prefetch import ConfigError, Loader
from tests.kit import ROOT
from tests.released.second.record import AFTER, BEFORE, described, fix_times, torch_loader, working_folder

STORED = ROOT / "tests/released/second"
RECORDED = json.loads((STORED / "recorded.json").read_text())
TRANSPARENT = "a/4.png"
SOUND = ["decoded", "encoded", "materialized", "labels", "samples", "own"]  # but for the transparent image
MISREAD = ["shrunk", "binary", "binary_materialized"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / "released")
    fix_times(folder)
    written = max(file.stat().st_ctime_ns for file in folder.rglob("*"))
    for file in (folder / "cache").iterdir():
        os.utime(file, ns=(0, written))  # it was filled no sooner than the images were written
    monkeypatch.chdir(folder)
    monkeypatch.setattr(os, "getcwd", working_folder)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setattr(cv2, "__version__", RECORDED["opencv"])  # a cache is for one version of OpenCV
    return folder


def rows_of(batches):
    return [row for batch in batches for row in batch]


def opaque(rows):
    """With the transparent image's name in place of its row."""
    return [TRANSPARENT if row[0] == TRANSPARENT else row for row in rows]


def run(stream, steps=BEFORE + AFTER, checkpoint=None):
    with Loader("job.yaml", stream) as loader:
        if checkpoint:
            loader.load_state_dict(checkpoint)
        return rows_of(map(described, loader.steps(steps))), loader.stats()["streams"][stream]


@pytest.mark.parametrize("stream", SOUND)
def test_a_released_config_gives_the_same_batches(stream, folder):
    shutil.rmtree(folder / "cache")
    assert opaque(run(stream)[0]) == opaque(rows_of(RECORDED[stream]["batches"]))


@pytest.mark.parametrize("stream", SOUND + MISREAD)
def test_a_released_checkpoint_resumes_with_the_same_samples(stream):
    rows, _ = run(stream, AFTER, RECORDED[stream]["checkpoint"])
    then = rows_of(RECORDED[stream]["batches"][BEFORE:])
    assert [row[:2] for row in rows] == [row[:2] for row in then]
    assert stream in MISREAD or opaque(rows) == opaque(then)


def test_a_released_checkpoint_of_the_dataloader_resumes_with_the_same_draws():
    torch = pytest.importorskip("torch")
    loader = torch_loader()
    with gzip.open("dataloader.pt.gz") as file:
        loader.load_state_dict(torch.load(file, weights_only=True))
    assert [[part.tolist() for part in batch] for batch in loader] == RECORDED["dataloader"]


@pytest.mark.parametrize("stream", SOUND)
def test_a_released_cache_serves_what_was_read_right(stream):
    rows, figures = run(stream)
    assert opaque(rows) == opaque(rows_of(RECORDED[stream]["batches"]))
    assert figures["cache_hits"] and figures["cache_misses"] <= 2 * (TRANSPARENT in opaque(rows))  # header and pixels


@pytest.mark.parametrize("stream", SOUND + MISREAD)
def test_a_released_cache_gives_what_a_new_one_would(stream, folder):
    first, second = run(stream), run(stream)
    shutil.rmtree(folder / "cache")
    assert first[0] == second[0] == run(stream)[0]
    assert not second[1]["cache_misses"]


@pytest.mark.parametrize("stream", ["decoded", "encoded", "materialized", *MISREAD])
def test_what_was_misread_into_a_released_cache_is_made_again(stream):
    rows, then = run(stream)[0], rows_of(RECORDED[stream]["batches"])
    changed = {row[0] for row, old in zip(rows, then, strict=True) if row != old}
    assert changed == ({row[0] for row in rows} if stream in MISREAD else {TRANSPARENT})


@pytest.mark.parametrize("stream", ["decoded", "materialized"])
def test_a_released_cache_does_not_serve_an_image_that_was_rewritten_with_the_same_size_and_time(stream, folder):
    for file in (folder / "cache").iterdir():
        os.utime(file, ns=(0, file.stat().st_mtime_ns - 10**9))
    size = (image := folder / "images/a/0.png").stat().st_size
    Image.fromarray(np.zeros((10, 12, 3), np.uint8)).save(image)
    os.truncate(image, size)
    fix_times(folder)
    rows, _ = run(stream)
    shutil.rmtree(folder / "cache")
    assert rows == run(stream)[0]


def test_a_released_checkpoint_of_a_part_names_the_key_with_which_it_resumes(folder):
    checkpoint = RECORDED["part"]["checkpoint"]
    with pytest.raises(ConfigError, match="part_by: class"):
        run("part", AFTER, checkpoint)
    settings = yaml.safe_load((folder / "job.yaml").read_text())
    settings["streams"]["part"]["source"]["part_by"] = "class"
    (folder / "job.yaml").write_text(yaml.safe_dump(settings))
    assert opaque(run("part", AFTER, checkpoint)[0]) == opaque(rows_of(RECORDED["part"]["batches"][BEFORE:]))
