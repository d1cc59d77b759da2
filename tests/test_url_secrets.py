"""The password and the query of a listed URL reach its server, and nothing else."""

import json
import os
from base64 import b64encode
from pathlib import Path

import numpy as np
import pytest

from prefetch import ConfigError, DataWarning, Loader, Sample, SampleError
from prefetch.system.url_secrets import without_secrets
from tests.kit import RAW, cli, config, saved, whole, write
from tests.web_servers import Answer, WebServer, pixels, png


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    logins = (None, f"Basic {b64encode(b'me:SECRET').decode()}")

    def unless_it_has_the_secret(request, answer):
        login = request.headers["Authorization"]
        has_secret = login in logins and (login or "SECRET" in request.query.get("token", ""))
        return None if has_secret or request.path.endswith(".txt") else Answer(403)

    with WebServer() as server:
        server.files = {"a.png": png(0), "b.png": png(1), "get/0": png(0), "get/1": png(1)}
        server.spoil = unless_it_has_the_secret
        yield server


def samples(urls):
    return [Sample(url, id=url) for url in urls]


def source_of(kind, urls, folder):
    if kind == "python":
        return {"type": "python", "factory": f"{__name__}:samples", "args": {"urls": urls}}
    if kind == "coco":
        images = [{"id": url, "file_name": url, "width": 8, "height": 8} for url in urls]
        boxes = [{"id": n, "image_id": url, "category_id": 1, "bbox": [1, 1, 4, 4]} for n, url in enumerate(urls)]
        content = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}
        write(folder, {"a.json": json.dumps(content)})
        return {"type": "coco", "images": str(folder), "annotations": f"{folder}/a.json"}
    name, lines = {"list": ("a.txt", urls), "table": ("a.csv", ["image", *urls])}[kind]
    return {"type": kind, "path": f"{write(folder, {name: chr(10).join(lines)})}/{name}"}


@pytest.mark.parametrize("kind", ["list", "table", "coco", "python"])
def test_a_secret_is_in_no_batch_index_or_cache(web, tmp_path, kind):
    source = source_of(kind, [f"{web.url}/a.png?token=SECRET", f"http://me:SECRET@{web.host}/b.png"], tmp_path / "set")
    for _ in range(2):
        batch = whole(source, output=RAW, cache={"path": str(tmp_path / "cache")})
        assert batch.names == [f"{web.url}/a.png", f"{web.url}/b.png"] and "SECRET" not in str(batch.ids)
        assert np.array_equal(batch.images, [pixels(0), pixels(1)])
    result = cli("index", saved(config(source), tmp_path), "--beside-data")
    assert result.code == 0 and "No index is saved" in result.out
    folders = [tmp_path / "cache", tmp_path / "set/.prefetchd", Path(os.environ["PREFETCH_CACHE_DIR"])]
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert files and not [file for file in files if b"SECRET" in file.read_bytes()]


def test_a_list_on_the_web_may_sign_its_relative_names(web):
    web.files["list.txt"] = b"a.png?token=SECRET"
    assert whole({"type": "list", "path": f"{web.url}/list.txt"}).names == ["a.png"]
    assert not list(Path(os.environ["PREFETCH_CACHE_DIR"]).glob("index/*.index"))


@pytest.mark.parametrize("kind", ["list", "python"])
def test_names_tell_queries_apart_and_outlast_new_tokens(web, tmp_path, kind):
    def names(token):
        urls = [f"{web.url}/get?id={number}&token={token}" for number in range(2)]
        batch = whole(source_of(kind, urls, tmp_path), output=RAW)
        assert np.array_equal(batch.images, [pixels(0), pixels(1)])
        return batch.names

    first = names("SECRET1")
    assert len(set(first)) == 2 and "SECRET" not in str(first) and names("SECRET2") == first


def test_names_differ_even_where_only_the_tokens_do(web, tmp_path):
    names = whole(source_of("list", [f"{web.url}/a.png?token=SECRET{n}" for n in range(3)], tmp_path)).names
    assert len(set(names)) == 3 and "SECRET" not in str(names)


@pytest.mark.parametrize("kind", ["list", "python"])
def test_a_missing_image_is_named_without_its_secret(web, tmp_path, kind):
    source = source_of(kind, [f"{web.url}/{name}.png?token=SECRET" for name in ("a", "gone")], tmp_path)
    with pytest.raises(SampleError, match=r"/gone\.png") as caught:
        whole(source)
    with pytest.warns(DataWarning, match=r"/gone\.png") as warned:
        list(Loader(config(source, 2, on_error="substitute", tail="drop")))
    assert "SECRET" not in str([caught.value, caught.value.__cause__, *(one.message for one in warned)])


def test_what_a_scan_counts_or_refuses_is_named_without_its_secret(web, tmp_path):
    source = source_of("coco", [f"{web.url}/a.png?token=SECRET", f"{web.url}/b.png?token=SECRET"], tmp_path)
    content = json.loads((tmp_path / "a.json").read_text())
    write(tmp_path, {"a.json": json.dumps(content | {"annotations": content["annotations"][:1]})})
    report = cli("check", saved(config(source | {"keep_empty": False}), tmp_path)).out
    assert "/b.png" in report and "SECRET" not in report
    write(tmp_path, {"a.json": json.dumps(content | {"images": content["images"] * 2})})
    with pytest.raises(ConfigError, match=r"/a\.png") as caught:
        whole(source)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("(first: https://me:pw@h/a.jpg?sig=a.b:c&d=e), and so on", "(first: https://h/a.jpg), and so on"),
        ("'http://h/a b.jpg?t=1' and b.jpg?t=2.", "'http://h/a b.jpg' and b.jpg."),
        ("Did you mean path? See a?.tar, or me@home.", "Did you mean path? See a?.tar, or me@home."),
    ],
)
def test_a_message_loses_its_secrets_and_nothing_else(text, shown):
    assert without_secrets(text) == shown
