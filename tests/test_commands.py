"""The commands that look at data and configs. `test_daemon.py` has those that run a daemon."""

import json
import re
import shlex
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from prefetch.commands import preview
from prefetch.config.loading import load_config
from tests.kit import AUGMENTED, PREFETCHD, ROOT, cli, cli_json, config, epoch, fingerprint, picture, run, saved

PRESETS = sorted(file.stem for file in (ROOT / "config").glob("*.yaml"))
HOSTILE = "\x1b]0;owned\x07[red]x"


@pytest.mark.slow
def test_the_demo_leaves_a_picture_and_a_next_command_that_works(tmp_path):
    for _ in range(2):
        output = run(*PREFETCHD, "demo", "--steps", 5, cwd=tmp_path)
    assert re.search(r"prefetchd +[\d,]+", output) and ("PyTorch's DataLoader" in output) == bool(find_spec("torch"))
    assert Image.open(tmp_path / "prefetchd-demo/batch.png").width > 1000
    assert "256 samples, 0 errors" in run(*shlex.split(output.partition("Next: ")[2]), cwd=tmp_path)
    assert "not empty" in cli("demo", "--keep", tmp_path).err


@pytest.mark.parametrize("preset", PRESETS)
def test_init_lists_and_prints_each_preset(tmp_path, preset):
    (tmp_path / "a.yaml").write_text(cli("init", preset).out)
    assert "train" in load_config(tmp_path / "a.yaml").streams and preset in cli("init").out


@pytest.mark.parametrize("command", ["start --detach", "check", "preview", "cache", "bench", "tune", "run"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("streams: [", "not valid YAML"),
        ("streams: {a: {source: {type: folder, path: .}, batchsize: 2}}", "Did you mean batch_size?"),
        ("streams: {a: {source: {type: folder, path: gone}, batch_size: 2, cache: {path: c}}}", "no folder"),
    ],
    ids=["missing", "broken", "misspelt", "no data"],
)
def test_a_bad_config_gives_one_clear_line(tmp_path, command, text, message):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    result = cli(*command.split(), tmp_path / "a.yaml", *["true"] * (command == "run"))
    assert result.code == 1 and message in result.err and result.err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("command", ["stop absent", "status absent", "scale absent 2", "init detecton"])
def test_an_unknown_name_gives_one_clear_line_and_no_traceback(command):
    result = subprocess.run([*PREFETCHD, *command.split()], capture_output=True, text=True)
    assert result.returncode == 1 and command.split()[1] in result.stderr and result.stderr.count("\n") == 1


@pytest.fixture
def spoilt(shapes, tmp_path):
    images = shutil.copytree(shapes["images"], tmp_path / "images")
    content = json.loads(Path(shapes["annotations"]).read_text())
    (images / "001.jpg").unlink()
    (images / "002.jpg").write_bytes((images / "002.jpg").read_bytes()[:900])
    content["images"][3] |= {"width": 5, "height": 5}
    content["annotations"].append({"image_id": 4, "category_id": 1, "bbox": [1000, 1000, 5, 5]})
    content["categories"][0]["name"] = HOSTILE
    content["images"][5]["file_name"] = f"{HOSTILE}.jpg"
    (tmp_path / "a.json").write_text(json.dumps(content))
    return saved(config({"type": "coco", "images": "images", "annotations": "a.json"}, workers=2), tmp_path)


def test_check_names_each_fault_with_its_file(spoilt):
    found = cli_json("check", spoilt)["train"]
    errors = {Path(file).name: why for file, why in found["errors"].items()}
    assert errors.keys() == {"001.jpg", "002.jpg", "003.jpg", f"{HOSTILE}.jpg"}
    assert "No such file" in errors["001.jpg"] and "cut short" in errors["002.jpg"] and "says 5" in errors["003.jpg"]
    assert {Path(file).name: count for file, count in found["dropped_boxes"].items()} == {"004.jpg": 1}


def test_check_exits_non_zero_and_prints_names_as_text(spoilt):
    result = cli("check", spoilt)
    assert result.code == 1 and "4 errors" in result.out
    assert "\x1b" not in result.out and result.out.count(r"\x1b]0;owned\x07[red]x") == 2


def test_check_counts_the_classes_of_sound_data(shapes, tmp_path):
    content = json.loads(Path(shapes["annotations"]).read_text())
    counts = {
        c["name"]: sum(a["category_id"] == c["id"] for a in content["annotations"]) for c in content["categories"]
    }
    file = saved(config(shapes, workers=2), tmp_path)
    assert cli_json("check", file)["train"]["classes"] == counts and cli("check", file).code == 0


def test_preview_draws_exactly_the_shard_that_a_rank_gets(shapes, tmp_path, monkeypatch):
    settings, drawn, sheet = config(shapes | {"targets": ["masks"]}, **AUGMENTED), [], preview.sheet
    monkeypatch.setattr(preview, "sheet", lambda batch, info: drawn.append(batch) or sheet(batch, info))
    place = "--step", 3, "--rank", 1, "--world-size", 2
    assert cli("preview", saved(settings, tmp_path), *place, "--out", tmp_path / "a.png").code == 0
    assert fingerprint(drawn[0]) == fingerprint(epoch(settings, rank=1, world_size=2)[3])
    assert np.asarray(Image.open(tmp_path / "a.png")).std() > 20
    assert "has 12 steps" in cli("preview", tmp_path / "job.yaml", "--step", 12).err


@pytest.mark.parametrize(
    "output", ["{dtype: uint8, layout: HWC}", "{channels: BGR, normalize: imagenet}", "{dtype: float16}"]
)
def test_preview_shows_true_colours_whatever_the_output(tmp_path, output):
    pixels = picture(tmp_path / "images/a.png", 800, 20)
    file = saved(config({"type": "folder", "path": "images"}, output=yaml.safe_load(output)), tmp_path)
    cli("preview", file, "--out", tmp_path / "out.png")
    assert (np.asarray(Image.open(tmp_path / "out.png"))[6:26, 6:806] == pixels).all()
