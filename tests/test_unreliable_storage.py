"""An answer from the network is checked before it is used, cached or blamed on a sample."""

import io
import itertools
import os
import tarfile
import threading
import time
from base64 import b64encode
from email.utils import formatdate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefetch import ConfigError, DataWarning, Loader, SampleError
from prefetch.system import object_storage, retries
from tests.kit import RAW, config, epoch, whole, write
from tests.web_servers import Answer, GoogleServer, HubServer, S3Server, WebServer, page, pixels, png

COUNT = 12
IMAGES = {f"{number:02}.png": png(number) for number in range(COUNT)}
RIGHT = np.stack([pixels(number) for number in range(COUNT)])
SUBSTITUTING = {"on_error": "substitute", "tail": "drop"}

slow = pytest.mark.slow


def tar_of(images):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in images.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def parquet_of(images, rows):
    file = io.BytesIO()
    table = pa.table({"image": [{"bytes": data, "path": name} for name, data in images.items()]})
    pq.write_table(table, file, row_group_size=rows)
    return file.getvalue()


FILES = {f"loose/{name}": data for name, data in IMAGES.items()} | {
    "loose/list.txt": "\n".join(IMAGES).encode(),
    "a.tar": tar_of(IMAGES),
    "a.parquet": parquet_of(IMAGES, 6),
}
PATHS = {"list": "loose/list.txt", "tar": "a.tar", "table": "a.parquet"}
REVERSED = {"a.tar": tar_of(dict(zip(IMAGES, reversed(IMAGES.values()), strict=True)))}


def source(kind, start):
    return {"type": kind, "path": f"{start}/{PATHS[kind]}"}


def images(source, **stream):
    return np.concatenate([batch.images for batch in epoch(config(source, 4, output=RAW, **stream))])


def every(period, spoil, method="GET"):
    turns = itertools.count(1)
    return lambda request, answer: spoil(answer) if request.method == method and next(turns) % period == 0 else None


def half(answer):
    return Answer(answer.status, answer.body[: len(answer.body) // 2], answer.headers, has_length=False)


@pytest.fixture(autouse=True)
def fresh_clients(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    object_storage._client.cache_clear()
    yield
    object_storage._client.cache_clear()


@pytest.fixture
def web():
    with WebServer() as server:
        server.files = dict(FILES)
        yield server


@pytest.fixture
def hub(web, monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants")
    with HubServer(web) as server:
        server.push(FILES)
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": "dummy", "HF_HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


@pytest.fixture
def gcs(monkeypatch):
    with GoogleServer() as server:
        server.files = dict(FILES)
        variables = {"STORAGE_EMULATOR_HOST": server.url, "GCE_METADATA_HOST": server.host, "NO_GCE_CHECK": "true"}
        for name, value in (variables | {"DO_NOT_TRACK": "1", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}).items():
            monkeypatch.setenv(name, value)
        pytest.importorskip("gcsfs")
        monkeypatch.setitem(pytest.importorskip("fsspec.config").conf, "gs", {"token": "anon"})
        yield server


@pytest.fixture
def s3(monkeypatch, tmp_path):
    pytest.importorskip("s3fs")
    with S3Server() as server:
        server.files = dict(FILES)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        variables = {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        write(tmp_path, {"credentials": "[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"})
        yield server


@pytest.fixture(params=["web", *(pytest.param(name, marks=slow) for name in ("s3", "gcs", "hub"))])
def storage(request):
    """The server that gives the bytes, and the start of its URLs."""
    server = request.getfixturevalue(request.param)
    if request.param == "hub":
        return request.getfixturevalue("web"), "hf://datasets/me/set"
    return server, {"web": server.url, "s3": "s3://data", "gcs": "gs://data"}[request.param]


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("spoil", [lambda answer: page(), half], ids=["page", "half"])
def test_a_web_page_or_half_a_body_is_asked_for_again_and_never_cached(storage, tmp_path, kind, spoil):
    server, start = storage
    server.spoil = every(4, spoil)
    stream = SUBSTITUTING | {"cache": {"path": str(tmp_path / "cache"), "holds": "encoded"}}
    assert np.array_equal(images(source(kind, start), **stream), RIGHT)
    server.spoil = lambda request, answer: None
    assert np.array_equal(images(source(kind, start), **stream), RIGHT)


def test_bytes_from_another_offset_are_asked_for_again(storage):
    def elsewhere(answer):
        if answer.status == 206 and len(answer.body) == len(png(0)):
            place = f"bytes 512-{511 + len(answer.body)}/{len(FILES['a.tar'])}"
            return Answer(206, png(0), answer.headers | {"Content-Range": place})
        return None

    server, start = storage
    server.spoil = every(4, elsewhere)
    assert np.array_equal(images(source("tar", start)), RIGHT)


def test_a_link_that_always_gives_a_page_is_a_bad_sample_and_a_server_that_does_is_not(web, monkeypatch):
    monkeypatch.setattr(retries, "BRIEF_PATIENCE", 0.1)
    web.spoil = lambda request, answer: page() if "05" in request.path else None
    with pytest.warns(DataWarning, match=r"05\.png.*web page"):
        assert whole_of(web).substituted.nonzero()[0].tolist() == [5]

    loader = Loader(config(source("list", web.url), COUNT, output=RAW, **SUBSTITUTING))
    end = time.monotonic() + 0.4
    web.spoil = lambda request, answer: page() if request.time < end else None
    assert np.array_equal(next(iter(loader)).images, RIGHT)


def test_a_server_that_gives_a_page_for_every_unknown_path_is_read(web):
    web.spoil = lambda request, answer: page() if answer.status == 404 else None
    assert np.array_equal(images(source("tar", web.url)), RIGHT)
    assert sum(".prefetchd" in request.path for request in web.requests) <= 2


def whole_of(web):
    return epoch(config(source("list", web.url), COUNT, **SUBSTITUTING))[0]


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("habit", ["no ranges", "gzip", "no lengths", "nothing"])
def test_a_server_without_ranges_or_lengths_or_one_that_gzips_is_read(web, kind, habit):
    web.gzips = habit == "gzip"
    web.gives_ranges = habit not in ("no ranges", "nothing")
    web.gives_lengths = habit not in ("no lengths", "nothing")
    web.gives_tags = habit != "nothing"
    assert np.array_equal(images(source(kind, web.url)), RIGHT)
    if habit == "no ranges":
        assert web.sent < 2 * len(FILES["a.tar"])


def test_a_list_from_a_server_without_lengths_is_never_taken_in_half(web):
    web.gives_lengths = False
    first = itertools.count()
    web.spoil = lambda request, answer: half(answer) if request.method == "GET" and next(first) in (0, 1, 9) else None
    assert np.array_equal(images(source("list", web.url)), RIGHT)


def test_the_proxy_of_the_environment_is_used_with_its_password(web, monkeypatch):
    with WebServer() as behind:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:p%40ss@{web.host}")
        assert np.array_equal(images(source("tar", behind.url)), RIGHT) and not behind.requests
    assert web.requests[-1].target == f"{behind.url}/a.tar"
    assert web.requests[0].headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("holds", ["encoded", "decoded"])
def test_a_cache_notices_that_a_loose_image_has_changed(web, tmp_path, holds, has_tags):
    web.gives_tags, cache = has_tags, {"path": str(tmp_path), "holds": holds}
    assert np.array_equal(images(source("list", web.url), cache=cache), RIGHT)
    web.files["loose/03.png"] = png(99)
    web.requests.clear()
    assert np.array_equal(images(source("list", web.url), cache=cache)[2:4], [pixels(2), pixels(99)])
    if has_tags:
        assert [request.path for request in web.requests if request.method == "GET"] == ["/loose/03.png"]


def test_a_tar_that_changes_during_a_run_is_an_error(web):
    loader = Loader(config(source("tar", web.url)))
    web.files |= REVERSED
    with pytest.raises(SampleError, match="has changed while in use"):
        list(loader)


def outage(server, seconds, headers=None):
    """Gives the requests that meet it."""
    met, end = [], time.monotonic() + seconds

    def spoil(request, answer):
        if request.time < end:
            met.append(request)
            return Answer(503, headers=headers or {})
        return None

    server.spoil = spoil
    return met


def test_many_threads_take_turns_during_an_outage(web):
    met, results = outage(web, 0.8), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: object_storage.read(f"{web.url}/loose/00.png")}))
        for n in range(32)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(results.values()) == [png(0)] * 32 and len(met) < 2 * 32


@slow
def test_an_outage_of_a_minute_is_outlasted_by_workers_with_a_short_timeout(web):
    with Loader(config(source("tar", web.url), 4, 2, {"timeout": 5}, output=RAW, **SUBSTITUTING)) as loader:
        workers = {worker["pid"] for worker in loader.stats()["workers"]}
        met = outage(web, 60)
        batches = [batch.images.copy() for batch in loader.steps(90)]
        assert workers <= {worker["pid"] for worker in loader.stats()["workers"]}
    assert np.array_equal(np.concatenate(batches), np.tile(RIGHT, (30, 1, 1, 1))) and 0 < len(met) < 150


@pytest.mark.parametrize("form", ["seconds", pytest.param("date", marks=slow), pytest.param("hub", marks=slow)])
def test_a_pause_that_a_server_asks_for_is_kept(storage, form):
    server, start = storage
    loader = Loader(config(source("tar", start), COUNT, output=RAW))
    headers = {
        "seconds": {"Retry-After": "1"},
        "date": {"Retry-After": formatdate(time.time() + 3, usegmt=True)},
        "hub": {"RateLimit": '"resolvers";r=0;t=1'},
    }
    first = itertools.count()
    server.spoil = lambda request, answer: None if next(first) else Answer(429, headers=headers[form])
    server.requests.clear()
    assert object_storage.read(f"{start}/loose/00.png") == png(0)
    assert len(server.requests) <= 3 and server.requests[1].time - server.requests[0].time >= 1
    assert np.array_equal(next(iter(loader)).images, RIGHT)


def test_a_server_that_asks_for_hours_is_an_error_at_once(web):
    outage(web, 100, {"Retry-After": "7200"})
    with pytest.raises(ConfigError, match="pause of 7,200 s"):
        whole(source("tar", web.url))


@slow
def test_a_server_that_stays_away_is_waited_for_only_once(web, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE", 2)
    monkeypatch.setattr(retries, "LAST_PATIENCE", 0)
    loader = Loader(config(source("list", web.url), 1, **SUBSTITUTING))
    met = outage(web, 100)
    with pytest.raises(SampleError, match=r"00\.png.*storage fails \(status 503"):
        list(loader)
    assert len(met) < 16


def test_refused_access_is_an_error_at_once(storage):
    server, start = storage
    loader = Loader(config(source("tar", start), 1, **SUBSTITUTING))
    server.spoil = lambda request, answer: Answer(403)
    server.requests.clear()
    with pytest.raises(ConfigError, match="is refused"):
        list(loader)
    assert len(server.requests) <= 2


@slow
def test_credentials_that_are_late_are_waited_for(s3, tmp_path):
    (tmp_path / "credentials").rename(tmp_path / "later")
    threading.Timer(3, (tmp_path / "later").rename, [tmp_path / "credentials"]).start()
    assert np.array_equal(images(source("tar", "s3://data")), RIGHT)


@slow
@pytest.mark.parametrize("name", ["s3", "gcs"])
def test_keys_with_two_slashes_are_read(request, name):
    server, start = request.getfixturevalue(name), {"s3": "s3://data", "gcs": "gs://data"}[name]
    server.files = {"set/a//x.png": png(0), "set/a/x.png": png(1), "set/b///c/x.png": png(2), "set/b/": b""}
    batch = whole({"type": "folder", "path": f"{start}/set"}, output=RAW)
    assert batch.names == ["a//x.png", "a/x.png", "b///c/x.png"] and batch.labels.tolist() == [0, 0, 1]
    assert np.array_equal(batch.images, RIGHT[:3])
    with pytest.raises(ConfigError, match=r"a//x\.png has two slashes"):
        whole({"type": "folder", "path": f"{start}/set/a"})


@slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_push_changes_nothing_for_a_run_and_the_next_one_sees_it(hub, workers):
    settings = config(source("tar", "hf://datasets/me/set"), COUNT, workers, output=RAW)
    state = Loader(settings | {"runtime": {"workers": 0}}).state_dict()
    with Loader(settings) as loader:
        hub.push(FILES | REVERSED)
        with Loader(settings) as later:
            later.load_state_dict(state)
            assert np.array_equal(next(iter(later)).images, RIGHT[::-1])
        assert all(np.array_equal(batch.images, RIGHT) for batch in loader.steps(20))
    assert not any("/resolve/main/" in request.path for request in hub.requests)


@slow
def test_the_hub_is_asked_once_for_a_file_and_only_the_bytes_that_are_needed_are_read(hub, web):
    noise = np.random.default_rng(0)
    table = parquet_of({f"{n}.png": png(n) + noise.bytes(50_000) for n in range(700)}, 10)
    hub.push({"a.parquet": table})
    assert len(Loader(config(source("table", "hf://datasets/me/set"), 1))) == 700
    assert web.sent < len(table) / 50 and len(hub.requests) < 10
    assert all(request.headers["Authorization"] == "Bearer dummy" for request in hub.requests)
    assert not any("Authorization" in request.headers for request in web.requests)
