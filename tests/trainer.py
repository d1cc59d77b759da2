"""A trainer process. See `kit.trainer`."""

import json
import sys

import prefetch
from tests.kit import fingerprint

settings, steps, ranks = json.loads(sys.argv[1])
with prefetch.Loader(settings, **ranks) as loader:
    held = []
    for batch in loader.steps(steps):
        held = [*held[-1:], batch]
        print(fingerprint(batch), flush=True)
    print(loader.stats()["pid"], flush=True)
    sys.stdin.readline()
