"""What the clients of all schemes share: their interface, their errors and the checks of an answer."""

import errno
import hashlib
import importlib
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from prefetch.errors import ConfigError
from prefetch.system.retries import PassingError, Retrier
from prefetch.system.url_secrets import shown

Stamp = tuple[int, int] | None  # a file's size and time of last change, or None if it is absent
Span = tuple[int, int] | None  # the first byte and the one after the last, or None for all
Entries = dict[str, Stamp]  # what lies right in a folder, with None for a subfolder
Headers = Mapping[str, str]

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")
_RENEWAL = 0.5  # seconds, before which a client is not made again


class Content(NamedTuple):
    """The bytes that were asked for, and the halves of the whole object's stamp, as far as the answer tells them."""

    data: bytes
    size: int | None
    version: int | None


class StorageClient:
    """Each method makes one try, and raises PassingError if another is worth it."""

    def __init__(self, scheme: str) -> None:
        self.retrier = Retrier()
        self._scheme = scheme
        self._file_system: Any = None
        self._made_at = 0.0

    def head(self, url: str) -> Stamp:
        raise NotImplementedError

    def list_page(self, url: str, token: str) -> tuple[Entries, str]:
        """One page of a folder, and the token of the next if there is one."""
        raise ConfigError(f"{shown(url)} cannot be listed. Name the files, as in train-{{000..127}}.tar.")

    def get(self, url: str, expected: Stamp, span: Span) -> Content:
        raise NotImplementedError

    def upload(self, file: str, url: str) -> None:
        self.file_system().put_file(file, url)

    def lacks_ranges(self, url: str) -> bool:
        return False

    def options(self) -> dict[str, Any]:
        return {}

    def file_system(self) -> Any:
        """fsspec's, which finds the endpoint and the credentials."""
        if (found := self._file_system) is None:
            try:
                fsspec = importlib.import_module("fsspec")
                options = {"skip_instance_cache": True, "use_listings_cache": False} | self.options()
                found = fsspec.filesystem(self._scheme, **options)
            except ImportError:
                scheme = self._scheme
                raise ConfigError(f"{scheme}:// needs an extra: pip install 'prefetchd[{scheme}]'.") from None
            found.retries = 1  # the retries are ours
            self._file_system, self._made_at = found, time.monotonic()
        return found

    def late_credentials(self, url: str) -> PassingError:
        """A file system looks for credentials only once, so the next try gets a new one."""
        if time.monotonic() - self._made_at > _RENEWAL:
            self._file_system = None
        return PassingError("no credentials", if_it_lasts=refused(url))


def number_of(text: str) -> int:
    """A hash that fits an int64."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=7).digest())


def version_of(tag: object) -> int | None:
    """Of an ETag or the like. A server that compresses marks it as weak, or adds a suffix."""
    return number_of(str(tag).removeprefix("W/").strip('"').removesuffix("-gzip")) if tag else None


def missing(url: str, why: str = "No such object or bucket") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, why, shown(url))


def refused(url: str) -> ConfigError:
    return ConfigError(f"access to {shown(url)} is refused. The credentials are missing or wrong, or may not read it.")


def unlikely_to_pass(url: str, why: str) -> PassingError:
    return PassingError(why, if_it_lasts=ConnectionError(errno.EIO, f"The storage fails ({why})", shown(url)))


def status_error(url: str, status: int, headers: Headers) -> Exception:
    if status in (404, 410, 416):  # the last: it has no such bytes
        return missing(url)
    if status in (401, 403, 407):
        return refused(url)
    if status >= 500 or status in (408, 429):
        return PassingError(f"status {status}", _retry_after(headers))
    return unlikely_to_pass(url, f"status {status}")


def _retry_after(headers: Headers) -> float:
    import urllib3

    if used_up := re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", "")):  # as the Hugging Face Hub says it
        return float(used_up[1])
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers.get("retry-after", "0"))
    return 0


def range_header(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}


def checked_size(data: bytes, span: Span, content_range: str | None) -> int | None:
    """The whole object's size, if the answer tells it. Raises PassingError unless it holds the bytes of `span`."""
    if span is None and content_range is None:
        return len(data)
    if match := _CONTENT_RANGE.fullmatch(content_range or ""):
        start, stop, size = int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])
        if (start, stop) == (span or (0, size)) and len(data) == stop - start:
            return size
    raise PassingError("it gives other bytes than were asked for")
