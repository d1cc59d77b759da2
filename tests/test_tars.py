"""The `tar` source, and the unpacking of packs."""

import io
import json
import os
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

from prefetch import ConfigError, DataWarning, Loader, SampleError
from prefetch.ipc.connection import running_daemons
from tests.kit import RAW, cli, config, epoch, fingerprint, said, wait_for, whole
from tests.packed import listed, parquet, shards, tar

STREAM = {"order": {"type": "shuffle"}, "transforms": [{"type": "random_resized_crop", "size": 32}]}


@pytest.fixture
def rows(photos):
    return listed(photos["path"])


def unpacked():
    return [file for file in Path(os.environ["PREFETCH_CACHE_DIR"]).glob("unpacked/*") if file.suffix != ".crc"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tar", "tgz", "classes", "classes:bz2", "classes:xz"])
def test_tars_give_the_batches_of_the_folder(photos, rows, tmp_path, form):
    if "classes" in form:
        members = [(f"./train/{name}", data) for name, _, data in reversed(rows)]
        source = tar(tmp_path / "a.tar", [*members, ("./train/a/._00.jpg", "junk")], form.replace("classes", "w"))
    else:
        source = shards(tmp_path, rows, 5, form)
    assert fingerprint(epoch(config(source, **STREAM))) == fingerprint(epoch(config(photos, **STREAM)))
    assert bool(unpacked()) == (form not in ("tar", "classes"))


def test_the_public_shards(data):
    with tarfile.open(data / "tars/sample.tgz") as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    batch = whole({"type": "tar", "path": str(data / "tars/sample.tgz")}, output=RAW)
    assert batch.labels.tolist() == [int(members[name.replace("png", "cls")]) for name in batch.names]
    assert np.array_equal(batch.images[3], Image.open(io.BytesIO(members[batch.names[3]])).convert("RGB"))
    assert len(batch) == len(members) // 2 and len(whole({"type": "tar", "path": str(data / "tars/image*")})) == 4


@pytest.mark.slow
def test_what_webdataset_writes(rows, photos, tmp_path):
    with pytest.importorskip("webdataset").ShardWriter(str(tmp_path / "%03d.tar"), maxcount=8, verbose=0) as writer:
        for number, (name, _, data) in enumerate(rows):
            fields = {"jpg": data, "cls": number // 7, "txt": f"é {number}", "json": {"size": {"mb": number / 2}}}
            writer.write({"__key__": name[:-4], "seg.png": np.zeros((4, 4), np.uint8), **fields})
    source = {"type": "tar", "path": str(tmp_path), "extras": ["txt", "json.size.mb"]}
    with pytest.raises(ConfigError, match=r"several images\. Set image to one of jpg, seg\.png"):
        whole(source)
    batch, expected = whole(source | {"image": "jpg"}), whole(photos)
    assert fingerprint([batch.images, batch.labels]) == fingerprint([expected.images, expected.labels])
    assert batch.extras["txt"][3] == "é 3" and batch.extras["json.size.mb"][3] == 1.5


def test_a_label_may_be_a_key_of_the_json(rows, tmp_path):
    members = [
        one for name, label, data in rows for one in ((name, data), (name[:-3] + "json", json.dumps({"k": label})))
    ]
    source = tar(tmp_path / "a.tar", members)
    assert whole(source).labels is None and whole(source | {"label": "json.k"}).labels.tolist() == [
        n // 7 for n in range(21)
    ]
    with pytest.raises(ConfigError, match=r"a/00\.jpg has no json\.kind"):
        whole(source | {"label": "json.kind"})


@pytest.mark.parametrize("suffix", ["tar", "tgz"])
def test_a_tar_that_is_cut_short_anywhere_is_refused(rows, tmp_path, suffix):
    source, file = shards(tmp_path, rows, 99, suffix), tmp_path / f"part-000.{suffix}"
    content = file.read_bytes()
    with tarfile.open(file) as archive:
        between = archive.getmembers()[2].offset
    for size in (0, 100, 700, between, between + 100, len(content) // 2):
        file.write_bytes(content[:size])
        with pytest.raises((ConfigError, SampleError), match="cut short"):
            whole(source)


def test_tars_that_were_joined_or_damaged_are_refused(rows, tmp_path):
    source, file = shards(tmp_path, rows, 99), tmp_path / "part-000.tar"
    content = file.read_bytes()
    for spoilt, message in ((content * 2, "joined with cat"), (content.replace(b"b/08.cls", b"b/09.cls"), "damaged")):
        file.write_bytes(spoilt)
        with pytest.raises(ConfigError, match=message):
            whole(source)
    with pytest.raises(ConfigError, match=r"no file .*part-001\.tar"):
        whole(source | {"path": str(tmp_path / "part-{000..001}.tar")})


def test_no_path_that_a_member_names_is_written_to(rows, tmp_path):
    source = tar(
        tmp_path / "in/a.tgz",
        {"../out.jpg": rows[0][2], f"{tmp_path}/abs.jpg": rows[1][2], "../out.cls": "1", f"{tmp_path}/abs.cls": "0"},
        "w:gz",
    )
    assert (
        len(whole(source)) == 2 and [path.name for path in tmp_path.rglob("*.*")] == ["a.tgz"] and len(unpacked()) == 1
    )


def test_hard_links_are_read_and_symbolic_ones_said(rows, tmp_path):
    source = tar(tmp_path / "a.tar", {"a.jpg": rows[0][2]})
    with tarfile.open(tmp_path / "a.tar", "a") as archive:
        for name, kind in (("b.jpg", tarfile.LNKTYPE), ("c.jpg", tarfile.SYMTYPE)):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, "a.jpg"
            archive.addfile(info)
    batch = said(config(source), r"symbolic links.*c\.jpg")
    assert batch.names == ["a.jpg", "b.jpg"] and np.array_equal(*batch.images)


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_a_bad_image_is_named_and_substituted(rows, tmp_path, form):
    rows[4] = (*rows[4][:2], b"no image")
    source = shards(tmp_path, rows, 5) if form == "tar" else parquet(tmp_path / "a.parquet", rows, 5)
    with pytest.raises(SampleError, match=rf"\.{form}: a/04\.jpg: it is empty"):
        whole(source)
    with pytest.warns(DataWarning, match=r"a/04\.jpg"):
        assert np.flatnonzero(
            epoch(config(source, 21, on_error="substitute", tail="drop"))[0].substituted
        ).tolist() == [4]


@pytest.mark.parametrize("how", ["rewritten", "deleted"])
def test_a_tar_that_changes_during_a_run_is_an_error_and_never_substituted(rows, tmp_path, how):
    loader = Loader(config(shards(tmp_path, rows, 99), on_error="substitute", tail="drop"))
    shards(tmp_path, rows[::-1], 99) if how == "rewritten" else (tmp_path / "part-000.tar").unlink()
    with pytest.raises(SampleError, match="has changed while in use"):
        list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tgz", "parquet"])
def test_a_window_keeps_the_unpacked_files_within_their_budget(rows, tmp_path, monkeypatch, form):
    rows = [(f"{copy}{name}", label, data) for copy in range(8) for name, label, data in rows]
    source = shards(tmp_path, rows, 7, form) if form == "tgz" else parquet(tmp_path / "a.parquet", rows, 7)
    monkeypatch.setenv("PREFETCH_UNPACK_GB", "0.0003")
    with pytest.raises(ConfigError, match=r"PREFETCH_UNPACK_GB allows 0\.0003.*window"):
        epoch(config(source, **STREAM))
    with Loader(config(source, 7, workers=2, **STREAM | {"order": {"type": "shuffle", "window": 2}})) as loader:
        seen = [index for batch in loader for index in batch.indices.tolist()]
    wait_for(lambda: not running_daemons())  # whose workers would go on unpacking and deleting
    assert sorted(seen) == list(range(168)) and all(len(set(packs)) == 2 for packs in np.reshape(seen, (-1, 14)) // 7)
    assert 0 < sum(file.stat().st_size for file in unpacked() if file.suffix == f".{form}") <= 300_000


def test_a_tar_that_inflates_past_the_budget_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFETCH_UNPACK_GB", "0.001")
    with pytest.raises(SampleError, match="Raise PREFETCH_UNPACK_GB"):
        whole(tar(tmp_path / "a.tgz", {"a.jpg": bytes(2_000_000)}, "w:gz"))
    assert not unpacked()


@pytest.mark.slow
def test_each_pack_is_unpacked_once_and_again_if_it_is_deleted(rows, tmp_path):
    loader = Loader(config(parquet(tmp_path / "a.parquet", rows, 5), 21, workers=2))
    first, made = fingerprint(next(iter(loader)).images), {file: file.stat().st_ino for file in unpacked()}
    assert (
        len(list(loader.steps(5))) == 5 and {file: file.stat().st_ino for file in unpacked()} == made and len(made) == 5
    )
    for file in made:
        file.unlink()
    assert {fingerprint(batch.images) for batch in loader.steps(12)} == {first}


@pytest.mark.parametrize("form", ["tar", "table"])
def test_init_recognises_shards(rows, tmp_path, form):
    for split, own in {"train": rows, "val": rows[:6]}.items():
        shards(tmp_path / split, own, 5) if form == "tar" else parquet(
            tmp_path / f"data/{split}-0-of-1.parquet", own, 5
        )
    settings = yaml.safe_load(cli("init", tmp_path).out)
    assert [len(whole(stream["source"])) for stream in settings["streams"].values()] == [21, 6]


def test_image_names_a_whole_suffix_and_samples_without_it_are_said(rows, tmp_path):
    members = {f"{n}.{suffix}": rows[n][2] for n in range(3) for suffix in ("jpg", "mask.jpg")}
    for suffix in ("jpg", "mask.jpg"):
        assert whole(tar(tmp_path / "a.tar", members) | {"image": suffix}).names == [f"{n}.{suffix}" for n in range(3)]
    source = tar(tmp_path / "b.tar", members | {"3.jpeg": rows[3][2]}) | {"image": "jpg"}
    assert len(said(config(source), r"belong to no image.*1 \(first: \S*\s*3\.jpeg")) == 3


def test_a_stray_note_leaves_a_tar_its_classes(photos, rows, tmp_path):
    source = tar(tmp_path / "a.tar", {name: data for name, _, data in rows} | {"a/00.txt": "blurred"})
    assert fingerprint(whole(source)) == fingerprint(whole(photos))


def test_a_pack_that_is_edited_within_its_size_and_time_is_unpacked_again(tmp_path):
    def pixels_and_labels(levels):
        files = [cv2.imencode(".bmp", np.full((2, 2, 3), level, np.uint8))[1].tobytes() for level in levels]
        pq.write_table(pa.table({"image": files, "label": levels}), file := tmp_path / "a.parquet", compression="none")
        os.utime(file, ns=(1, 1))
        batch = whole({"type": "table", "path": str(file), "label": "label"}, output=RAW)
        return batch.images[:, 0, 0, 0].tolist(), batch.labels.tolist()

    for levels in ([1, 2, 3], [3, 2, 1]):
        assert pixels_and_labels(levels) == (levels, levels)
