"""The package outside its checkout. Its dependencies are this environment's."""

import os
import shutil
import sys
import zipfile

import pytest

from tests.kit import ROOT, run

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout(tmp_path):
    """The working tree, as a repository of its own."""
    folder = tmp_path / "checkout"
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        run("git", *words.split(), cwd=folder)
    return folder


def installed_demo(requirement, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=tmp_path)
    shutil.rmtree(tmp_path / "checkout")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import prefetch.workers as w; print(w.__file__)", **outside)
    assert "streams:" in run(site / "bin/prefetchd", "init", "detection", **outside)
    return run(site / "bin/prefetchd", "demo", "--steps", 5, **outside)


def test_the_wheel_holds_only_prefetch_and_runs_the_demo(checkout, tmp_path):
    pytest.importorskip("build.__main__")
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"prefetch"}
    assert "images/s" in installed_demo(wheel, tmp_path)


def test_an_install_from_a_git_url_runs_the_demo(checkout, tmp_path):
    assert "images/s" in installed_demo(f"git+{checkout.as_uri()}", tmp_path)
