"""Object storage and web servers: one function for each request, with retries and errors in our own words.

An object's stamp is its size and a hash of its ETag. No client's error is passed on, since it may hold a key.
Each function raises FileNotFoundError, ConfigError if access is refused, or ConnectionError if a fault lasts.
"""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

from prefetch.errors import ConfigError, SampleError
from prefetch.system.hub import Hub
from prefetch.system.retries import PassingError
from prefetch.system.storage_client import Entries, StorageClient, refused, status_error, unlikely_to_pass
from prefetch.system.storage_client import Stamp as Stamp
from prefetch.system.storage_client import missing as missing
from prefetch.system.storage_client import number_of as number_of
from prefetch.system.url_secrets import shown

T = TypeVar("T")

_URL = re.compile(r"(s3|gs|hf|https?)://")
# The libraries' errors are told by their names, since any of those libraries may be absent.
_NO_CREDENTIALS_YET = ("NoCredentialsError", "ExpiredToken", "TokenRefreshRequired")
_REFUSALS = ("PartialCredentialsError", "ProfileNotFound", "GatedRepoError", "NonRetryableError")
_LIKELY_TO_LAST = ("ValueError", "ParamValidationError", "LocationParseError", "SSLError", "HfUriError", "HttpError")


def is_url(path: object) -> bool:
    return _URL.match(str(path)) is not None


def can_be_listed(url: str) -> bool:
    return not url.startswith("http")


def changed(path: str) -> SampleError:
    return SampleError(f"{shown(path)} has changed while in use. Make a new Loader, or restart the daemon.")


@cache
def _client(scheme: str, process: int) -> StorageClient:
    """A fork needs one of its own."""
    from prefetch.system.buckets import S3, GoogleStorage  # local data is spared the import of urllib3
    from prefetch.system.web import Web

    classes: dict[str, type[StorageClient]] = {"s3": S3, "gs": GoogleStorage, "hf": Hub}
    return classes.get(scheme, Web)(scheme)


def _client_for(url: str) -> StorageClient:
    return _client(url.partition(":")[0], os.getpid())


def _in_our_words(error: Exception, url: str, client: StorageClient) -> Exception:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if isinstance(response, dict):  # botocore's
        facts = response.get("ResponseMetadata", {})
        name, status = response.get("Error", {}).get("Code"), facts.get("HTTPStatusCode")
        headers = facts.get("HTTPHeaders", {})
    else:
        name, status = type(error).__name__, getattr(response, "status_code", None)
        headers = getattr(response, "headers", {})
    if name in _NO_CREDENTIALS_YET:
        return client.late_credentials(url)
    if isinstance(error, FileNotFoundError):
        return missing(url, error.strerror) if error.errno and error.strerror else missing(url)
    if isinstance(error, PermissionError) or name in _REFUSALS:
        return refused(url)
    if status:
        return status_error(url, status, headers)
    return unlikely_to_pass(url, name) if name in _LIKELY_TO_LAST else PassingError(name)


def _requested(url: str, request: Callable[[StorageClient], T], is_optional: bool = False) -> T:
    client = _client_for(url)

    def attempt() -> T:
        try:
            return request(client)
        except (PassingError, SampleError, ConfigError):
            raise
        except Exception as error:
            ours = _in_our_words(error, url, client)
        raise ours  # out here, so that it keeps no link to the library's

    return client.retrier.run(url, attempt, is_optional)


def head(url: str) -> Stamp:
    """None for a folder too."""
    try:
        return _requested(url, lambda client: client.head(url))
    except FileNotFoundError:
        return None


def read_optional(url: str) -> bytes:
    """A file that is rarely there. Many web servers answer with a page or an error then, which is not waited out."""
    stamp = _requested(url, lambda client: client.head(url), is_optional=not can_be_listed(url))
    if stamp is None:
        raise missing(url)
    return read(url, stamp)


def listing(url: str) -> Entries:
    """What lies right under `url` and one more slash, from all pages."""

    def page(token: str, client: StorageClient) -> tuple[Entries, str]:
        return client.list_page(url, token)

    entries: Entries = {}
    token = ""
    try:
        while True:
            found, token = _requested(url, partial(page, token))
            entries |= found
            if not token:
                return entries
    except FileNotFoundError:
        return {}


def folder_stamp(entries: Entries) -> Stamp:
    visible = sorted(item for item in entries.items() if not item[0].startswith("."))
    return (len(visible), number_of(repr(visible))) if visible else None


def read(url: str, expected: Stamp = None, start: int | None = None, stop: int | None = None) -> bytes:
    """The object, or a part of it. With `expected`, an object that has another stamp by now is an error."""
    span = None if start is None or stop is None else (start, stop)
    if span and start == stop:
        return b""
    if expected and span == (0, expected[0]):
        span = None
    if not expected:
        return _requested(url, lambda client: client.get(url, None, span).data)

    def attempt(client: StorageClient) -> bytes:
        try:
            data, size, version = client.get(url, expected, span)
            if size in (None, expected[0]) and version in (None, expected[1]):
                return data
        except Exception as error:
            if not isinstance(_in_our_words(error, url, client), FileNotFoundError):
                raise
        if client.head(url) != expected:
            raise changed(url)
        raise PassingError("it gives other bytes than it has listed")

    try:
        return _requested(url, attempt)
    except FileNotFoundError:
        raise changed(url) from None


def lacks_ranges(url: str) -> bool:
    """Whether its server has given the whole file when it was asked for a part."""
    return _client_for(url).lacks_ranges(url)


def upload(file: str, url: str) -> None:
    _requested(url, lambda client: client.upload(file, url))
