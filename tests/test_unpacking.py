"""Unpacked files are checked, keep to their budget, and cost time and memory in proportion."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from prefetch import Loader
from prefetch.system import object_storage
from prefetch.workers.index import bounded_folder
from prefetch.workers.index.bounded_folder import BoundedFolder
from prefetch.workers.storage import packs
from tests.kit import RAW, config, epoch, run, undisturbed, worker_pids
from tests.packed import listed, parquet, shards

DAMAGES = {
    "cut in half": lambda data: data[: len(data) // 2],
    "a zeroed block": lambda data: data[:4096] + bytes(4096) + data[8192:],
    "a flipped bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
}


def unpacked():
    return sorted(Path(os.environ["PREFETCH_CACHE_DIR"]).glob("unpacked/*"))


def noise_rows(count, side):
    """Uncompressed images, whose first pixel is their number."""
    header, generator = f"P5 {side} {side} 255\n".encode(), np.random.default_rng(0)
    return [(f"{n}.pgm", "a", header + bytes([n % 256]) + generator.bytes(side**2 - 1)) for n in range(count)]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("form", ["tgz", "parquet"])
def test_a_damaged_unpacked_file_is_made_again(photos, tmp_path, form, damage):
    rows = listed(photos["path"])
    source = shards(tmp_path, rows, 21, form) if form == "tgz" else parquet(tmp_path / "a.parquet", rows, 21)
    settings = config(source, 21)
    expected = undisturbed(settings, 1)
    for file in unpacked():
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
        assert undisturbed(settings, 1) == expected


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_download_is_fetched_again(monkeypatch, damage):
    data = np.random.default_rng(0).bytes(50_000)
    monkeypatch.setattr(object_storage, "read", lambda url, stamp, start, stop: data[start:stop])

    def download():
        return packs.local_copy("http://127.0.0.1/a.npy", (len(data), 1), lambda: None)

    download().write_bytes(DAMAGES[damage](data))
    assert download().read_bytes() == data


def test_a_shard_unpacks_a_file_once_even_if_others_need_its_room(tmp_path, monkeypatch):
    source, made = parquet(tmp_path / "a.parquet", noise_rows(8, 8), 8), []
    real_read, real_column = packs.PackReader.read, packs.image_column

    def read_and_lose(reader, index):
        data = real_read(reader, index)
        for file in unpacked():
            file.unlink(missing_ok=True)
        return data

    monkeypatch.setattr(packs.PackReader, "read", read_and_lose)
    monkeypatch.setattr(packs, "image_column", lambda *arguments: made.append(1) or real_column(*arguments))
    (batch,) = epoch(config(source, 8, order={"type": "shuffle"}, output=RAW))
    assert batch.images[:, 0, 0, 0].tolist() == batch.indices.tolist() and len(made) == 1


def test_what_killed_writers_leave_does_not_fill_the_budget(tmp_path, spawn):
    script = """
import pathlib, sys
from prefetch.workers.index.bounded_folder import BoundedFolder
def chunks():
    yield bytes(60_000)
    print(flush=True)
    input()
BoundedFolder(pathlib.Path(sys.argv[1]), 100_000, "BUDGET").store(sys.argv[2], chunks())
"""
    (folder := tmp_path / "unpacked").mkdir()
    for name in ("a", "b"):
        writer = spawn(sys.executable, "-c", script, folder, name)
        writer.stdout.readline()
        writer.kill()
        assert writer.wait() == -signal.SIGKILL
    BoundedFolder(folder, 100_000, "BUDGET").store("c", [bytes(60_000)])
    assert os.listdir(folder) == ["c"]


def test_a_holder_that_gets_nowhere_is_waited_for_only_a_while(tmp_path, monkeypatch):
    monkeypatch.setattr(bounded_folder, "_PATIENCE", 0.2)
    folder, waits = BoundedFolder(tmp_path / "unpacked", 100, "BUDGET"), []
    with folder.turn("a", lambda: None, lambda: 0), folder.turn("a", lambda: waits.append(1), lambda: 0):
        folder.store("a", [b"made"])
    assert waits and (folder.path / "a").read_bytes() == b"made"


def test_many_row_groups_cost_no_more_footers_or_listings_than_a_few(tmp_path, monkeypatch):
    def footers_and_listings(groups):
        source, footers, listings = parquet(tmp_path / f"{groups}.parquet", noise_rows(64, 4), 64 // groups), [], []
        real_file, real_scandir = pq.ParquetFile, os.scandir
        with monkeypatch.context() as patch:
            patch.setattr(pq, "ParquetFile", lambda *a, **k: footers.append("metadata" not in k) or real_file(*a, **k))
            patch.setattr(os, "scandir", lambda path: listings.append("unpacked" in str(path)) or real_scandir(path))
            assert len(epoch(config(source, 64))[0]) == 64
        return sum(footers) + sum(listings)

    assert footers_and_listings(64) <= footers_and_listings(4) + 2  # threads may read the first footer side by side


@pytest.mark.slow
def test_the_memory_for_a_huge_row_group_is_given_back(tmp_path):
    settings = config(parquet(tmp_path / "a.parquet", noise_rows(2000, 316), 2000))
    script = f"""
import prefetch, psutil
loader = prefetch.Loader({settings})
before = psutil.Process().memory_info().rss
next(iter(loader))
print(psutil.Process().memory_info().rss - before)
"""
    assert int(run(sys.executable, "-c", script)) < 100e6  # the row group has 200 MB


@pytest.mark.slow
def test_eight_workers_get_on_with_room_for_three_small_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFETCH_UNPACK_GB", "0.02")
    source = parquet(tmp_path / "a.parquet", noise_rows(1200, 223), 60)
    with Loader(config(source, 32, workers=8, order={"type": "shuffle", "window": 2}, output=RAW)) as loader:
        for batch in loader.steps(74):
            assert batch.images[:, 0, 0, 0].tolist() == (batch.indices % 256).tolist()
        assert sum(psutil.Process(pid).memory_full_info().uss for pid in worker_pids(loader)) < 2e9
