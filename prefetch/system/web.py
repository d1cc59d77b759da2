"""Plain HTTP. It reads from web servers, and carries the reads of the other schemes too.

An answer counts only once it is known to be the file, whole, or the very part that was asked for.
That is why fsspec does not read here. It takes a login page, half a body, or the whole file in place of a part for the
right bytes, without an error. Importing its HTTP client also costs each worker 0.3 s and 15 MB.
"""

import hashlib
import re
import threading
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple
from urllib.parse import unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse as Response

from prefetch.errors import ConfigError
from prefetch.system.retries import PassingError
from prefetch.system.storage_client import (
    Content,
    Headers,
    Span,
    Stamp,
    StorageClient,
    checked_size,
    missing,
    range_header,
    status_error,
    unlikely_to_pass,
    version_of,
)
from prefetch.system.threads import THREADS
from prefetch.system.url_secrets import shown

SILENCE = 15.0  # seconds that a server may take to connect or to send more, as s3fs allows

_MOST_REDIRECTS = 10
_MOST_COPIES = 8
_MOST_REMEMBERED = 4096  # servers or URLs
_SMALL = 4 << 20  # bytes, up to which a copy stays in memory
_LARGEST_HASHED = 32 << 20
_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|title|h1|!--)", re.IGNORECASE)
_NO_IMAGE = re.compile(rb"\s*([<{]|$)")
_IMAGE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of JPEG and PNG


class _Copy(NamedTuple):
    """A whole file, as a server gave it."""

    file: IO[bytes]
    size: int
    version: int | None

    def content(self, span: Span) -> Content:
        start, stop = span or (0, self.size)
        self.file.seek(start)
        return Content(self.file.read(stop - start), self.size, self.version)


class _PageError(PassingError):
    """A web page has come in place of the file, with the status of success."""


def origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2]


def _login(url: str, header: str) -> dict[str, str]:
    user = urlsplit(url).netloc.rpartition("@")[0]
    pair = user if ":" in user else f"{user}:"
    return {header: f"Basic {b64encode(unquote_to_bytes(pair)).decode()}"} if user else {}


def _is_encoded(response: Response) -> bool:
    return response.headers.get("Content-Encoding", "") not in ("", "identity")


def _is_typed_as_a_page(response: Response) -> bool:
    return response.headers.get("Content-Type", "").startswith("text/html")


def _version(response: Response) -> int | None:
    return version_of(response.headers.get("ETag") or response.headers.get("Last-Modified"))


def _stated_stamp(response: Response) -> Stamp:
    """None if the headers cannot be relied on, so that the file has to be read."""
    length, version = response.headers.get("Content-Length", ""), _version(response)
    size = int(length) if length.isdecimal() else 0
    if not size or _is_encoded(response) or _is_typed_as_a_page(response):
        return None
    return (size, version or 0) if version or size > _LARGEST_HASHED else None


def _remember(recent: dict[str, str], key: str, value: str) -> None:
    if len(recent) >= _MOST_REMEMBERED:
        recent.clear()
    recent[key] = value


class Web(StorageClient):
    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._pool_via = cache(self._new_pool)
        self._proxy_for = lru_cache(_MOST_REMEMBERED)(self._find_proxy)
        self._copies: dict[tuple[str, Stamp], _Copy] = {}  # of the latest files whose server gives no parts
        self._copying = threading.Lock()
        self._without_ranges: set[str] = set()
        self._witnesses: dict[str, str] = {}  # an image that each server has given, and under "" the latest of all
        self._redirects: dict[str, str] = {}

    @staticmethod
    def _find_proxy(scheme: str, host: str) -> str:
        proxy = "" if proxy_bypass(host) else getproxies().get(scheme, "")
        return f"http://{proxy}" if proxy and "://" not in proxy else proxy

    @staticmethod
    def _new_pool(proxy: str) -> urllib3.PoolManager:
        if not proxy:
            return urllib3.PoolManager(THREADS, maxsize=2 * THREADS)
        login = _login(proxy, "Proxy-Authorization")
        return urllib3.ProxyManager("://".join(origin(proxy)), THREADS, proxy_headers=login, maxsize=2 * THREADS)

    @contextmanager
    def request(self, method: str, url: str, headers: Headers, silence: float = 0) -> Iterator[Response]:
        """The answer after all redirects, with its body unread. Credentials go only to the server that they are for."""
        headers = {"Accept-Encoding": "identity", "User-Agent": "prefetchd", **headers}
        for _ in range(_MOST_REDIRECTS):
            scheme, host = origin(url)
            if "@" in url:
                headers |= _login(url, "Authorization")
                url = urlsplit(url)._replace(netloc=host).geturl()
            response = self._pool_via(self._proxy_for(scheme, host)).urlopen(
                method,
                url,
                headers=headers,
                redirect=False,
                retries=False,
                timeout=silence or SILENCE,
                preload_content=False,
            )
            try:
                if not (location := response.get_redirect_location()):
                    response.url = url
                    yield response
                    return
            finally:
                if response.length_remaining is not None and response.length_remaining < 1 << 16:
                    response.drain_conn()  # which keeps the connection
                response.close()
                response.release_conn()
            url = urljoin(url, location)
            if origin(url) != (scheme, host):
                headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
        raise unlikely_to_pass(url, "too many redirects")

    @contextmanager
    def success(self, url: str, headers: Headers) -> Iterator[Response]:
        """The answer to a GET, unless its status is an error."""
        with self.request("GET", url, headers) as response:
            if response.status not in (200, 206):
                raise status_error(url, response.status, response.headers)
            yield response

    def head(self, url: str) -> Stamp:
        """A small file whose server tells no version is known by a hash of its bytes."""
        with self.request("HEAD", url, {}) as response:
            if response.status == 200 and (stamp := _stated_stamp(response)):
                return stamp
            if response.status in (429, 503):  # other errors may only mean that it takes no HEAD, as a signed URL
                raise status_error(url, response.status, response.headers)
        with self._judging_pages(url), self.success(url, {}) as response:
            if stamp := _stated_stamp(response):
                return stamp
            copy = self._whole(url, {}, response, None, _PAGE)
        with self._copying:
            self._keep(url, stamp := (copy.size, copy.version or 0), copy)
        return stamp

    def get(self, url: str, expected: Stamp, span: Span, headers: Headers | None = None) -> Content:
        if (url, expected) in self._copies:
            with self._copying, suppress(KeyError):
                return self._copies[url, expected].content(span)
        if span:
            return self._part(url, expected, span, headers or {})
        if expected:
            with self.success(url, headers or {}) as response:
                return self._whole(url, headers or {}, response, expected, _PAGE).content(None)
        with self._judging_pages(url), self.success(url, headers or {}) as response:
            content = self._whole(url, headers or {}, response, None, _NO_IMAGE).content(None)
        for server in ("", origin(url)[1]) if not headers else ():
            _remember(self._witnesses, server, url)
        return content

    def get_unchanging(self, url: str, expected: Stamp, span: Span, headers: Headers) -> Content:
        """For a URL whose bytes never change. Later parts are read straight from where it redirects to."""
        if span and (target := self._redirects.get(url)):
            with suppress(ConfigError, FileNotFoundError):  # its signature has run out
                return self.get(target, expected, span, headers if origin(target) == origin(url) else {})
            self._redirects.pop(url, None)
        return self.get(url, expected, span, headers)

    def lacks_ranges(self, url: str) -> bool:
        return url in self._without_ranges

    def upload(self, file: str, url: str) -> None:
        raise ConfigError(f"{shown(url)} is on a web server, where nothing can be stored. Leave out --beside-data.")

    def _part(self, url: str, expected: Stamp, span: Span, headers: Headers) -> Content:
        with self.success(url, {**headers, **range_header(span)}) as response:
            content_range = response.headers.get("Content-Range")
            if response.status == 200 and content_range is None:
                return self._part_of_a_copy(url, expected, span, headers, response)
            if not _is_encoded(response):
                if response.url != url and response.url:
                    _remember(self._redirects, url, response.url)
                data = response.read()
                return Content(data, checked_size(data, span, content_range), _version(response))
        with self.success(url, headers) as response:  # a part of compressed bytes is of no use
            return self._part_of_a_copy(url, expected, span, headers, response)

    def _part_of_a_copy(self, url: str, expected: Stamp, span: Span, headers: Headers, response: Response) -> Content:
        with self._copying:
            copy = self._copies.get((url, expected)) or self._whole(url, headers, response, expected, _PAGE)
            if expected and copy.size == expected[0] and (headers or (copy.version or 0) == expected[1]):
                self._keep(url, expected, copy)
                self._without_ranges.add(url)
            return copy.content(span)

    def _keep(self, url: str, stamp: Stamp, copy: _Copy) -> None:
        self._copies[url, stamp] = copy
        if len(self._copies) > _MOST_COPIES:
            self._copies.pop(next(iter(self._copies))).file.close()

    def _whole(self, url: str, headers: Headers, response: Response, expected: Stamp, page: re.Pattern[bytes]) -> _Copy:
        """An answer without a length may have been cut anywhere, so it is fetched until something shows its end."""
        has_length = response.length_remaining is not None or getattr(response, "chunked", False)
        longest = _downloaded(response, page)
        times_seen = 1
        while not (has_length or expected or _ends_as_an_image(longest)):
            if times_seen == (6 if longest.size < _SMALL else 2):
                break
            with self.success(url, headers) as again:
                copy = _downloaded(again, page)
            if copy.size > longest.size:
                longest, times_seen = copy, 0
            times_seen += copy.size == longest.size
        return longest

    @contextmanager
    def _judging_pages(self, url: str) -> Iterator[None]:
        """A page in place of a file is a dead link only if an image that came before still comes."""
        try:
            yield
        except _PageError as error:
            witness = self._witnesses.get(origin(url)[1]) or self._witnesses.get("")
            with suppress(Exception):
                if witness:
                    with self.success(witness, {}) as response:
                        _downloaded(response, _NO_IMAGE)
                    error.if_it_lasts = missing(url, "Its server gives a web page in its place")
            raise


def _downloaded(response: Response, page: re.Pattern[bytes]) -> _Copy:
    """Raises if the body begins like `page`, unless the headers show that a stored file does so."""
    version = _version(response)
    start = response.read(_SMALL)
    if page.match(start) and (version is None or _is_typed_as_a_page(response)):
        raise _PageError("it gives a web page or nothing in place of the file")
    file = SpooledTemporaryFile(_SMALL)  # noqa: SIM115 (the copy owns it)
    file.write(start)
    while piece := response.read(_SMALL):
        file.write(piece)
    size = file.tell()
    if response.status == 206 and response.headers.get("Content-Range") != f"bytes 0-{size - 1}/{size}":
        raise PassingError("it gives a part in place of the file")
    if version is None and size <= _LARGEST_HASHED:
        file.seek(0)
        version = version_of(hashlib.file_digest(file, "sha1").hexdigest())
    return _Copy(file, size, version)


def _ends_as_an_image(copy: _Copy) -> bool:
    return copy.content((max(copy.size - 8, 0), copy.size)).data.endswith(_IMAGE_ENDS)
