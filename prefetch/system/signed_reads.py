"""Reads from S3 by signed URLs and plain HTTP, which takes a third of the CPU time that the S3 client needs.

It only knows success. Whatever fails is left to the client, which follows redirects and knows the errors.
"""

import importlib
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from prefetch.system.threads import THREADS

_RENEWAL = 120  # seconds, after which a URL is signed again. Temporary credentials are renewed well before they end.
_MOST_FAILURES = 16  # in a row. Then it rests until the next renewal.


class SignedReads:
    def __init__(self, sign: Callable[[str, int], str]) -> None:
        """`sign` takes an s3:// URL and its life in seconds."""
        urllib3 = importlib.import_module("urllib3")  # the S3 client depends on it
        self._pool = urllib3.PoolManager(maxsize=2 * THREADS, retries=False, timeout=urllib3.Timeout(connect=2, read=5))
        self._signed = lru_cache(4096)(lambda url, period: sign(url, 8 * _RENEWAL))
        self._needs_proxy = lru_cache(lambda scheme, host: scheme in getproxies() and not proxy_bypass(host))
        self._failures, self._period = 0, 0

    def get(self, url: str, headers: Mapping[str, str]) -> tuple[bytes, Mapping[str, str]] | None:
        """The body and the headers of the answer."""
        if self._period != (period := int(time.time() // _RENEWAL)):
            self._failures, self._period = 0, period
        if self._failures >= _MOST_FAILURES:
            return None
        with suppress(Exception):
            if not self._needs_proxy(*urlsplit(signed := self._signed(url, period))[:2]):
                answer = self._pool.request("GET", signed, headers=headers, decode_content=False)
                if answer.status in (200, 206) and len(answer.data) == int(answer.headers["Content-Length"]):
                    self._failures = 0
                    return answer.data, answer.headers
        self._failures += 1
        return None
