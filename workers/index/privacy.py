"""Keeps what we store on a local disk to its user alone: folders get the mode 700, and files 600."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FILE_MODE = 0o600


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, FILE_MODE)


def make_private_folder(folder: Path, is_ours: Callable[[str], bool] = lambda name: True) -> None:
    """Makes the folder, or closes one that is there, and its files, to others.

    `is_ours` tells our files by their names. A folder that also holds others, as /tmp does, keeps its mode.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if os.name != "posix" or not _is_open_to_others(folder.stat()):
        return
    names = os.listdir(folder)
    for name in filter(is_ours, names):
        with suppress(OSError):  # it was deleted meanwhile
            if stat.S_ISREG((status := (folder / name).lstat()).st_mode) and _is_open_to_others(status):
                (folder / name).chmod(FILE_MODE)
    if all(map(is_ours, names)) and not folder.stat().st_mode & stat.S_ISVTX:
        with suppress(OSError):  # the disk is read-only, or has no modes
            folder.chmod(0o700)


def _is_open_to_others(status: os.stat_result) -> bool:
    """What the user has made read-only was published on purpose, and what another user owns is not ours to change."""
    is_in_our_care = status.st_uid == os.geteuid() and status.st_mode & stat.S_IWUSR
    return bool(is_in_our_care and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO))
