"""The saved index, and the quick reading of long lists."""

import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefetch import ConfigError, Loader, sources
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.index.table import texts
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources import list_file, text_files
from tests.kit import cli, config, fingerprint, said, saved, whole, write
from tests.packed import listed, parquet, shards
from tests.test_exports import xml

YOLO = {
    "data.yaml": "{train: images, names: [a, b]}",
    "images/a.jpg": None,
    "images/b.jpg": None,
    "labels/a.txt": "0 .5 .5 .2 .2",
}


def indexes():
    return sorted(Path(os.environ["PREFETCH_CACHE_DIR"]).glob("index/*"))


def without_a_scan(source):
    kind = next(cls for cls in map(vars(sources).get, sources.__all__) if cls.__struct_config__.tag == source["type"])
    with patch.object(kind, "scan", side_effect=AssertionError("it has scanned")):
        return fingerprint(whole(source))


@pytest.fixture
def yolo(tmp_path):
    return {"type": "yolo", "path": write(tmp_path / "set", YOLO)}


@pytest.mark.parametrize("kind", ["folder", "list", "coco", "voc", "yolo", "tar", "table"])
def test_a_second_start_does_not_scan_and_gives_the_same(photos, shapes, yolo, tmp_path, kind):
    files = write(tmp_path / "other", {"a.jpg": None, "a.xml": xml([1, 9, 60, 70]), "list.txt": "a.jpg 3"})
    source = {
        "folder": photos,
        "list": {"type": "list", "path": f"{files}/list.txt"},
        "coco": shapes | {"targets": ["boxes", "masks"]},
        "voc": {"type": "voc", "path": files},
        "yolo": yolo,
        "tar": shards(tmp_path / "tars", listed(photos["path"]), 5),
        "table": parquet(tmp_path / "a.parquet", listed(photos["path"]), 5),
    }[kind]
    assert fingerprint(whole(source)) == without_a_scan(source) and len(indexes()) == 1
    assert indexes()[0].read_bytes().startswith(b"prefetchd index, format 2\n")


def test_no_change_to_the_files_goes_unseen(yolo):
    def labels():
        return [target["labels"].tolist() for target in whole(yolo).targets]

    home = Path(yolo["path"])
    assert labels() == [[0], []]
    before = (home / "labels/a.txt").stat()
    (home / "labels/a.txt").write_text("1 .5 .5 .2 .2")
    os.utime(home / "labels/a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    assert labels() == [[1], []]
    write(home, {"labels/b.txt": "0 .5 .5 .2 .2"})
    assert labels() == [[1], [0]]
    write(home, {"images/sub/c.jpg": None})
    assert labels() == [[1], [0], []]
    write(home, {"data.yaml": "{train: images/sub, names: [a, b]}", "labels/sub/c.txt": "1 .5 .5 .2 .2"})
    assert labels() == [[1]]


def test_a_class_that_is_mounted_later_is_seen(tmp_path):
    source = {"type": "folder", "path": write(tmp_path / "set", {"a/1.jpg": None})}
    (tmp_path / "set/b").symlink_to(tmp_path / "mount/b")
    assert len(said(config(source), "no images")) == 1
    write(tmp_path, {"mount/b/2.jpg": None})
    assert whole(source).labels.tolist() == [0, 1]


def test_a_saved_index_still_warns_and_serves_every_part(own_photos):
    write(Path(own_photos["path"]), {"a/notes.pdf": ""})
    for part in ([0, 0.5], [0.5, 1]):
        said(config(own_photos | {"part": part}), r"notes\.pdf")
    assert len(indexes()) == 1


def test_a_damaged_index_and_one_of_another_format_are_built_again(yolo):
    expected, (file,) = fingerprint(whole(yolo)), indexes()
    good = file.read_bytes()
    for spoilt in (b"", good[:60], good[:-70], good[:-64] + b"\7" * 64, good.replace(b"format 2", b"format 9")):
        file.write_bytes(spoilt)
        assert fingerprint(whole(yolo)) == expected == without_a_scan(yolo)


def test_the_folder_keeps_its_bound_and_need_not_be_writable(yolo, photos, monkeypatch, tmp_path):
    whole(photos)
    monkeypatch.setenv("PREFETCH_INDEX_GB", str((indexes()[0].stat().st_size + 2000) / 1e9))
    (old,), expected = indexes(), fingerprint(whole(yolo))
    assert len(indexes()) == 1 and not old.exists()
    monkeypatch.setenv("PREFETCH_CACHE_DIR", f"{yolo['path']}/data.yaml/below")
    assert fingerprint(whole(yolo)) == expected


COUNTING = """
import sys, time, prefetch
scan = prefetch.sources.Yolo.scan
prefetch.sources.Yolo.scan = lambda *arguments: (print("scanned"), time.sleep(0.5), scan(*arguments))[2]
print(len(next(iter(prefetch.Loader(sys.argv[1])))))
"""


@pytest.mark.slow
def test_of_several_ranks_that_start_at_once_one_scans(yolo, tmp_path, spawn):
    ranks = [spawn(sys.executable, "-c", COUNTING, saved(config(yolo), tmp_path, f"rank{rank}")) for rank in range(3)]
    assert sorted(word for rank in ranks for word in rank.stdout.read().split()) == ["2", "2", "2", "scanned"]


def test_an_index_beside_the_data_serves_a_copy_on_another_machine(yolo, tmp_path, monkeypatch):
    for file in [Path(yolo["path"], "images", f"{n:0100}") for n in range(99)] * 2:  # a copy's folder will be smaller
        file.unlink() if file.exists() else file.touch()
    result = cli("index", saved(config(yolo), tmp_path), "--beside-data")
    assert "2 samples" in result.out and "/set/.prefetchd/" in result.out.replace("\n", "")
    expected, copy = without_a_scan(yolo), yolo | {"path": str(shutil.copytree(yolo["path"], tmp_path / "elsewhere"))}
    shutil.rmtree(yolo["path"])
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(tmp_path / "another home"))
    assert without_a_scan(copy) == expected
    assert "/elsewhere/.prefetchd/" in cli("index", saved(config(copy), tmp_path)).out.replace("\n", "")
    write(tmp_path / "elsewhere", {"labels/a.txt": "1 .5 .5 .2 .2"})
    assert whole(copy).targets[0]["labels"].tolist() == [1]


def test_a_loader_that_joins_lists_no_folder_and_opens_no_label(yolo):
    first, met = Loader(config(yolo, workers=1)), []
    with patch("os.scandir", met.append), patch.object(ScanLog, "read_all", met.append):
        assert Loader(config(yolo, workers=1)).stats()["pid"] == first.stats()["pid"] and not met


WORDS = [
    "a.jpg",
    "b/cc.JPEG",
    "./",
    "dir.png",
    "x",
    "7",
    "12",
    "1.0",
    " ",
    " ",
    ",",
    "\t",
    ";",
    '"',
    "\\",
    "é",
    "# ",
    "\r",
]


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=5).map("".join), max_size=8))
def test_plain_lines_are_split_as_any_line_is(tmp_path_factory, lines):
    file = tmp_path_factory.mktemp("list") / "a.txt"

    def scan():
        try:
            table = sources.List(file).scan(scan_log := ScanLog(Recorder()))
        except ConfigError as error:
            return error.message
        return texts(table.names), table.hash(), scan_log.tallies

    for own in (lines, *([line] for line in lines)):
        file.write_bytes("\n".join(own).encode())
        with patch.object(list_file, "_KINDS", bytes(1 if byte == 10 else 3 for byte in range(256))):  # all are odd
            expected = scan()
        with patch.object(text_files, "_BLOCK", 12):
            assert scan() == expected
