"""Other users, bad messages, and input beyond the stated limits."""

import os
import resource
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import msgspec
import pytest

from prefetch import DaemonError, Loader
from prefetch.ipc.protocol import MAX_MESSAGE, Ask, Hello, Stop, encode
from tests.kit import PREFETCHD, config, needs_root, run, take, trainer, undisturbed, wait_for, worker_pids

NOBODY = 65534


def reply_to(address, message):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(str(address))
        connection.send(message)
        return msgspec.msgpack.decode(connection.recv(1 << 16))["failure"]["message"]


def test_bad_messages_are_refused_and_the_daemon_lives_on(photos, runtime_folder):
    settings = config(photos, workers=1)
    with Loader(settings) as loader:
        daemon, (address,) = loader.stats()["pid"], runtime_folder.glob("*.sock")
        for message, answer in [
            (b"\xc1 nonsense", "not one of this release's"),
            (b"\x91" * 100_000, "not one of this release's"),
            (msgspec.msgpack.encode({"type": "Hello", "version": "0.1.0", "rank": -1}), "not one of this release's"),
            (bytes(MAX_MESSAGE + 1), "larger than the limit"),
            (encode(Hello("99.0")), "and this program 99.0"),
            (encode(Ask()), "out of turn"),
        ]:
            assert answer in reply_to(address, message)
        assert take(loader, 8) == undisturbed(settings, 8) and loader.stats()["pid"] == daemon


@pytest.mark.slow
@needs_root
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("modes", ["as made", "opened by mistake"])
def test_another_user_cannot_attach_read_or_stop(photos, runtime_folder, modes):
    with Loader(config(photos, workers=1)) as loader:
        daemon, (address,) = loader.stats()["pid"], runtime_folder.glob("*.sock")
        for path in (runtime_folder, address) if modes != "as made" else ():
            path.chmod(0o777)

        def is_kept_out():
            os.setuid(NOBODY)
            with pytest.raises(PermissionError):
                os.listdir(f"/proc/{daemon}/fd")
            with pytest.raises(DaemonError, match="not a folder of yours"):
                Loader(config(photos, workers=1))
            try:
                return "another user" in reply_to(address, encode(Stop()))
            except (PermissionError, ConnectionError):
                return True

        if not (child := os.fork()):
            try:
                os._exit(not is_kept_out())
            finally:
                traceback.print_exc()
                os._exit(2)
        status = os.waitpid(child, 0)[1]
        runtime_folder.chmod(0o700)
        assert status == 0 and len(take(loader, 8)) == 8 and loader.stats()["pid"] == daemon


BOMB = "a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 8}]\n" for n in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [("#" * (2 << 20), "larger than the limit"), ("[" * 100_000, "nested more"), (BOMB, "values"), (MERGES, "Error: ")],
    ids=["size", "nesting", "aliases", "merges"],
)
def test_a_config_beyond_the_limits_is_refused_under_a_cap_on_memory_and_time(tmp_path, content, message):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    (tmp_path / "a.yaml").write_text(content)
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [*PREFETCHD, "check", tmp_path / "a.yaml"]
    result = subprocess.run(command, preexec_fn=cap, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_tiny_dev_shm_is_enough(photos):
    unshare = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    settings = config(photos, workers=1, transforms=[{"type": "resize", "size": 1200}])
    assert run(*unshare, *trainer(settings, 2), input="\n").split()[:2] == undisturbed(settings, 2)


@pytest.fixture
def limited(spawn):
    """Starts a command in a new cgroup, below our own, with so many MB."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    parent = f"memory{own['memory']}" if "memory" in own else own.get("", "/").lstrip("/")
    group = Path("/sys/fs/cgroup", parent, f"prefetchd-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs a writable cgroup")

    def start(megabytes, *command):
        limit = group / ("memory.limit_in_bytes" if "memory" in own else "memory.max")
        if not limit.exists():
            pytest.skip("needs the cgroup's memory controller")
        limit.write_text(str(megabytes << 20))
        return spawn("sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "-", *command, stderr=subprocess.PIPE)

    yield start
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


@pytest.mark.slow
def test_short_memory_means_less_prefetching_and_the_same_bytes(photos, limited):
    settings = config(photos, workers=2, runtime={"depth": 16}, transforms=[{"type": "resize", "size": 1000}])
    job = limited(600, *trainer(settings, 12))  # 18 shards of 48 MB would not fit
    output, errors = job.communicate("\n")
    assert output.split()[:12] == undisturbed(settings, 12), errors


@pytest.mark.slow
def test_a_shard_that_cannot_fit_is_refused_with_its_size_and_the_setting_to_lower(photos, limited):
    settings = config(photos, 16, workers=1, transforms=[{"type": "resize", "size": 2000}])
    job = limited(400, *trainer(settings, 1))
    errors = job.communicate("\n")[1]
    assert job.returncode == 1 and "768,000,064 bytes" in errors and "Lower streams.train.batch_size" in errors


@pytest.mark.filterwarnings("ignore:.*duplicate boxes")
@pytest.mark.slow
def test_a_workers_memory_does_not_grow_with_the_annotations(shapes, tmp_path):
    def private_mb(objects):
        annotations = ",".join(f'{{"image_id":{n // 8},"category_id":1,"bbox":[1,1,9,9]}}' for n in range(objects))
        images = ",".join(f'{{"id":{n},"file_name":"000.jpg"}}' for n in range(objects // 8))
        (file := tmp_path / f"{objects}.json").write_text(f'{{"images":[{images}],"annotations":[{annotations}]}}')
        with Loader(config(shapes | {"annotations": str(file)}, workers=1, order={"type": "shuffle"})) as loader:
            assert len(take(loader, 20)) == 20 and worker_pids(loader)
            return loader.stats()["workers"][0]["private_mb"]

    assert private_mb(400_000) - private_mb(40_000) < 4


def test_import_prefetch_and_the_daemon_load_no_heavy_library():
    script = "import sys, prefetch, prefetch.daemon.server; print(*sys.modules)"
    assert not {"cv2", "h5py", "torch", "ray", "PIL"} & set(run(sys.executable, "-c", script).split())


def test_each_floor_imports_only_those_below_it():
    script = "from importlinter.cli import lint_imports_command; lint_imports_command(['--no-cache'])"
    assert "3 kept, 0 broken" in run(sys.executable, "-c", script)
