"""Imitates a network file system in each Python process that has this folder on its path.

With SLOW_STORAGE=20:/data, each open, stat and listing under /data takes 20 ms.
"""

import os
import sys
import time

milliseconds, _, folder = os.environ["SLOW_STORAGE"].partition(":")


def _delay(path: object) -> None:
    if str(path).startswith(folder):
        time.sleep(float(milliseconds) / 1000)


def _slow_stat(path, *, stat=os.stat, **options):
    _delay(path)
    return stat(path, **options)


os.stat = _slow_stat
sys.addaudithook(lambda event, arguments: event in ("open", "os.scandir", "os.listdir") and _delay(arguments[0]))
