"""Object storage, through fsspec: one function for each request, with retries and errors in our own words.

An object's stamp is its size and a hash of its ETag. No client's error is passed on, since it may hold a key.
"""

import errno
import hashlib
import importlib
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from prefetch.errors import ConfigError, SampleError
from prefetch.system.threads import THREADS

T = TypeVar("T")

Stamp = tuple[int, int] | None  # a file's size and time of last change, or None if it is absent

_EXTRAS = {"s3": "s3", "gs": "gs", "hf": "hf", "https": "http", "http": "http"}
_URL = re.compile(rf"({'|'.join(_EXTRAS)})://")
_SECRETS = re.compile(r"(?<=://)[^/?]*@|\?.*")
_SILENCE = 15  # seconds that a web server may take to connect or to send more, as s3fs allows
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6)  # seconds before each new try
_VERSION_KEYS = ("ETag", "etag", "blob_id", "Last-Modified")
# The retries are ours, so that every scheme has them.
_S3 = {
    "max_pool_connections": 2 * THREADS,
    "retries": {"total_max_attempts": 1},
    "response_checksum_validation": "when_required",
    "signature_version": "s3v4",
}
_REFUSALS = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "GatedRepoError")


def is_url(path: object) -> bool:
    return _URL.match(str(path)) is not None


def can_be_listed(url: str) -> bool:
    return not url.startswith("http")


def shown(path: str) -> str:
    """For a message. A URL in a table or a list may hold a password, or a signature in its query."""
    return _SECRETS.sub("", path) if path.startswith("http") else path


def missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object or bucket", shown(url))


def changed(path: str) -> SampleError:
    return SampleError(f"{shown(path)} has changed while in use. Make a new Loader, or restart the daemon.")


@cache
def _client(scheme: str, process: int) -> Any:
    """A fork needs one of its own."""
    options: dict[str, Any] = {"config_kwargs": _S3} if scheme == "s3" else {}
    try:
        if scheme.startswith("http"):
            timeout = importlib.import_module("aiohttp").ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
            options["client_kwargs"] = {"timeout": timeout}
        fsspec = importlib.import_module("fsspec")
        client = fsspec.filesystem(scheme, skip_instance_cache=True, use_listings_cache=False, **options)
    except ImportError:
        raise ConfigError(f"{scheme}:// needs an extra: pip install 'prefetchd[{_EXTRAS[scheme]}]'.") from None
    client.retries = 1
    if scheme == "s3":
        from prefetch.system.signed_reads import SignedReads

        client.signed_reads = SignedReads(client.url)
    return client


def _requested(url: str, request: Callable[[Any], T]) -> T:
    """Raises FileNotFoundError, ConfigError if access is refused, or ConnectionError once the tries are used up."""
    client = _client(url.partition(":")[0], os.getpid())
    for pause in (*_PAUSES, None):
        try:
            return request(client)
        except SampleError:
            raise
        except Exception as error:
            # fsspec's HTTP client calls every failure a missing file.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and url.startswith("http") else None
            failure = cause or error
            response = getattr(failure, "response", None)
            status = getattr(failure, "status", None) or getattr(response, "status_code", None)
            if isinstance(failure, FileNotFoundError) or status == 404:
                raise missing(url) from None
            if isinstance(failure, PermissionError) or status in (401, 403) or type(failure).__name__ in _REFUSALS:
                raise ConfigError(
                    f"access to {shown(url)} is refused. The credentials are missing or wrong, or may not read it."
                ) from None
            why = f"The storage fails ({status or type(failure).__name__}) after {len(_PAUSES) + 1} tries"
        if pause:
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
    raise ConnectionError(errno.EIO, why, shown(url))


def _stamp(size: int | None, facts: Mapping[str, Any]) -> tuple[int, int]:
    version = next((str(facts[key]) for key in _VERSION_KEYS if facts.get(key)), "")
    return size or 0, number_of(version.strip('"'))


def number_of(text: str) -> int:
    """A hash that fits an int64."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=7).digest())


def head(url: str) -> Stamp:
    """None for a folder too."""
    try:
        facts = _requested(url, lambda client: client.info(url))
    except FileNotFoundError:
        return None
    return _stamp(facts["size"], facts) if facts["type"] == "file" else None


def listing(url: str) -> dict[str, Stamp]:
    """What lies right under a prefix, from all pages. Subfolders have None."""
    if not can_be_listed(url):
        raise ConfigError(f"{url} cannot be listed. Name the files, as in train-{{000..127}}.tar.")
    try:
        entries = _requested(url, lambda client: client.ls(url, detail=True))
    except FileNotFoundError:
        return {}
    own = url.partition("://")[2].strip("/")
    return {
        name.rpartition("/")[2]: _stamp(entry["size"], entry) if entry["type"] == "file" else None
        for entry in entries
        if (name := entry["name"].strip("/")) != own
    }


def folder_stamp(entries: dict[str, Stamp]) -> Stamp:
    shown = sorted(item for item in entries.items() if not item[0].startswith("."))
    return (len(shown), number_of(repr(shown))) if shown else None


def read(url: str, expected: Stamp = None, start: int | None = None, stop: int | None = None) -> bytes:
    """The object, or a part of it. With `expected`, an object that has another stamp by now is an error."""

    def from_s3(client: Any) -> tuple[bytes, Stamp]:
        """The answer itself tells the stamp, which saves a request."""
        part = {} if start is None or stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        if quick := client.signed_reads.get(url, part):
            data, facts = quick
        else:
            bucket, _, key = url.removeprefix("s3://").partition("/")
            answer = client.call_s3("get_object", Bucket=bucket, Key=key, **part)
            data = importlib.import_module("fsspec.asyn").sync(client.loop, answer["Body"].read)
            facts = {"ETag": answer.get("ETag"), "Content-Range": answer.get("ContentRange")}
        return data, _stamp(int((facts.get("Content-Range") or f"/{len(data)}").rpartition("/")[2]), facts)

    if start is not None and start == stop:
        return b""
    try:
        if url.startswith("s3://"):
            data, now = _requested(url, from_s3)
        else:
            data, now = _requested(url, lambda client: client.cat_file(url, start, stop)), expected and head(url)
    except OSError:
        if expected and head(url) != expected:
            raise changed(url) from None
        raise
    if expected and now != expected:
        raise changed(url)
    if start is not None and stop is not None and len(data) != stop - start:
        raise SampleError(f"The server of {shown(url)} does not give parts of a file (range requests).")
    return data


def upload(file: str, url: str) -> None:
    _requested(url, lambda client: client.put_file(file, url))
