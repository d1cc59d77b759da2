"""A name from the user's data can neither steer a terminal nor forge a line."""

import urllib.request

import pytest

from prefetch import DataWarning, Loader, SampleError
from tests.kit import cli, config, epoch, free_port, picture, saved, take, wait_for

NAME, ESCAPED = "a\x1b[2J\nforged", r"a\x1b[2J\nforged"


@pytest.fixture
def source(tmp_path):
    for number in range(3):
        picture(tmp_path / "data" / NAME / f"{number}.png")
    (tmp_path / "data" / NAME / "bad.png").write_text("no image")
    return {"type": "folder", "path": str(tmp_path / "data")}


def assert_is_escaped(text):
    assert ESCAPED in text and "\x1b" not in text and "\nforged" not in text


def test_check_escapes_the_names_of_files_classes_and_streams(source, tmp_path):
    settings = config(source)
    settings["streams"] = {NAME: settings["streams"]["train"]}
    result = cli("check", saved(settings, tmp_path))
    assert result.code == 1
    assert_is_escaped(result.out + result.err)


def test_errors_and_warnings_escape_them(source):
    with pytest.raises(SampleError) as error:
        epoch(config(source))
    assert_is_escaped(str(error.value))
    with pytest.warns(DataWarning) as warned:
        epoch(config(source, on_error="substitute", tail="drop"))
    assert_is_escaped(" ".join(str(warning.message) for warning in warned))


def test_status_and_metrics_escape_them(photos):
    pytest.importorskip("prometheus_client")
    port = free_port()
    settings = config(photos, workers=1, runtime={"metrics": port}) | {"name": NAME}
    settings["streams"] = {NAME: settings["streams"]["train"]}

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as page:
            return page.read().decode()

    with Loader(settings) as loader:
        take(loader, 1)
        assert_is_escaped(cli("status").out)
        page = wait_for(scrape)
    assert_is_escaped(page.replace("\\\\", "\\"))  # the format doubles a backslash
