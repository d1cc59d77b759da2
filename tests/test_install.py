"""The package outside its checkout. Its dependencies are this environment's."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.kit import ROOT, run

pytestmark = pytest.mark.slow


def copy_of_the_tree(folder, has_links):
    """Without links it is as Git for Windows leaves it: each link is a file that holds its target."""
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)
    for link in [] if has_links else [path for path in (folder / "prefetch").iterdir() if path.is_symlink()]:
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    return folder


@pytest.fixture(params=[True, False], ids=["with links", "without links"])
def checkout(tmp_path, request):
    """The working tree, as a repository of its own."""
    folder = copy_of_the_tree(tmp_path / "checkout", has_links=request.param)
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
    modules = {f"prefetch/{file.relative_to(checkout)}" for file in checkout.glob("workers/**/*.py")}
    assert modules <= set(zipfile.ZipFile(wheel).namelist())
    assert "images/s" in installed_demo(wheel, tmp_path)


def test_an_install_from_a_git_url_runs_the_demo(checkout, tmp_path):
    assert "images/s" in installed_demo(f"git+{checkout.as_uri()}", tmp_path)


def test_an_editable_install_runs_the_checkouts_code_and_adds_no_other_package(checkout, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, "--editable", checkout, cwd=tmp_path)
    script = f"""
import importlib.util, site, sys
site.addsitedir({str(site)!r})
sys.path += {[path for path in sys.path if path.endswith("-packages")]!r}
import prefetch.presets, prefetch.workers.recorder as recorder
assert not importlib.util.find_spec("workers") and not importlib.util.find_spec("config")
print(prefetch.presets.__file__, recorder.__file__)
"""
    files = run(sys.executable, "-I", "-S", "-c", script, cwd=tmp_path).split()
    assert [Path(file).resolve() for file in files] == [
        checkout / "config/__init__.py",
        checkout / "workers/recorder.py",
    ]


def test_a_checkout_without_links_runs_as_it_is(tmp_path):
    folder = copy_of_the_tree(tmp_path / "checkout", has_links=False)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(folder)}}
    script = "import prefetch; print(prefetch.workers.recorder.__file__)"
    assert run(sys.executable, "-c", script, **outside).strip() == str(folder / "workers/recorder.py")
    assert "streams:" in run(sys.executable, folder / "run_pipeline.py", "init", "detection", **outside)
    assert "images/s" in run(sys.executable, folder / "run_pipeline.py", "demo", "--steps", 5, **outside)
