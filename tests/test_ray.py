"""Workers as Ray actors, on a real cluster of two nodes."""

import os

import psutil
import pytest

import prefetch
from tests.kit import PREFETCHD, cli, config, kill_tree, saved, take, undisturbed, wait_for

pytestmark = pytest.mark.slow

SLOW_TRANSFORM = """
import time, numpy

def noisy(image, target):
    time.sleep(0.005)
    return image // 2 + numpy.random.randint(0, 100, image.shape, numpy.uint8), target
"""


def test_ray_places_ships_and_restarts_workers_and_a_dead_node_changes_no_byte(
    photos, cluster, network, spawn, tmp_path
):
    head, node = cluster.start_node(0, cores=1), cluster.start_node(1, cores=1)
    (tmp_path / "shipped.py").write_text(SLOW_TRANSFORM)
    assert cli("keys", tmp_path / "keys").code == 0
    remote = {"listen": f"{network.addresses[0]}:5555", "keys": "keys", "timeout": 2, "ray_workers": 1}
    transforms = [{"type": "flip"}, {"type": "python", "function": "shipped:noisy", "path": str(tmp_path)}]
    settings = config(photos, workers=1, runtime={"remote": remote}, transforms=transforms)
    spawn(*cluster.inside(0), *PREFETCHD, "start", saved(settings, tmp_path))
    seen = []

    def actors(loader):
        return {worker["pid"]: worker["shards"] for worker in loader.stats()["workers"] if worker["kind"] == "ray"}

    def working(loader, count, but=()):
        def has_them():
            seen.extend(take(loader, 8))
            pids = {pid for pid, shards in actors(loader).items() if shards >= 3}
            return len(pids) == len(actors(loader)) == count and not pids & set(but) and pids

        wait_for(lambda: len(actors(loader).keys() - set(but)) == count, 120)
        return wait_for(has_them, 60)

    def actors_of(process, pids):
        return [child for child in psutil.Process(process.pid).children(recursive=True) if child.pid in pids]

    with prefetch.connect("job", wait=60) as loader:
        working(loader, 1)
        assert cli("scale", "job", 2, "--ray").code == 0
        pids = working(loader, 2)
        (on_head,), (on_node,) = actors_of(head, pids), actors_of(node, pids)
        assert "runtime_resources" in on_node.environ()["PYTHONPATH"].split(os.pathsep)[0]
        on_head.kill()
        working(loader, 2, but=[on_head.pid])
        seen += take(loader, (2 - len(seen)) % len(loader))
        kill_tree(node.pid)
        seen += take(loader, 30)
        working(loader, 1, but=[on_node.pid])
        assert "ray" in cli("status", "job").out and cli("scale", "job", 0, "--ray").code == 0
        wait_for(lambda: not actors(loader))
        seen += take(loader, 5)
    assert seen == undisturbed(settings, len(seen))
