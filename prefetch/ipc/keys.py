"""The CURVE keys that a daemon and its remote workers know each other by."""

import os
from pathlib import Path
from typing import NamedTuple

import zmq.auth

from prefetch.errors import ConfigError


class WorkerKeys(NamedTuple):
    daemon_public: bytes
    public: bytes
    secret: bytes


def make_keys(folder: Path) -> None:
    if any(folder.glob("*.key*")):
        raise ConfigError(f"{folder} already holds keys. Name another folder, or delete them first.")
    mask = os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for owner in ("daemon", "worker"):
            zmq.auth.create_certificates(folder, owner)
    finally:
        os.umask(mask)


def read_key(file: Path) -> tuple[bytes, bytes]:
    """The public key and, from a .key_secret file, the secret one."""
    try:
        public, secret = zmq.auth.load_certificate(file)
    except (OSError, ValueError):
        raise ConfigError(f"{file} is missing or no key. `prefetchd keys {file.parent}` makes the keys.") from None
    return public, secret or b""


def worker_keys(folder: Path) -> WorkerKeys:
    return WorkerKeys(read_key(folder / "daemon.key")[0], *read_key(folder / "worker.key_secret"))
