"""A Ray cluster with a node on each machine of a `Network`."""

import secrets
import sys

from tests.kit import wait_for


class Cluster:
    def __init__(self, network, spawn, folder):
        self.address = f"{network.addresses[0]}:6379"
        self._network, self._spawn, self._folder = network, spawn, folder
        self._token = secrets.token_hex(32)

    def inside(self, machine):
        """What to put before a command."""
        variables = {
            "HOME": self._folder,
            "RAY_TMPDIR": self._folder,
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_DEDUP_LOGS": 0,
            "GLOO_SOCKET_IFNAME": "cable",
            "PYTHONUNBUFFERED": 1,
        }
        return [*self._network.inside(machine), "env", *(f"{name}={value}" for name, value in variables.items())]

    def start_node(self, machine, cores):
        role = ["--address", self.address] if machine else ["--head", "--include-dashboard=false"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *role]
        command += ["--node-ip-address", self._network.addresses[machine], "--num-cpus", cores]
        log = self._folder / f"node{machine}.log"
        with log.open("w") as file:
            node = self._spawn(
                *self.inside(machine), *command, "--object-store-memory", 100 << 20, stdout=file, stderr=file, cwd="/"
            )
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 120)
        assert node.poll() is None, log.read_text()
        return node
