"""Two machines, as network namespaces joined by a cable and with no route out."""

import secrets
import subprocess

from tests.kit import run


class Network:
    addresses = ("10.77.0.1", "10.77.0.2")

    def __init__(self):
        self.names = [f"prefetchd-{secrets.token_hex(4)}" for _ in self.addresses]

    def connect(self):
        for name in self.names:
            run("ip", "netns", "add", name)
        run("ip", "-n", self.names[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", self.names[1])
        for name, address in zip(self.names, self.addresses, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                run("ip", "-n", name, "link", "set", device, "up")

    def inside(self, machine):
        """What to put before a command."""
        return ["nsenter", f"--net=/run/netns/{self.names[machine]}"]

    def link(self, state):
        run("ip", "-n", self.names[1], "link", "set", "cable", state)

    def throttle(self, rate):
        limit = ["tbf", "rate", rate, "burst", "32kb", "latency", "1s"]
        run("tc", "-n", self.names[1], "qdisc", "replace", "dev", "cable", "root", *limit)

    def close(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
