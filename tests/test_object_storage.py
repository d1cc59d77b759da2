"""URLs, against MinIO and a web server on loopback."""

import itertools
import json
import os
import re
import shutil
import socket
import statistics
import sys
from pathlib import Path

import h5py
import pytest
import tifffile

from prefetch import ConfigError, DataWarning, Loader, PrefetchError, SampleError
from prefetch.system import object_storage as client
from prefetch.system import retries, web
from tests.kit import (
    PREFETCHD,
    cli,
    config,
    epoch,
    fingerprint,
    free_port,
    noise,
    npz,
    picture,
    saved,
    take,
    undisturbed,
    wait_for,
    whole,
    write,
)
from tests.object_server import KEY, MINIO, SECRET, object_storage
from tests.packed import listed, parquet, shards
from tests.test_exports import xml
from tests.test_saved_index import YOLO, without_a_scan

SHUFFLED = {"order": {"type": "shuffle"}, "transforms": [{"type": "random_resized_crop", "size": 32}]}
KINDS = ["folder", "maps", "list", "csv", "coco", "voc", "yolo", "tar", "tgz", "parquet", "hdf5", "npz"]

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def home(photos, mapped, shapes, tmp_path_factory):
    """A folder with a dataset of each kind, and their sources."""
    folder, rows = tmp_path_factory.mktemp("home"), listed(photos["path"])
    for name, origin in {
        "photos": photos["path"],
        "masks": mapped["maps"]["mask"]["path"],
        "coco": shapes["images"],
    }.items():
        shutil.copytree(origin, folder / name)
    shutil.copy(shapes["annotations"], folder / "coco.json")
    lines = "".join(f"photos/{name},{label}\n" for name, label, _ in rows)
    write(
        folder,
        {
            "list.txt": lines,
            "a.csv": f"image,label\n{lines}",
            "voc/a b+é.jpg": None,
            "voc/a b+é.xml": xml([1, 9, 60, 70]),
        },
    )
    with h5py.File(folder / "a.h5", "w") as file:
        file["images"] = noise(9, 8, 8, 3)
    in_folder = {"type": "folder", "path": f"{folder}/photos"}
    return folder, {
        "folder": in_folder,
        "maps": in_folder | {"maps": {"mask": {"path": f"{folder}/masks"}}},
        "list": {"type": "list", "path": f"{folder}/list.txt"},
        "csv": {"type": "table", "path": f"{folder}/a.csv", "label": "label"},
        "coco": {"type": "coco", "images": f"{folder}/coco", "annotations": f"{folder}/coco.json"},
        "voc": {"type": "voc", "path": f"{folder}/voc"},
        "yolo": {"type": "yolo", "path": write(folder / "yolo", YOLO)},
        "tar": shards(folder / "tars", rows, 5),
        "tgz": shards(folder / "tgz", rows, 5, "tgz"),
        "parquet": parquet(folder / "tables/a.parquet", rows, 5),
        "hdf5": {"type": "hdf5", "path": f"{folder}/a.h5"},
        "npz": npz(folder, noise(9, 8, 8, 3)),
    }


def moved(home, kind, url):
    return json.loads(json.dumps(home[1][kind]).replace(str(home[0]), url))


@pytest.fixture(scope="module")
def server(home, tmp_path_factory):
    pytest.importorskip("s3fs")
    if not MINIO:
        pytest.skip("needs MinIO's server, `minio`, on the path")
    with object_storage(tmp_path_factory.mktemp("minio") / "disk") as storage:
        storage.upload(home[0], "home")
        yield storage


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    client._client.cache_clear()
    server.proxy.latency, server.proxy.fault, server.proxy.requests = 0, lambda line: None, []
    return server


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_source_gives_the_same_from_s3_and_resumes_a_local_checkpoint(s3, home, kind):
    local, far = (
        config(source, 4, tail="wrap", **SHUFFLED) for source in (home[1][kind], moved(home, kind, "s3://data/home"))
    )
    s3.proxy.latency, here = 0.003, Loader(local)
    first, state, rest = take(here, 3), here.state_dict(), take(here, 5)
    assert undisturbed(far, 3) == first
    with Loader(far | {"runtime": {"workers": 1}}) as loader:
        loader.load_state_dict(state)
        assert take(loader, 5) == rest and SECRET not in str(loader.stats())


@slow
@pytest.mark.parametrize(("kind", "window"), [("folder", None), ("tar", None), ("tar", 2), ("parquet", 2)])
def test_503s_and_cut_connections_are_retried_and_never_substituted(s3, home, kind, window):
    tries = {}

    def fault(line):
        return next(
            tries.setdefault(
                line.partition("?X-Amz")[0], itertools.cycle(["busy", None, None, "cut", None, None, None])
            )
        )

    s3.proxy.fault, stream = (
        fault,
        SHUFFLED | {"order": {"type": "shuffle", "window": window}, "on_error": "substitute"},
    )
    with Loader(config(moved(home, kind, "s3://data/home"), workers=2, **stream)) as loader:
        assert take(loader, 10) == undisturbed(config(home[1][kind], **stream), 10)


@slow
def test_a_tiffs_tiles_are_read_from_s3(s3, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels := noise(2048, 2048, 3), tile=(256, 256))
    source = {"type": "folder", "path": s3.upload(str(tmp_path), "large"), "tiles": {"size": 200}}
    with Loader(config(source, 1, output={"dtype": "uint8", "layout": "HWC"})) as loader:
        assert (next(iter(loader)).images[0] == pixels[:200, :200]).all()


@slow
@pytest.mark.parametrize("are_refused", [False, True])
def test_samples_are_read_by_signed_urls_unless_the_server_refuses_those(s3, home, are_refused):
    loader = Loader(config(moved(home, "tar", "s3://data/home"), **SHUFFLED))
    s3.proxy.requests.clear()
    s3.proxy.fault = lambda line: "busy" if are_refused and "X-Amz-Signature" in line else None
    assert take(loader, 60) == undisturbed(config(home[1]["tar"], **SHUFFLED), 60)
    signed = statistics.mean("X-Amz-Signature" in line for line in s3.proxy.requests)
    assert signed < 0.3 if are_refused else signed == 1


@slow
def test_storage_that_stays_away_is_an_error_and_a_missing_object_a_bad_sample(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 1)
    url = s3.upload(write(tmp_path, {"list.txt": "a.jpg\nb.jpg", "a.jpg": None}), "gaps")
    settings = config({"type": "list", "path": f"{url}/list.txt"}, 2, on_error="substitute", tail="drop")
    with pytest.warns(DataWarning, match=r"s3://data/gaps/b\.jpg"):
        assert epoch(settings)[0].substituted.tolist() == [False, True]
    loader, s3.proxy.fault = Loader(settings), lambda line: "busy"
    with pytest.raises(SampleError, match=r"a\.jpg.*storage fails"):
        list(loader)


@slow
def test_a_listing_has_all_its_pages(s3):
    s3.client.pipe({f"data/many/{number:04}.jpg": b"" for number in range(1100)}, batch_size=16)
    assert len(Loader(config({"type": "folder", "path": "s3://data/many"}, 1))) == 1100
    assert any("continuation-token" in line for line in s3.proxy.requests)


@slow
@pytest.mark.parametrize("how", ["rewritten", "deleted"])
@pytest.mark.parametrize(
    ("kind", "file"), [("list", "photos/c/20.jpg"), ("tar", "tars/part-003.tar"), ("parquet", "tables/a.parquet")]
)
def test_an_object_that_changes_during_a_run_is_an_error(s3, home, kind, file, how):
    url = s3.upload(home[0], f"{kind}-{how}")
    loader = Loader(config(moved(home, kind, url), 21, on_error="substitute", **SHUFFLED))
    content = (home[0] / file).read_bytes()
    s3.client.pipe(f"{url}/{file}", content[:-1] + b"x") if how == "rewritten" else s3.client.rm_file(f"{url}/{file}")
    with pytest.raises(SampleError, match=f"{file} has changed while in use"):
        list(loader)


@slow
@pytest.mark.parametrize("kind", ["folder", "list", "tar", "hdf5"])
@pytest.mark.parametrize("secret", ["not-the-secret", None])
def test_wrong_or_missing_credentials_are_named_at_once_and_never_shown(s3, home, monkeypatch, kind, secret):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret or "")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY if secret else "")
    with pytest.raises(ConfigError, match="credentials are missing or wrong") as caught:
        Loader(config(moved(home, kind, "s3://data/home"), workers=1))
    logs = [file.read_text() for file in Path(os.environ["PREFETCH_RUNTIME_DIR"]).glob("*.log")]
    assert len(s3.proxy.requests) <= 8 and not any(
        word in str([caught.value, logs]) for word in (KEY, "not-the-secret")
    )


@slow
@pytest.mark.parametrize("holds", ["encoded", "decoded"])
@pytest.mark.parametrize("kind", ["maps", "tar"])
def test_with_a_cache_only_the_first_epoch_uses_the_network(s3, home, tmp_path, kind, holds):
    stream = SHUFFLED | {
        "batch_size": 7,
        "transforms": [{"type": "random_resized_crop", "size": 8, "interpolation": "antialias"}],
    }
    s3.proxy.latency = 0.005
    loader = Loader(
        config(moved(home, kind, "s3://data/home"), cache={"path": str(tmp_path), "holds": holds}, **stream)
    )
    first = take(loader, 3 if holds == "encoded" else 30)
    s3.proxy.requests.clear()
    assert first + take(loader, 6) == undisturbed(config(home[1][kind], **stream), len(first) + 6)
    assert not s3.proxy.requests


@slow
def test_a_changed_object_is_seen_by_the_next_run_and_its_cache(s3, tmp_path):
    source = {
        "type": "list",
        "path": s3.upload(write(tmp_path / "a", {"l.txt": "a.png", "a.png": None}), "next") + "/l.txt",
    }
    assert whole(source, cache={"path": str(tmp_path / "cache")}).sizes.tolist() == [[80, 100]]
    picture(tmp_path / "a/a.png", 7, 5)
    s3.upload(tmp_path / "a", "next")
    assert whole(source, cache={"path": str(tmp_path / "cache")}).sizes.tolist() == [[5, 7]]


@slow
def test_a_window_reads_each_tar_whole_and_an_index_beside_them_spares_the_scan(s3, home, tmp_path, monkeypatch):
    source = {"type": "tar", "path": s3.upload(home[0] / "tars", "indexed") + "/*.tar"}
    assert "s3://data/indexed/.prefetchd/" in cli("index", saved(config(source), tmp_path), "--beside-data").out
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(tmp_path / "another machine"))
    assert without_a_scan(source) == fingerprint(whole(home[1]["tar"]))
    s3.proxy.requests.clear()
    assert len(epoch(config(source, 3, order={"type": "shuffle", "window": 2}))) == 7
    assert sorted(re.findall(r"part-\d+", str(s3.proxy.requests))) == [f"part-00{n}" for n in range(5)]


@slow
def test_a_remote_worker_reads_object_storage_too(s3, home, spawn, tmp_path):
    assert cli("keys", tmp_path / "keys").code == 0
    remote = {"listen": f"127.0.0.1:{free_port()}", "keys": str(tmp_path / "keys")}
    with Loader(
        config(moved(home, "tar", "s3://data/home"), workers=1, runtime={"remote": remote}, **SHUFFLED)
    ) as loader:
        spawn(*PREFETCHD, "worker", remote["listen"], "--keys", remote["keys"], "--workers", 1)
        seen = []
        wait_for(
            lambda: seen.extend(take(loader, 1)) or any(w["shards"] > 2 for w in loader.stats()["workers"][1:]), 60
        )
    assert seen == undisturbed(config(home[1]["tar"], **SHUFFLED), len(seen))


@slow
@pytest.mark.parametrize("kind", ["list", "tar", "parquet", "coco"])
def test_a_web_server_gives_the_same(s3, home, kind):
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::data/home/*"}
    s3.client.call_s3(
        "put_bucket_policy", Bucket="data", Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    )
    source = moved(home, kind, f"http://127.0.0.1:{s3.proxy.port}/data/home")
    assert fingerprint(whole(source)) == fingerprint(whole(home[1][kind]))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("ftp://a/b.tar", "ftp:// is not known"),
        ("s3://me:secret@a/b.tar", "no password"),
        ("https://a/b.tar?key=secret", "no password or query"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_its_secret(path, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Loader(config({"type": "tar", "path": path}))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
def test_the_absence_of_a_client_names_the_extra(scheme, monkeypatch):
    client._client.cache_clear()
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ConfigError, match=rf"prefetchd\[{scheme}\]"):
        Loader(config({"type": "tar", "path": f"{scheme}://a/b.tar"}))


@slow
def test_a_path_may_lead_up_from_its_table(s3, tmp_path):
    url = s3.upload(write(tmp_path, {"tables/a.csv": "image\n../photos/a.jpg", "photos/a.jpg": None}), "up")
    far, near = (whole({"type": "table", "path": f"{start}/tables/a.csv"}) for start in (url, tmp_path))
    assert fingerprint(far) == fingerprint(near)


@slow
def test_a_silent_web_server_is_an_error_that_shows_no_secret_of_a_listed_url(tmp_path, monkeypatch):
    monkeypatch.setattr(web, "SILENCE", 0.05)
    monkeypatch.setattr(retries, "PATIENCE", 0.1)
    client._client.cache_clear()
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(PrefetchError, match="storage fails") as caught,
    ):
        write(tmp_path, {"a.csv": f"image\nhttp://me:secret@127.0.0.1:{silent.getsockname()[1]}/a.jpg?key=secret"})
        whole({"type": "table", "path": str(tmp_path / "a.csv")})
    client._client.cache_clear()
    assert "secret" not in str(caught.value) and "/a.jpg" in str(caught.value)
