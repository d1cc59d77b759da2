"""Workers on other machines, over TCP."""

import os
import select
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
import zmq
from PIL import Image

import prefetch
from prefetch import ConfigError, Loader
from prefetch.config.loading import load_config
from prefetch.daemon.intake import Intake
from prefetch.ipc import protocol, safe_codec, serialize
from prefetch.ipc.keys import make_keys, worker_keys
from prefetch.system.inputs import Surroundings
from prefetch.trainer.feed import open_feed
from prefetch.version import VERSION
from prefetch.workers.indexing.build import build_index
from prefetch.workers.process.fingerprint import digest_of, fingerprint_of
from prefetch.workers.recorder import Recorder
from tests.kit import (
    AUGMENTED,
    PREFETCHD,
    cli,
    config,
    free_port,
    picture,
    python_source,
    saved,
    take,
    undisturbed,
    wait_for,
    with_runtime,
)


@pytest.fixture
def remote(tmp_path):
    assert cli("keys", tmp_path / "keys").code == 0
    return {"listen": f"127.0.0.1:{free_port()}", "keys": str(tmp_path / "keys")}


@pytest.fixture
def lend(spawn, remote):
    def start(*options, keys=remote["keys"], inside=()):
        command = [*inside, *PREFETCHD, "worker", remote["listen"], "--keys", keys, "--workers", 1, *options]
        return spawn(*command, stderr=subprocess.PIPE)

    return start


def guests(loader):
    return [worker for worker in loader.stats()["workers"] if worker["kind"] != "local"]


def steps_until_a_guest_has_made(loader, shards):
    seen = []
    wait_for(lambda: guests(loader), 60)
    wait_for(lambda: seen.extend(take(loader, 4)) or any(guest["shards"] >= shards for guest in guests(loader)))
    return seen + take(loader, 12)


def test_tcp_is_off_by_default(photos):
    with Loader(config(photos, workers=1)) as loader:
        daemon = psutil.Process(loader.stats()["pid"])
        assert not [socket for one in (daemon, *daemon.children()) for socket in one.net_connections("inet")]


def test_keys_are_private_and_never_overwritten(remote, tmp_path):
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "keys").iterdir()} == {0}
    assert "already holds keys" in cli("keys", remote["keys"]).err


def test_listening_needs_keys(photos, remote, tmp_path):
    with pytest.raises(ConfigError, match="prefetchd keys"):
        Loader(config(photos, workers=1, runtime={"remote": remote | {"keys": str(tmp_path)}}))


@pytest.mark.parametrize("kind", ["masks", "python"])
@pytest.mark.slow
def test_remote_workers_join_and_leave_and_change_no_byte(shapes, remote, lend, kind):
    stream = {"source": python_source("Nested")} if kind == "python" else {"source": shapes | {"targets": ["masks"]}}
    stream |= AUGMENTED if kind == "masks" else {}
    settings = config(workers=1, runtime={"remote": remote | {"timeout": 2}}, **stream)
    with Loader(settings) as loader:
        seen = take(loader, 3)
        machine = lend()
        seen += steps_until_a_guest_has_made(loader, 5)
        machine.kill()
        seen += take(loader, 20)
        wait_for(lambda: not guests(loader))
    assert seen == undisturbed(settings, len(seen))


@pytest.mark.slow
def test_a_remote_worker_with_its_data_elsewhere_follows_a_daemon_that_is_started_again(
    photos, own_photos, remote, lend, tmp_path
):
    settings = config(photos, workers=1, runtime={"remote": remote}, **AUGMENTED)
    lend("--config", saved(config(own_photos, **AUGMENTED), tmp_path))
    with Loader(settings) as loader:
        seen = steps_until_a_guest_has_made(loader, 2)
        psutil.Process(loader.stats()["pid"]).kill()
        seen += take(loader, 20) + steps_until_a_guest_has_made(loader, 2)
    assert seen == undisturbed(settings, len(seen))


@pytest.mark.parametrize("difference", ["seed", "a hash of names", "a few finished samples"])
@pytest.mark.slow
def test_a_worker_with_other_settings_or_data_is_refused_with_the_reason(
    photos, own_photos, remote, lend, tmp_path, difference
):
    if difference != "seed":
        picture(tmp_path / "photos/a" / ("00.jpg" if "finished" in difference else "new.jpg"))
    theirs = saved(config(own_photos, seed=int(difference == "seed")), tmp_path)
    with Loader(config(photos, workers=1, runtime={"remote": remote})) as loader:
        machine = lend("--config", theirs)
        assert machine.wait(60) == 1 and difference in machine.stderr.read()
        assert difference in loader.stats()["remote_trouble"] and not guests(loader)


@pytest.mark.slow
def test_an_unknown_key_is_refused(photos, remote, lend, tmp_path):
    make_keys(tmp_path / "other")
    shutil.copy(tmp_path / "keys/daemon.key", tmp_path / "other")
    with Loader(config(photos, workers=1, runtime={"remote": remote})) as loader:
        machine = lend(keys=tmp_path / "other")
        assert machine.wait(60) == 1 and "does not know this worker's key" in machine.stderr.read()
        assert not guests(loader)


class Impostor:
    """Has the keys, and speaks the protocol by hand."""

    def __init__(self, settings, tmp_path):
        loaded = load_config(settings)
        self.facts = fingerprint_of(loaded, build_index(loaded, Surroundings.here(), Recorder()), Recorder())
        self.facts = {key: fact for key, fact in self.facts.items() if not key.islower() or "." in key}  # not our torch
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        keys = worker_keys(tmp_path / "keys")
        self.socket.curve_serverkey, self.socket.curve_publickey, self.socket.curve_secretkey = keys
        self.socket.linger, self.socket.rcvtimeo = 0, 30_000
        self.socket.connect(f"tcp://{loaded.runtime.remote.listen}")

    def apply(self, version=VERSION, **facts):
        self.socket.send(protocol.encode(protocol.Apply(version, "elsewhere", 1, facts=self.facts | facts)))
        return protocol.instruction_decoder.decode(self.socket.recv())


def test_a_worker_with_another_release_or_library_is_refused_with_the_reason(photos, remote, tmp_path):
    settings = config(photos, workers=1, runtime={"remote": remote})
    with Loader(settings), (impostor := Impostor(settings, tmp_path)).socket:
        assert "prefetchd is 0.0.1 on the worker" in impostor.apply("0.0.1").message
        assert "OpenCV is 3.0 on the worker" in impostor.apply(OpenCV="3.0").message


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["silence", "garbage", "wrong size", "too large", "failure"])
def test_a_worker_that_misbehaves_only_costs_speed(photos, remote, tmp_path, fault):
    settings = config(photos, workers=1, runtime={"remote": remote | {"timeout": 1, "max_shard_mb": 1}}, **AUGMENTED)
    frames = {
        "garbage": [b"\xc1"],
        "wrong size": [protocol.encode(protocol.Done(1 << 50)), b"tiny"],
        "too large": [protocol.encode(protocol.Done(2 << 20)), bytes(2 << 20)],
        "failure": [protocol.encode(protocol.Failure("sample", "my disk is broken"))],
    }.get(fault)
    with Loader(settings) as loader, (impostor := Impostor(settings, tmp_path)).socket, ThreadPoolExecutor() as thread:
        assert impostor.apply() == protocol.Accepted()
        seen = thread.submit(take, loader, 12)
        assert isinstance(protocol.instruction_decoder.decode(impostor.socket.recv()), protocol.Assignment)
        if frames:
            impostor.socket.send_multipart(frames)
        assert seen.result() == undisturbed(settings, 12)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def honest_answer(settings, task):
    with closing(open_feed(load_config(with_runtime(settings, workers=0)), None)) as feed:
        shard = next(feed.shards([task.request]))
    data = serialize.dump(shard, remote=True)
    return [protocol.encode(protocol.Done(len(data), digest=digest_of(shard))), data]


@pytest.mark.slow
@pytest.mark.parametrize("nonsense", ["a pickle", "another value"])
def test_nonsense_is_made_again_here_and_nothing_from_the_network_is_unpickled(remote, tmp_path, nonsense):
    settings = config(python_source("Costly", ms=100), 1, workers=1, runtime={"remote": remote})
    data = serialize.dump(Trap(str(tmp_path / "sprung"))) if nonsense == "a pickle" else serialize.dump([1], True)
    with Loader(settings) as loader, (impostor := Impostor(settings, tmp_path)).socket, ThreadPoolExecutor() as thread:
        impostor.apply()
        seen = thread.submit(take, loader, 12)
        while not seen.done():
            if impostor.socket.poll(20):
                task = protocol.instruction_decoder.decode(impostor.socket.recv())
                frames = [protocol.encode(protocol.Done(len(data))), data]
                impostor.socket.send_multipart(honest_answer(settings, task) if task.is_audited else frames)
        assert "cannot be unpacked" in loader.stats()["remote_trouble"]
    assert (
        seen.result() == undisturbed(config(python_source("Costly", ms=0), 1), 12)
        and not (tmp_path / "sprung").exists()
    )


@pytest.mark.slow
def test_a_machine_whose_data_changes_is_noticed_and_sent_away(photos, own_photos, remote, lend, tmp_path):
    machine = lend("--config", saved(config(own_photos, **AUGMENTED), tmp_path))
    with Loader(config(photos, workers=1, runtime={"remote": remote}, **AUGMENTED)) as loader:
        steps_until_a_guest_has_made(loader, 5)
        for file in tmp_path.glob("photos/*/*.jpg"):
            picture(other := tmp_path / "other.jpg", *Image.open(file).size)
            other.replace(file)
        with pytest.warns(prefetch.DataWarning, match="differently from this machine"):
            wait_for(lambda: take(loader, 4) and not guests(loader))
            take(loader, 12)
        assert machine.wait(60) == 1 and "differently" in machine.stderr.read()


def test_the_loop_goes_on_while_a_shard_is_taken_in():
    intake, gate = Intake(), threading.Event()
    intake.start(b"a", protocol.Done(1), gate.wait)
    assert not select.select([intake], [], [], 0)[0] and b"a" in intake.backlogs
    gate.set()
    assert (
        select.select([intake], [], [], 30)[0] and [one[0] for one in intake.ended()] == [b"a"] and not intake.backlogs
    )


@pytest.mark.slow
def test_the_shards_of_a_remote_worker_that_stops_are_made_here_long_before_its_timeout(photos, remote, lend):
    settings = config(photos, workers=1, runtime={"remote": remote | {"timeout": 1000}}, **AUGMENTED)
    with Loader(settings) as loader:
        machine = lend()
        seen = steps_until_a_guest_has_made(loader, 5)
        machine.terminate()
        machine.wait()
        seen += take(loader, 60)
        assert loader.stats()["late_shards"] and guests(loader)
    assert seen == undisturbed(settings, len(seen))


def test_an_array_of_pointers_is_not_decoded():
    with pytest.raises(ValueError, match="unknown kind"):
        safe_codec.loads(msgspec.msgpack.encode(["array", "|O", [1], bytes(8)]), [])
    with pytest.raises(TypeError, match="cannot be sent"):
        serialize.dump(np.array([None]), remote=True)


@pytest.mark.slow
def test_a_cut_link_that_heals_only_costs_speed(photos, remote, lend, spawn, network):
    remote["listen"] = f"{network.addresses[0]}:5555"
    settings = config(photos, workers=1, runtime={"remote": remote | {"timeout": 1}}, **AUGMENTED)
    file = saved(settings, Path(remote["keys"]).parent)
    spawn(*network.inside(0), *PREFETCHD, "start", file)
    lend(inside=network.inside(1))
    with prefetch.connect("job", wait=60) as loader:
        seen = steps_until_a_guest_has_made(loader, 5)
        network.link("down")
        seen += take(loader, 30)
        wait_for(lambda: not guests(loader))
        network.link("up")
        seen += steps_until_a_guest_has_made(loader, 5)
        network.throttle("200kbit")
        seen += take(loader, 30)
    assert seen == undisturbed(settings, len(seen))
