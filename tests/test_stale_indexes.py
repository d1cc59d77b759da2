"""A saved index serves only the very files that it was made from."""

import json
import os
import re
import shutil
import stat
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from prefetch import Loader, SampleError
from tests.kit import RAW, cli, config, saved, whole
from tests.test_saved_index import without_a_scan
from tests.web_servers import pixels, png

# Written by the release before, for the list "a.png 0" and a URL with a token.
(FORMAT_1,) = (Path(__file__).parent / "index_of_format_1").iterdir()


def version(folder, number):
    """All versions have the same names, sizes and times."""
    folder.mkdir(exist_ok=True)
    (folder / "a.png").write_bytes(png(number))
    (folder / "list.txt").write_text(f"a.png {number}")
    for path in (*folder.glob("*.*"), folder):
        os.utime(path, ns=(10**18 + 1, 10**18 + 1))
    return {"type": "list", "path": str(folder / "list.txt")}


def assert_is_version(batch, number):
    assert batch.labels.tolist() == [number] and np.array_equal(batch.images[0], pixels(number))


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@pytest.fixture
def linked(tmp_path):
    for number in (1, 2):
        version(tmp_path / f"v{number}", number)
    point(tmp_path / "current", "v1")
    return {"type": "list", "path": str(tmp_path / "current/list.txt")}


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_link_that_leads_elsewhere_gives_those_labels_and_pixels(linked, tmp_path, workers):
    settings = config(linked, 1, workers, output=RAW, cache={"path": str(tmp_path / "cache")})
    with Loader(settings) as first:
        assert_is_version(next(iter(first)), 1)
        point(tmp_path / "current", "v2")
        with Loader(settings) as second:
            assert_is_version(next(iter(second)), 2)


def test_a_cache_notices_a_link_to_other_images_with_the_same_labels(linked, tmp_path):
    (tmp_path / "all.txt").write_text("current/a.png")
    source, cache = {"type": "list", "path": str(tmp_path / "all.txt")}, {"path": str(tmp_path / "cache")}
    for number in (1, 2):
        point(tmp_path / "current", f"v{number}")
        assert np.array_equal(whole(source, output=RAW, cache=cache).images[0], pixels(number))


def test_a_link_to_one_file_that_leads_elsewhere_is_seen(linked, tmp_path):
    for number in (1, 2):
        point(tmp_path / "v1/chosen.txt", f"../v{number}/list.txt")
        assert whole({"type": "list", "path": str(tmp_path / "v1/chosen.txt")}).labels.tolist() == [number]


def test_a_folder_that_is_moved_into_the_place_of_another_is_seen(linked, tmp_path):
    assert_is_version(whole(linked, output=RAW), 1)
    (tmp_path / "v1").rename(tmp_path / "old")
    (tmp_path / "v2").rename(tmp_path / "v1")
    assert_is_version(whole(linked, output=RAW), 2)


def test_a_link_that_is_pointed_elsewhere_during_a_run_is_an_error(linked, tmp_path):
    loader = Loader(config(linked, 1))
    point(tmp_path / "current", "v2")
    with pytest.raises(SampleError, match=r"the link .*current has changed while in use"):
        list(loader)


@pytest.fixture
def beside(tmp_path, monkeypatch):
    """A source and the index beside it, on a machine that has none of its own."""
    source = version(tmp_path / "set", 1)
    assert cli("index", saved(config(source), tmp_path), "--beside-data").code == 0
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(tmp_path / "another home"))
    return source, *(tmp_path / "set/.prefetchd").iterdir()


def test_an_index_beside_the_data_notices_an_edit_that_keeps_size_and_time(beside, tmp_path):
    assert_is_version(whole(version(tmp_path / "set", 2), output=RAW), 2)


def test_an_index_beside_the_data_may_be_read_by_all_who_may_read_its_folder(beside):
    source, file = beside
    assert stat.S_IMODE(file.stat().st_mode) == file.parent.stat().st_mode & 0o666 and without_a_scan(source)


def rewrite(file, change):
    """With a right checksum."""
    data = file.read_bytes()
    size = struct.unpack_from("<I", data, 56)[0]
    description = json.loads(data[64 : 64 + size])
    change(description)
    text = json.dumps(description).encode()
    text += b" " * (-len(text) % 64)
    body = text + data[64 + size :]
    file.write_bytes(data[:56] + struct.pack("<II", len(text), zlib.crc32(body)) + body)


@pytest.mark.parametrize("fault", ["no stamps", "root", "outer root", "inner root", "field", "class", "no table"])
def test_an_index_beside_the_data_that_does_not_fit_is_built_again(beside, tmp_path, fault):
    _, file = beside
    for folder in (tmp_path, tmp_path / "other", tmp_path / "set/other"):
        version(folder, 2)
    changes = {
        "no stamps": lambda scan: scan.update(stamps={}),
        "root": lambda scan: scan["table"]["root"].update(text=str(tmp_path / "other")),
        "outer root": lambda scan: scan["table"]["root"].update(text=str(tmp_path)),
        "inner root": lambda scan: scan["table"]["root"].update(text=str(tmp_path / "set/other")),
        "field": lambda scan: scan["table"].update(novelty=1),
        "class": lambda scan: scan["table"].update({"\0": "Novelty"}),
        "no table": lambda scan: scan.update(table=None),
    }
    rewrite(file, changes[fault])
    number = 3 if fault == "no stamps" else 1
    assert_is_version(whole(version(tmp_path / "set", number), output=RAW), number)


def test_the_index_of_a_copy_does_not_lead_back_to_the_original(tmp_path, monkeypatch):
    for name, number in (("first", 1), ("second", 2)):
        for folder in ("images", "labels", "config"):
            (tmp_path / name / folder).mkdir(parents=True)
        (tmp_path / name / "images/a.png").write_bytes(png(number))
        (tmp_path / name / "labels/a.txt").write_text("0 .5 .5 .5 .5")
    (tmp_path / "first/config/data.yaml").write_text("{train: ../images, names: [a]}")
    cli("index", saved(config({"type": "yolo", "path": f"{tmp_path}/first/config"}), tmp_path), "--beside-data")
    shutil.copytree(tmp_path / "first/config", tmp_path / "second/config", dirs_exist_ok=True)
    batch = whole({"type": "yolo", "path": f"{tmp_path}/second/config"}, output=RAW)
    assert np.array_equal(batch.images[0], pixels(2))


def test_an_index_of_format_1_is_built_again_and_its_tokens_are_put_away(beside, tmp_path):
    source, file = beside
    old_beside, old_own = file.with_name(FORMAT_1.name), tmp_path / "another home/index" / FORMAT_1.name
    old_own.parent.mkdir(parents=True)
    for place in (old_beside, old_own, file):
        place.write_bytes(FORMAT_1.read_bytes())
        place.chmod(0o644)
    assert_is_version(whole(source, output=RAW), 1)
    assert not old_own.exists() and stat.S_IMODE(old_beside.stat().st_mode) == 0o600


def test_a_checkpoint_of_the_release_before_fits_a_list_with_tokens(tmp_path):
    (tmp_path / "list.txt").write_text("a.png 0\nhttp://127.0.0.1:9/b.png?token=SECRET 1\n")
    state = json.dumps(Loader(config({"type": "list", "path": str(tmp_path / "list.txt")}, 1)).state_dict())
    released_hash = re.search(rb'"hash": "(\w+)"', FORMAT_1.read_bytes())[1].decode()
    assert released_hash in state and "SECRET" not in state
