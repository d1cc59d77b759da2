"""Huge lines, headers and epochs are refused before they take the memory. The large files are sparse."""

import os
import tarfile
import tracemalloc

import pytest

from prefetch import ConfigError
from tests.kit import whole, write

HUGE = 3 * 10**9
YOLO = {"classes.txt": "cat\n", "images/a.jpg": None, "labels/a.txt": ""}


def refusal(source, **stream):
    """Its message, if it comes before a tenth of the file is in memory."""
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError) as error:
            whole(source, **stream)
        assert tracemalloc.get_traced_memory()[1] < HUGE / 10
    finally:
        tracemalloc.stop()
    return error.value.message


@pytest.mark.parametrize(
    ("kind", "name", "start"),
    [("list", "a.txt", "a.jpg 1\n"), ("table", "a.csv", "image\r"), ("table", "a.jsonl", "{}\r\n")],
)
def test_a_huge_line_is_refused(tmp_path, kind, name, start):
    if kind == "table":
        pytest.importorskip("pyarrow")
    (tmp_path / name).write_bytes(start.encode())
    os.truncate(tmp_path / name, HUGE)
    assert f"{name}, line 2 is longer than the limit" in refusal({"type": kind, "path": str(tmp_path / name)})


@pytest.mark.parametrize(
    ("keys", "files", "huge"),
    [
        ({"type": "yolo"}, YOLO, "classes.txt"),
        ({"type": "yolo"}, YOLO, "labels/a.txt"),
        ({"type": "voc"}, {"a.jpg": None, "a.xml": ""}, "a.xml"),
        ({"type": "voc", "split": "a"}, {"ImageSets/Main/a.txt": ""}, "ImageSets/Main/a.txt"),
    ],
    ids=["classes", "labels", "xml", "split"],
)
def test_a_huge_annotation_file_is_refused(tmp_path, keys, files, huge):
    path = write(tmp_path, files)
    os.truncate(tmp_path / huge, HUGE)
    message = refusal(keys | {"path": path})
    assert huge in message and "limit" in message


@pytest.mark.slow
def test_a_huge_file_that_is_no_coco_is_refused(tmp_path):
    path = write(tmp_path, {"a.json": '{"images": ['})
    os.truncate(tmp_path / "a.json", HUGE)
    assert "not a COCO annotation file" in refusal({"type": "coco", "images": path, "annotations": f"{path}/a.json"})


@pytest.mark.parametrize(
    ("kind", "member"),
    [
        ("tar", tarfile.GNUTYPE_LONGNAME),
        ("tar", tarfile.XHDTYPE),
        ("cifar", tarfile.XHDTYPE),
        ("cifar", tarfile.REGTYPE),
    ],
)
def test_a_tar_header_that_declares_gigabytes_is_refused(tmp_path, kind, member):
    header = tarfile.TarInfo("data_batch_1")
    header.type, header.size = member, HUGE
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    os.truncate(tmp_path / "a.tar", HUGE + 10240)
    assert "declares 3,000,000,000 bytes" in refusal({"type": kind, "path": str(tmp_path / "a.tar")})


def test_an_epoch_that_no_memory_holds_is_refused(photos):
    assert "samples is 1,000,000,000,000" in refusal(photos, order={"type": "weighted", "samples": 10**12})
