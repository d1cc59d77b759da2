"""A cache runs nobody's code, notices damage, and is its user's alone."""

import hashlib
import os
import pickle
import stat
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from prefetch import DataWarning, Loader
from prefetch.config.sections import Cache
from prefetch.ipc import serialize
from prefetch.workers.recorder import Recorder
from prefetch.workers.storage.cache import CacheFile
from tests.kit import RAW, config, epoch, picture, python_source, undisturbed, whole


@pytest.fixture
def cache(tmp_path):
    return {"path": str(tmp_path / "cache")}


def files_of(cache):
    return sorted(Path(cache["path"]).glob("*.cache"))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@dataclass
class MakesAFolder:
    path: str

    def __reduce__(self):
        return os.mkdir, (self.path,)


@dataclass
class Point:
    x: int


def opened(folder):
    return CacheFile(Cache(folder), "key", 1, Recorder())


def write_format_1(folder, value):
    record, offset = bytes(serialize.dump(value)), 192
    seal = hashlib.blake2b(repr((0, 0, None, offset, len(record))).encode(), digest_size=8).digest()
    (folder / "key.v1.cache").write_bytes(
        (bytes(64) + struct.pack("<QQ", offset, len(record))).ljust(offset, b"\0") + record + seal
    )


def test_no_pickle_in_a_cache_of_format_1_runs(tmp_path):
    write_format_1(tmp_path, MakesAFolder(str(tmp_path / "ran")))
    assert opened(tmp_path).get(0, 0, None) is None and not (tmp_path / "ran").exists()


def test_arrays_in_a_cache_of_format_1_hold_no_pointers(tmp_path):
    class Pointers:
        def __reduce__(self):
            return np.ndarray, ((1,), "O", bytes(8))

    write_format_1(tmp_path, Pointers())
    assert opened(tmp_path).get(0, 0, None) is None


def test_arrays_and_plain_values_in_a_cache_of_format_1_are_served(tmp_path):
    value = {"a": np.arange(6).reshape(2, 3).T, "b": np.float32(0.5), "c": [Path("x/y"), {1, 2}, b"z", None]}
    write_format_1(tmp_path, value)
    (served,) = opened(tmp_path).get(0, 0, None)
    assert repr(served) == repr(value)


@pytest.mark.slow
def test_tensors_in_a_cache_of_format_1_are_served(tmp_path):
    torch = pytest.importorskip("torch")
    write_format_1(tmp_path, torch.arange(3))
    assert torch.equal(opened(tmp_path).get(0, 0, None)[0], torch.arange(3))


def test_an_object_is_served_only_to_the_user_who_stored_it(tmp_path, monkeypatch):
    opened(tmp_path).put(0, 0, None, Point(3))
    opened(tmp_path).put(0, 3, None, MakesAFolder(str(tmp_path / "ran")))
    assert opened(tmp_path).get(0, 0, None) == (Point(3),)
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(tmp_path / "another user"))
    assert opened(tmp_path).get(0, 3, None) is None and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("transforms", [[], [{"type": "materialize"}]], ids=["decoded", "fixed"])
def test_pixels_are_served_without_pickle(shapes, cache, monkeypatch, transforms):
    settings = config(shapes | {"targets": ["boxes", "masks"]}, transforms=transforms, cache=cache)
    expected = undisturbed(settings, 2)
    monkeypatch.setattr(pickle, "loads", None)
    with Loader(settings) as loader:
        list(loader.steps(2))
        assert not loader.stats()["streams"]["train"]["cache_misses"]
    assert undisturbed(settings, 2) == expected


@pytest.mark.parametrize("kind", ["decoded", "encoded", "fixed", "results"])
def test_a_flipped_bit_anywhere_in_a_cache_changes_no_batch(tmp_path, cache, kind):
    for number in range(2):
        picture(tmp_path / f"images/{number}.bmp", 12 + number, 12)
    source = {"type": "folder", "path": str(tmp_path / "images")}
    stream = {"cache": cache | {"holds": "encoded" if kind == "encoded" else "decoded"}}
    stream |= {"transforms": [{"type": "materialize"}]} if kind == "fixed" else {}
    settings = config(python_source("Numbers", count=2, size=40) if kind == "results" else source, 2, **stream)
    expected = undisturbed(settings, 1)
    (file,) = files_of(cache)
    sound = file.read_bytes()
    for place in np.linspace(64, len(sound) - 1, 6, dtype=int):
        file.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
        assert undisturbed(settings, 1) == expected


def test_a_damaged_record_is_made_again_once(tmp_path, cache):
    pixels = picture(tmp_path / "images/a.png")
    settings = config({"type": "folder", "path": str(tmp_path / "images")}, 1, cache=cache, output=RAW)
    with Loader(settings) as loader:
        next(iter(loader))
    with files_of(cache)[0].open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(bytes(100))
    with Loader(settings) as loader:
        assert all(np.array_equal(batch.images[0], pixels) for batch in loader.steps(3))
        assert loader.stats()["streams"]["train"]["cache_misses"] == 1


@pytest.mark.parametrize("transforms", [[], [{"type": "materialize"}]], ids=["decoded", "fixed"])
def test_an_image_that_is_rewritten_with_the_same_size_and_time_is_made_again(tmp_path, cache, transforms):
    pixels = picture(path := tmp_path / "images/a.bmp")
    source, status = {"type": "folder", "path": str(path.parent)}, path.stat()
    whole(source, transforms=transforms, cache=cache)
    Image.fromarray(~pixels).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(whole(source, transforms=transforms, cache=cache, output=RAW).images[0], ~pixels)


@pytest.mark.parametrize("transforms", [[], [{"type": "materialize"}]], ids=["decoded", "fixed"])
@pytest.mark.parametrize("kind", ["npy", "npz"])
def test_an_array_file_that_is_rewritten_with_the_same_size_and_time_is_read_again(tmp_path, cache, kind, transforms):
    path = tmp_path / f"a.{kind}"
    for level in (1, 2):
        images = np.full((2, 6, 6, 3), level, np.uint8)
        np.save(path, images) if kind == "npy" else np.savez(path, images=images)
        os.utime(path, ns=(0, 10**18))
        batch = whole({"type": "npz", "path": str(path)}, transforms=transforms, cache=cache, output=RAW)
        assert np.array_equal(batch.images, images)


def test_a_read_only_cache_serves_what_it_has(photos, cache, monkeypatch):
    settings, real_open = config(photos, cache=cache), os.open
    expected = undisturbed(config(photos), 3)
    undisturbed(settings, 2)

    def read_only(path, flags, *more, **options):  # root could write whatever the mode
        if str(path).startswith(cache["path"]) and flags & (os.O_RDWR | os.O_WRONLY):
            raise OSError(30, "Read-only file system")
        return real_open(path, flags, *more, **options)

    monkeypatch.setattr(os, "open", read_only)
    with Loader(settings) as loader:
        list(loader.steps(2))
        figures = loader.stats()["streams"]["train"]
    assert figures["cache_hits"] and not figures["cache_misses"]
    with pytest.warns(DataWarning, match="takes no more samples: Read-only"):
        assert undisturbed(settings, 3) == expected


def test_the_cache_folder_may_begin_with_a_tilde(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PREFETCH_CACHE_DIR", "~/c")
    whole(photos)
    assert os.listdir(tmp_path) == ["home"] and list(tmp_path.glob("home/c/index/*.index"))


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "of an earlier release"])
def test_our_folders_and_files_are_the_users_alone(photos, tmp_path, monkeypatch, is_old):
    packed = pytest.importorskip("tests.packed")
    source = packed.shards(tmp_path, packed.listed(photos["path"]), 21, "tgz")
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(tmp_path / "ours/home"))
    for name in ("home/index/a.v1.index", "home/unpacked/a.tgz", "cache/a.v1.cache") if is_old else ():
        (file := tmp_path / "ours" / name).parent.mkdir(parents=True)
        file.touch()
        file.chmod(0o644)
    epoch(config(source, cache={"path": str(tmp_path / "ours/cache")}))
    modes = {(path.is_dir(), mode(path)) for path in tmp_path.glob("ours/**/*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_folder_that_also_holds_the_users_files_keeps_its_mode(photos, cache):
    (folder := Path(cache["path"])).mkdir()
    (folder / "notes.txt").touch()
    folder.chmod(0o755)
    before = mode(folder / "notes.txt")
    whole(photos, cache=cache)
    assert (mode(folder), mode(folder / "notes.txt"), mode(files_of(cache)[0])) == (0o755, before, 0o600)
