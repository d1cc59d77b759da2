"""Imitates a network file system in each Python process that has this folder on its path.

With SLOW_STORAGE=20:/data, opening a file under /data takes 20 ms.
"""

import os
import sys
import time

milliseconds, _, folder = os.environ["SLOW_STORAGE"].partition(":")


def _delay(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open" and str(arguments[0]).startswith(folder):
        time.sleep(float(milliseconds) / 1000)


sys.addaudithook(_delay)
