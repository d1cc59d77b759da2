"""Braces and globs in a `path`."""

import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from prefetch import ConfigError
from prefetch.workers.index.scan_log import ScanLog
from prefetch.workers.recorder import Recorder
from prefetch.workers.sources import patterns
from tests.kit import write


def found(path):
    return [os.path.basename(file) for file in patterns.files_of(path, lambda name: True, "tar", ScanLog(Recorder()))]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{000000..999999}.tar", r"no file .*/000000\.tar"),
        ("{0..999}/{0..999}.tar", r"no file .*/0/0\.tar"),
        ("{000000..999999}*.tar", "limit of 10,000 globs"),
        ("{0..999999999999}.tar", "limit of 1,000,000 files"),
        ("{0..999999}{9..0}.tar", r"\{9\.\.0\} counts down"),
        ("{a,b}" * 2000, "limit of 100 braces"),
    ],
    ids=range(6),
)
def test_braces_that_name_nothing_are_refused_before_they_are_gone_through(tmp_path, pattern, message):
    with (
        patch.object(patterns, "_matches", wraps=patterns._matches) as tried,
        pytest.raises(ConfigError, match=message),
    ):
        found(tmp_path / pattern)
    assert tried.call_count < 200


def test_braces_are_expanded_in_the_order_of_a_shell(tmp_path):
    names = ["b08.tar", "b09.tar", "b10.tar", "a08.tar", "a09.tar", "a10.tar"]
    write(tmp_path, dict.fromkeys(names, ""))
    assert found(tmp_path / "{b,a}{08..10}.tar") == names
    assert found(tmp_path / "{b08,a{09,10}}.tar") == ["b08.tar", "a09.tar", "a10.tar"]
    assert found(tmp_path / "a*.{tar,tgz}") == names[3:]


def test_a_glob_may_have_the_separator_of_windows(tmp_path, monkeypatch):
    """The folder's own name keeps its slashes here, so that it can be listed."""
    write(tmp_path, {"day1/a.tar": "", "day2/b.tar": "", "day2/c.txt": ""})
    monkeypatch.setattr(patterns, "os", SimpleNamespace(sep="\\"), raising=False)
    assert found(Path(f"{tmp_path}\\day*\\*.tar")) == ["a.tar", "b.tar"]
