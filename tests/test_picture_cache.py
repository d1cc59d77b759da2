"""The picture cache: the same bytes, one copy, and memory that comes back."""

import io
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image, ImageOps

from prefetch import DataWarning, Loader
from prefetch.ipc.keeper_connection import picture_cache_size
from prefetch.ipc.picture_store import PictureStore, StoredPicture
from prefetch.workers.pixels.decode import Encoded
from prefetch.workers.recorder import Recorder
from tests.kit import (
    RAW,
    cli,
    config,
    fingerprint,
    is_running,
    kill_tree,
    needs_root,
    noise,
    picture_keepers,
    take,
    trainer,
    undisturbed,
    wait_for,
)

SHUFFLE = {"type": "shuffle"}
CROPS = [{"type": "random_resized_crop", "size": 64, "interpolation": "antialias"}]
BYTES = 3 * 640 * 480  # of each of the `large` photos


def smooth(number, size=(640, 480)):
    coarse = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """48 photos, all different."""
    folder = tmp_path_factory.mktemp("large")
    (folder / "a").mkdir()
    for number in range(48):
        smooth(number).save(folder / f"a/{number:02}.jpg")
    return {"type": "folder", "path": str(folder)}


def cached(source, gb=1, workers=0, batch_size=4, **stream):
    stream = {"order": SHUFFLE, "transforms": [{"type": "random_crop", "size": 64}]} | stream
    return config(source, batch_size, workers, {"picture_cache_gb": gb}, **stream)


def figures(loader):
    return loader.stats()["streams"]["train"]


@pytest.mark.parametrize("gb", [1, 0.005])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_full_or_part_full_cache_changes_no_byte(large, gb, workers):
    settings = cached(large, gb, workers, transforms=CROPS)
    with Loader(settings) as loader:
        assert take(loader, 36) == undisturbed(settings, 36)
        assert figures(loader)["picture_cache_hits"] and 0 < loader.stats()["picture_cache_mb"] <= 1000 * gb


def test_a_cache_for_a_third_of_the_set_hits_a_third_of_the_time(large):
    with Loader(cached(large, 16.5 * BYTES / 1e9)) as loader:
        take(loader, 4 * 12)
        assert figures(loader)["picture_cache_hits"] == 3 * 16


def test_a_changed_file_is_decoded_again_although_its_size_and_time_are_kept(tmp_path):
    (file := tmp_path / "a/0.bmp").parent.mkdir()
    Image.new("RGB", (8, 8), "red").save(file)
    with Loader(cached({"type": "folder", "path": str(tmp_path)}, batch_size=1, transforms=[], output=RAW)) as loader:
        take(loader, 2)
        before = file.stat()
        Image.new("RGB", (8, 8), "blue").save(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert figures(loader)["picture_cache_hits"] == 1 and file.stat().st_size == before.st_size
        assert next(loader.steps(1)).images[0, 0, 0].tolist() == [0, 0, 255]


def test_streams_that_decode_one_file_differently_do_not_get_each_others_pixels(tmp_path):
    (tmp_path / "a").mkdir()
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(noise(16, 16, 4)).save(tmp_path / "a/0.png", exif=exif)
    kept = []
    for keys in ({}, {"alpha": "black"}, {"exif": "ignore"}):
        settings = cached({"type": "folder", "path": str(tmp_path), **keys}, batch_size=1, transforms=[])
        kept.append(loader := Loader(settings))
        assert take(loader, 2) == undisturbed(settings, 2)


@pytest.mark.slow
def test_maps_and_compressed_hdf5_rows_are_kept_too(mapped, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("images", data=noise(12, 70, 70, 3), chunks=(1, 70, 70, 3), compression="gzip")
    for source, pictures in ((mapped, 4 * 21), ({"type": "hdf5", "path": str(tmp_path / "a.h5")}, 12)):
        settings = cached(source, batch_size=3)
        with Loader(settings) as loader:
            assert take(loader, 2 * len(loader)) == undisturbed(settings, 2 * len(loader))
            assert figures(loader)["picture_cache_hits"] == figures(loader)["picture_cache_misses"] == pictures


@pytest.mark.slow
def test_a_compressed_hdf5_file_that_is_rewritten_with_its_size_and_time_is_read_again(tmp_path):
    loaders = []
    for level in (1, 2):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file.create_dataset("images", data=np.full((4, 64, 64, 3), level, np.uint8), compression="lzf")
        (tmp_path / "a.h5").write_bytes((tmp_path / "new.h5").read_bytes())
        os.utime(tmp_path / "a.h5", (1e9, 1e9))
        loaders.append(Loader(cached({"type": "hdf5", "path": str(tmp_path / "a.h5")}, workers=level, output=RAW)))
        assert (next(loaders[-1].steps(1)).images == level).all()


def test_damage_below_the_crop_gives_the_same_batch_as_without_the_cache(tmp_path):
    smooth(0).save(file := io.BytesIO(), "JPEG")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.jpg").write_bytes(file.getvalue()[:-2000] + b"\xff\xd9")
    source, crop = {"type": "folder", "path": str(tmp_path)}, [{"type": "center_crop", "size": 100}]
    with Loader(settings := cached(source, batch_size=1, transforms=crop)) as loader:
        assert take(loader, 2) == undisturbed(settings, 2)


def test_a_file_that_its_decoder_doubts_is_named_to_every_job(tmp_path):
    smooth(0).save(file := io.BytesIO(), "JPEG")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.jpg").write_bytes(file.getvalue()[:-2] + b"\1" * 40 + b"\xff\xd9")
    jobs = [Loader(cached({"type": "folder", "path": str(tmp_path)}, batch_size=1, transforms=[])) for _ in range(2)]
    for job in jobs:
        with pytest.warns(DataWarning, match="extraneous"):
            take(job, 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(256, 192), (250, 188)])
def test_a_rotated_photo_is_decoded_in_part_and_at_a_reduced_size(orientation, size):
    (exif := Image.Exif())[0x0112] = orientation
    smooth(1, size).save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
    encoded, upright = Encoded.of(file.getvalue(), True, Recorder()), ImageOps.exif_transpose(Image.open(file))
    assert encoded.most_reduction == (
        8 if size == (256, 192) or orientation in (1, 5) else 4 if orientation in (4, 6) else 2
    )
    assert np.array_equal(encoded.pixels(), upright)
    for reduction in (one for one in (1, 2, 4, 8) if one <= encoded.most_reduction):
        whole, part = (
            encoded.pixels(reduction),
            np.s_[48 // reduction : 120 // reduction, 40 // reduction : 96 // reduction],
        )
        assert abs(whole.astype(int) - upright.reduce(reduction))[:-1, :-1].mean() < 2
        assert np.array_equal(encoded.pixels(reduction, [41, 49, 95, 119])[part][1:-1, 1:-1], whole[part][1:-1, 1:-1])


# When it fills


@pytest.mark.slow
def test_by_default_it_fills_while_training_waits_and_status_shows_it(large):
    with Loader(cached(large, "auto", workers=1, batch_size=8)) as loader:
        wait_for(lambda: take(loader, 6) and figures(loader)["picture_cache_hits"] > 48)
        assert f"{loader.stats()['picture_cache_mb']:.0f} MB in the picture cache" in " ".join(
            cli("status").out.split()
        )


@pytest.mark.slow
def test_by_default_it_takes_nothing_while_training_does_not_wait(large):
    with Loader(cached(large, "auto", workers=1, batch_size=8)) as loader:
        for _ in loader.steps(14):
            wait_for(lambda: figures(loader)["ranks"][0]["queued"] >= 1)
            time.sleep(0.1)  # the training step
        assert not loader.stats()["picture_cache_mb"] and not picture_keepers()


def test_by_default_one_pass_in_order_takes_nothing_and_a_second_one_fills_it(large):
    with Loader(cached(large, "auto", order={"type": "sequential"})) as loader:
        sizes = [list(loader) and loader.stats()["picture_cache_mb"] for _ in range(2)]
    assert sizes[0] == 0 and sizes[1] > 48 * BYTES / 1e6


def test_by_default_it_takes_nothing_of_a_set_that_is_far_too_large(large, monkeypatch):
    monkeypatch.setattr("prefetch.workers.pixels.picture_cache.allowance", lambda setting, memory: 2 * BYTES)
    with Loader(cached(large, "auto")) as loader:
        take(loader, 12)
        assert figures(loader)["picture_cache_lacks_room"] and not picture_keepers()


@pytest.mark.slow
def test_the_verdict_says_when_more_memory_would_help(large):
    with Loader(cached(large, 0.004, workers=os.cpu_count(), batch_size=16)) as loader:
        wait_for(lambda: take(loader, 10) and loader.stats()["verdict"]["code"] == "memory")
        assert figures(loader)["decoded_set_mb"] == pytest.approx(48 * BYTES / 1e6)


# Sharing, and faults


@pytest.mark.slow
def test_jobs_with_other_configs_hold_one_copy_which_goes_with_the_last(large):
    with Loader(cached(large, workers=1)) as first:
        take(first, 12)
        second = Loader(cached(large, workers=1, seed=5, output=RAW))
        take(second, 1)
    with second:
        take(second, 12)
        assert not figures(second)["decodes"] and second.stats()["picture_cache_mb"] < 49 * BYTES / 1e6
    wait_for(lambda: not picture_keepers())


@pytest.mark.slow
def test_killing_everything_leaves_no_memory_and_no_process(large, spawn, runtime_folder):
    job = spawn(*trainer(cached(large, workers=0), 12))
    assert all(job.stdout.readline() for _ in range(12))
    (keeper,) = picture_keepers()
    assert picture_cache_size() > 48 * BYTES
    kill_tree(job.pid)
    wait_for(lambda: not is_running(keeper.pid))
    assert not picture_cache_size() and not [path for path in runtime_folder.iterdir() if path.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_keeper_that_dies_or_stops_changes_no_byte(large, number):
    settings = cached(large, workers=2)
    with Loader(settings) as loader:
        seen, (keeper,) = take(loader, 6), picture_keepers()
        keeper.send_signal(number)
        seen += take(loader, 30)
        keeper.kill()
        assert seen == undisturbed(settings, 36)
        wait_for(lambda: take(loader, 12) and loader.stats()["picture_cache_mb"] > 40)


def picture_of(number):
    return number.to_bytes(2) * 8, StoredPicture(np.full((300, 1000, 3), number % 255 + 1, np.uint8), b"note")


def test_writers_that_are_killed_and_memory_that_is_given_back_spoil_no_reading():
    store, hits = PictureStore.create(1 << 30), 0
    for first in range(0, 3000, 100):
        if not (writer := os.fork()):
            its_store = PictureStore(list(map(os.dup, store.descriptors())))
            for number in range(first, first + 100):
                its_store.put(*picture_of(number), group=0, limit=1 << 30)
                its_store.shrink_to(3_000_000)
            os._exit(0)
        deadline = time.monotonic() + 0.02
        while time.monotonic() < deadline or not store.size():
            for number in range(first, first + 100):
                if hit := store.get(number.to_bytes(2) * 8):
                    assert hit.note == b"note" and hit.pixels.min() == hit.pixels.max() == number % 255 + 1
                    hits += 1
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)
    assert hits


def test_memory_that_is_given_back_during_a_read_makes_a_miss(monkeypatch):
    store, (key, picture), read = PictureStore.create(1 << 30), picture_of(1), os.preadv
    store.put(key, picture, group=0, limit=1 << 30)
    assert fingerprint(list(store.get(key))) == fingerprint(list(picture))
    monkeypatch.setattr(os, "preadv", lambda *arguments: store.shrink_to(0) or read(*arguments))
    assert store.get(key) is None


def test_pictures_that_nobody_reads_are_forgotten(monkeypatch):
    store, now = PictureStore.create(1 << 30), time.monotonic()
    for group in (0, 1):
        store.put(*picture_of(group), group=group, limit=1 << 30)
    monkeypatch.setattr(time, "monotonic", lambda: now + 100)
    store.get(picture_of(1)[0])
    store.forget_unused(50)
    assert [store.get(picture_of(group)[0]) is None for group in (0, 1)] == [True, False]


# Under a limit on memory


@pytest.fixture
def memory_cgroup():
    """A new one of 1 GB, below this process's own."""
    lines = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mount, own, file = ("memory", lines["memory"], "limit_in_bytes") if "memory" in lines else ("", lines[""], "max")
    folder = Path("/sys/fs/cgroup", mount, own.lstrip("/"), f"prefetchd-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / f"memory.{file}").write_text(str(10**9))
    except OSError as error:
        with suppress(OSError):
            folder.rmdir()
        pytest.skip(f"no memory cgroup can be made here: {error}")
    yield folder
    for pid in (folder / "cgroup.procs").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    wait_for(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


GROWING_TRAINER = """
import json, os, sys, time
open(sys.argv[2], "w").write(str(os.getpid()))
import prefetch
from prefetch.system.resources import available_memory
loader = prefetch.Loader(json.loads(sys.argv[1]))
for batch in loader.steps(2 * len(loader)):
    pass
size = loader.stats()["picture_cache_mb"]
without_cache = available_memory() + int(size * 1e6)
weights = b"1" * (without_cache - 40_000_000)  # in one call, which holds the interpreter's lock
print(json.dumps([size, without_cache / 1e6, loader.stats()["picture_cache_mb"], len(next(loader.steps(1)))]))
"""


@needs_root
@pytest.mark.slow
def test_it_takes_a_quarter_of_a_cgroups_memory_and_gives_it_all_back_to_a_growing_trainer(
    tmp_path, memory_cgroup, spawn
):
    (tmp_path / "a").mkdir()
    for number in range(100):
        smooth(number, (1280, 960)).save(tmp_path / f"a/{number}.jpg")
    settings = json.dumps(cached({"type": "folder", "path": str(tmp_path)}, "auto", workers=1))
    job = spawn(sys.executable, "-c", GROWING_TRAINER, settings, memory_cgroup / "cgroup.procs")
    assert job.wait() == 0
    size, free, size_afterwards, batch_size = json.loads(job.stdout.read())
    assert 100 < size < free / 4 and size_afterwards < 1 and batch_size == 4
