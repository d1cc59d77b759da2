"""HDF5, NumPy, MNIST and CIFAR files."""

import gc
import gzip
import io
import os
import pickle
import tarfile

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

from prefetch import ConfigError, DataWarning, Loader, SampleError
from tests.kit import RAW, config, epoch, noise, npz, take, undisturbed, whole, worker_pids

IMAGES, LABELS = noise(24, 10, 12, 3), np.arange(24) % 3 * 2 + 1


def hdf5(folder, images=IMAGES, labels=LABELS, name="a", **storage):
    with h5py.File(folder / f"{name}.h5", "w") as file:
        file.create_dataset("set/x", data=images, **storage)
        file["y"] = labels
    return {"type": "hdf5", "path": str(folder / f"{name}.h5"), "images": "set/x", "labels": "y"}


def encoded(images):
    rows = np.empty(len(images), h5py.vlen_dtype(np.uint8))
    for row, image in enumerate(images):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        rows[row] = np.frombuffer(file.getvalue(), np.uint8)
    return rows


@pytest.mark.parametrize(
    ("images", "storage", "settings"),
    [
        pytest.param(IMAGES, {}, {}, id="contiguous"),
        pytest.param(IMAGES, {"chunks": (5, 4, 4, 1)}, {}, id="chunked"),
        pytest.param(IMAGES, {"chunks": (1, 10, 12, 3), "compression": "gzip"}, {}, id="compressed"),
        pytest.param(encoded(IMAGES), {}, {}, id="encoded"),
        pytest.param(IMAGES.transpose(0, 3, 1, 2), {}, {}, id="NCHW"),
        pytest.param(IMAGES[..., ::-1], {}, {"channels": "BGR"}, id="BGR"),
        pytest.param((IMAGES.astype(int) * 256 + 9).astype(">u2"), {}, {}, id="big-endian"),
        pytest.param(IMAGES / 255, {}, {"value_range": [0, 1]}, id="floats"),
    ],
)
def test_hdf5_is_read_however_it_is_stored(tmp_path, images, storage, settings):
    batch = whole(hdf5(tmp_path, images, **storage) | settings, order={"type": "shuffle"}, tail="short", output=RAW)
    assert (batch.images == IMAGES[batch.indices]).all() and (batch.labels == LABELS[batch.indices]).all()


@pytest.mark.parametrize(
    "labels", [LABELS[:, None], LABELS[None], LABELS.astype(">f4")], ids=["column", "row", "float"]
)
def test_labels_arrive_as_stored_in_any_shape(tmp_path, labels):
    batch = whole(hdf5(tmp_path, labels=labels))
    assert (batch.labels.tolist(), batch.labels.dtype) == (LABELS.tolist(), np.int64)


@pytest.mark.parametrize(
    ("arrays", "settings", "message"),
    [
        ({}, {"images": "set/xs"}, "Did you mean set/x"),
        ({"images": noise(24, 3, 8, 3)}, {}, "Set layout"),
        ({"images": IMAGES / 255}, {"value_range": [1, 0]}, "black the lower"),
        ({"labels": LABELS / 2}, {}, "holds fractions"),
        ({"labels": LABELS[:5]}, {}, "there are 24 images"),
    ],
    ids=range(5),
)
def test_an_unclear_array_says_which_key_to_set(tmp_path, arrays, settings, message):
    with pytest.raises(ConfigError, match=message):
        whole(hdf5(tmp_path, **arrays) | settings)


@pytest.mark.parametrize(
    ("relabel", "expected", "classes"), [("none", 5, 6), ("from_zero", 4, 5), ("contiguous", 2, 3)]
)
def test_one_map_of_labels_serves_all_streams(tmp_path, relabel, expected, classes):
    options = {"relabel": relabel, "one_hot": True}
    settings = config(hdf5(tmp_path) | options)
    settings["streams"]["val"] = {"source": hdf5(tmp_path, IMAGES[:1], [5], "val") | options, "batch_size": 1}
    with Loader(settings, "val") as loader:
        (batch,) = loader
        assert (len(loader.classes), loader.image_shape) == (classes, (3, 10, 12))
    assert batch.labels.tolist() == [expected] and (batch.extras["one_hot"] == np.eye(classes)[[expected]]).all()


def test_many_images_in_a_compressed_chunk_give_a_warning_with_the_remedy(tmp_path):
    with pytest.warns(DataWarning, match=r"16 images a chunk.*chunks=\(1, 10, 12, 3\)"):
        whole(hdf5(tmp_path, chunks=(16, 10, 12, 3), compression="gzip"))


@pytest.mark.slow
def test_several_workers_equal_a_serial_read_even_of_a_locked_file(tmp_path):
    source = hdf5(tmp_path, chunks=(2, 10, 12, 3), compression="gzip")
    settings = config(source, 5, workers=3, order={"type": "shuffle"}, tail="wrap")
    expected = undisturbed(settings, 40)
    with h5py.File(source["path"], "r"), Loader(settings) as loader:
        assert take(loader, 40) == expected


@pytest.mark.slow
def test_a_file_larger_than_memory_is_not_copied(tmp_path):
    count = 2 * psutil.virtual_memory().total // (256 * 256 * 3)
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        file.create_dataset("images", (count, 256, 256, 3), np.uint8)[-1] = 1
    with Loader(config({"type": "hdf5", "path": str(tmp_path / "sparse.h5")}, 1, workers=1)) as loader:
        loader.load_state_dict(loader.state_dict() | {"step": count - 1})
        assert (next(iter(loader)).images == 1).all()
        assert worker_pids(loader) and loader.stats()["workers"][0]["private_mb"] < 100


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_is_rewritten_while_in_use_is_an_error_and_never_zeros(tmp_path, workers):
    source = hdf5(tmp_path)
    with Loader(config(source, workers=workers, output=RAW)) as loader, pytest.raises(SampleError, match="has changed"):
        for batch in loader.steps(100):
            assert (batch.images == IMAGES[batch.indices]).all()
            os.truncate(source["path"], 0)


def test_a_virtual_dataset_without_its_source_is_an_error_and_never_zeros(tmp_path):
    layout = h5py.VirtualLayout(IMAGES.shape, np.uint8)
    layout[:] = h5py.VirtualSource("gone.h5", "images", IMAGES.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("images", layout)
    with pytest.raises(ConfigError, match=r"gone\.h5, which is missing"):
        whole({"type": "hdf5", "path": str(tmp_path / "a.h5")})


def test_real_hdf5_and_npz_files_are_read(data):
    path = data / "arrays/train_catvnoncat.h5"
    batch = whole({"type": "hdf5", "path": str(path), "images": "train_set_x", "labels": "train_set_y"}, output=RAW)
    with h5py.File(path) as file:
        assert (batch.images == file["train_set_x"]).all() and (batch.labels == file["train_set_y"]).all()
    path = data / "arrays/breastmnist.npz"
    batch = whole({"type": "npz", "path": str(path), "images": "val_images", "labels": "val_labels"}, output=RAW)
    with np.load(path) as file:
        assert (batch.images == file["val_images"][..., None]).all() and (batch.labels == file["val_labels"].T).all()


def test_npy_files_are_read_and_pickled_arrays_are_not(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    np.save(tmp_path / "y.npy", LABELS)
    batch = whole({"type": "npz", "path": str(tmp_path / "x.npy"), "labels": "y.npy"}, output=RAW)
    assert (batch.images == IMAGES).all() and (batch.labels == LABELS).all()
    with pytest.raises(ConfigError, match="cannot be used"):
        whole(npz(tmp_path, IMAGES.astype(object)))


def test_mnist_is_read_gzipped_or_not(data, tmp_path):
    zipped = {kind: next((data / "arrays").glob(f"t10k-{kind}*")) for kind in ("images", "labels")}
    for kind, file in zipped.items():
        (tmp_path / kind).write_bytes(gzip.decompress(file.read_bytes()))
    expected = np.frombuffer((tmp_path / "images").read_bytes(), np.uint8, 1000 * 784, 16).reshape(-1, 1, 28, 28)
    for files in (zipped, {kind: tmp_path / kind for kind in zipped}):
        with Loader(config({"type": "mnist", **files}, 1000, output={"channels": "gray"})) as loader:
            batch = next(iter(loader))
            assert (len(loader), loader.image_shape, loader.classes) == (10, (1, 28, 28), list(range(10)))
        assert (batch.images == expected).all() and batch.labels[:5].tolist() == [7, 2, 1, 0, 4]
    with pytest.raises(ConfigError, match="swapped"):
        whole({"type": "mnist", "images": str(zipped["labels"])})


PLANES = noise(6, 3072)
FINE, COARSE = [3, 1, 0, 2, 1, 3], [1, 0, 0, 1, 0, 1]
CIFARS = {
    "10 python": {
        "data_batch_1": pickle.dumps({b"data": PLANES[:4], b"labels": FINE[:4]}, 2),
        "data_batch_2": pickle.dumps({b"data": PLANES[4:], b"labels": FINE[4:]}, 2),
        "batches.meta": pickle.dumps({b"label_names": [b"a", b"b", b"c", b"d"]}, 2),
    },
    "10 binary": {"data_batch_1.bin": np.uint8(np.c_[FINE, PLANES]).tobytes(), "batches.meta.txt": b"a\nb\nc\nd\n\n"},
    "100 python": {
        "train": pickle.dumps({"data": PLANES, "fine_labels": FINE, "coarse_labels": COARSE}),
        "meta": pickle.dumps({"fine_label_names": list("abcd"), "coarse_label_names": list("xy")}),
    },
    "100 binary": {
        "train.bin": np.uint8(np.c_[COARSE, FINE, PLANES]).tobytes(),
        "fine_label_names.txt": b"a\nb\nc\nd\n",
    },
}


@pytest.mark.parametrize("form", CIFARS)
def test_cifar_is_read_unpacked_or_as_its_archive(tmp_path, form):
    (folder := tmp_path / "cifar-batches").mkdir()
    for name, content in CIFARS[form].items():
        (folder / name).write_bytes(content)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for path in (folder, tmp_path, tmp_path / "cifar.tar.gz"):
        with Loader(config({"type": "cifar", "path": str(path)}, 6)) as loader:
            (batch,) = loader
            assert (loader.classes, batch.labels.tolist()) == (list("abcd"), FINE)
        assert (batch.images.reshape(6, -1) == PLANES).all()
    if "100" in form:
        assert epoch(config({"type": "cifar", "path": str(folder), "coarse": True}, 6))[0].labels.tolist() == COARSE


def test_a_cifar_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": Trap()}))
    with pytest.raises(ConfigError, match=r"asks to run posix.mkdir"):
        whole({"type": "cifar", "path": str(tmp_path)})
    assert not (tmp_path / "ran").exists()


def spoilt_part(folder, how):
    """Makes `whole.h5`, whose images lie in another file, and spoils that."""
    part = folder / "part.h5"
    hdf5(folder, name="part")
    with h5py.File(folder / "whole.h5", "w") as file:
        if how.startswith("virtual"):
            layout = h5py.VirtualLayout(IMAGES.shape, np.uint8)
            source = h5py.VirtualSource("part.h5", "set/x", IMAGES.shape)
            layout[:] = source[:24] if "rows" in how else source
            file.create_virtual_dataset("images", layout)
        elif how.startswith("link"):
            file["images"] = h5py.ExternalLink("part.h5", "set/x")
        else:
            part.unlink()
            file.create_dataset("images", data=IMAGES, external=[(str(part), 0, IMAGES.nbytes)])
    source = {"type": "hdf5", "path": str(folder / "whole.h5")}
    assert np.array_equal(whole(source, output=RAW).images, IMAGES)
    gc.collect()  # closes the files
    if how.endswith("missing"):
        part.unlink()
    elif how.endswith("cut"):
        os.truncate(part, IMAGES.nbytes // 2)
    elif how.endswith("renamed"):
        with h5py.File(part, "r+") as file:
            file.move("set/x", "set/z")
    else:
        hdf5(folder, IMAGES[:10], name="part")
    return source


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        *("virtual missing", "virtual cut", "virtual renamed", "virtual shorter", "virtual rows shorter"),
        *("link missing", "link cut", "raw missing", "raw cut"),
    ],
)
def test_an_hdf5_part_that_is_missing_or_cut_short_is_an_error(tmp_path, how):
    source = spoilt_part(tmp_path, how)
    with pytest.raises(ConfigError, match=r"part\.h5"):
        whole(source)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["Blosc", "Zstd"])
def test_hdf5_filters_are_loaded_in_the_workers(tmp_path, codec):
    source = hdf5(tmp_path, IMAGES // 64, chunks=(1, 10, 12, 3), **getattr(pytest.importorskip("hdf5plugin"), codec)())
    assert np.array_equal(whole(source, workers=1, output=RAW).images, IMAGES // 64)


def test_the_trainer_may_have_the_hdf5_file_open_too(tmp_path):
    source = hdf5(tmp_path, chunks=(1, 10, 12, 3))
    with h5py.File(source["path"]), Loader(config(source, 24, output=RAW)) as loader, h5py.File(source["path"]):
        assert np.array_equal(next(iter(loader)).images, IMAGES)


def test_an_idx_file_is_not_inflated_beyond_what_it_declares(tmp_path):
    header = gzip.compress(np.array([0x803, 1, 28, 28], ">u4").tobytes())
    (tmp_path / "bomb.gz").write_bytes(header + gzip.compress(bytes(1 << 20)) * 5000)
    with pytest.raises(ConfigError, match=r"declares \[1, 28, 28\].*holds more"):
        whole({"type": "mnist", "images": str(tmp_path / "bomb.gz")})
