import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers
from PIL import Image

from prefetch.commands.demo_data import write_demo
from prefetch.ipc.connection import running_daemons
from tests.cluster import Cluster
from tests.kit import ROOT, kill_tree
from tests.network import Network

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the project's modules that happen to be loaded, and has no setting against it.
# The examples would then change with each edit of the source, and with the tests that ran before.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also test chaos, frameworks, clusters and installation")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(600))
            if not config.getoption("--slow"):
                item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))


@pytest.fixture(autouse=True)
def runtime_folder(monkeypatch):
    """Each test has a folder of sockets to itself, so it sees, and ends, only the daemons that it started."""
    folder = Path(tempfile.mkdtemp(prefix="pf", dir="/tmp"))
    monkeypatch.setenv("PREFETCH_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("PREFETCH_CACHE_DIR", f"{folder}.cache")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or it asks PyPI for its latest release
    monkeypatch.setenv("YOLO_OFFLINE", "true")  # or Ultralytics looks for the internet, and reports its use
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(folder))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"):
        monkeypatch.delenv(name, raising=False)
    yield folder
    monkeypatch.setenv("PREFETCH_RUNTIME_DIR", str(folder))
    for report in running_daemons().values():
        with suppress(ProcessLookupError):
            os.kill(report["pid"], signal.SIGKILL)
    shutil.rmtree(folder)
    shutil.rmtree(f"{folder}.cache", ignore_errors=True)


@pytest.fixture
def spawn():
    """Popen, for processes that end with the test."""
    processes = []

    def start(*command, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen(list(map(str, command)), **options))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            kill_tree(process.pid)
        process.wait()


@pytest.fixture
def network():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    with closing(Network()) as machines:
        machines.connect()
        yield machines


@pytest.fixture
def cluster(network, spawn, runtime_folder):
    pytest.importorskip("ray")
    return Cluster(network, spawn, runtime_folder)  # Ray's sockets need a short path too


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("PREFETCH_TEST_DATA"):
        pytest.skip("PREFETCH_TEST_DATA does not name the public test data")
    return Path(os.environ["PREFETCH_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder source of 21 pictures in 3 classes, each of another size. Every third is upright."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(21):
        size = (70 + number, 120 + 3 * number) if number % 3 == 0 else (120 + 3 * number, 70 + number)
        (folder / "abc"[number // 7]).mkdir(exist_ok=True)
        picture = Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        picture.save(folder / "abc"[number // 7] / f"{number:02}.jpg")
    return {"type": "folder", "path": str(folder)}


@pytest.fixture
def own_photos(photos, tmp_path):
    """The same, to be spoilt."""
    return {"type": "folder", "path": str(shutil.copytree(photos["path"], tmp_path / "photos"))}


@pytest.fixture(scope="session")
def mapped(photos, tmp_path_factory):
    """The photos with three maps that are made of their pixels: quarters of red, red itself, and the photo again."""
    folder = tmp_path_factory.mktemp("maps")
    for file in Path(photos["path"]).glob("*/*.jpg"):
        pixels = np.asarray(Image.open(file))
        for name, values in {
            "mask": pixels[..., 0] // 64,
            "depth": pixels[..., 0] * np.uint16(200),
            "twin": pixels,
        }.items():
            (folder / name / file.parent.name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / name / file.parent.name / f"{file.stem}.png")
    kinds = {"mask": {}, "depth": {"kind": "values", "scale": 1 / 200}, "twin": {"kind": "image"}}
    return photos | {"maps": {name: {"path": str(folder / name), **keys} for name, keys in kinds.items()}}


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def shapes(demo):
    """A coco source of 50 pictures of painted shapes."""
    return {"type": "coco", "images": str(demo.parent / "val"), "annotations": str(demo.parent / "val.json")}


@pytest.fixture(scope="session")
def coco(data):
    annotations = data / "coco/annotations/instances_val2017.json"
    return {"type": "coco", "images": str(data / "coco/val2017"), "annotations": str(annotations)}
