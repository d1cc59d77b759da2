"""The clients for S3 and for Google Cloud Storage."""

import importlib
import json
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

from prefetch.system.retries import PassingError
from prefetch.system.storage_client import (
    Content,
    Entries,
    Headers,
    Span,
    Stamp,
    StorageClient,
    checked_size,
    range_header,
    status_error,
    version_of,
)
from prefetch.system.threads import THREADS
from prefetch.system.web import Web

_SIGNED_FOR = 120  # seconds, after which a URL is signed again. Temporary credentials are renewed well before they end.
_SIGNED_SILENCE = 5  # seconds
_MOST_SIGNED_FAILURES = 16  # in a row. Then signed URLs rest until they are next signed.


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _stamp(size: int | str, tag: object) -> Stamp:
    if (version := version_of(tag)) is None:
        raise PassingError("its answer is not that of a bucket")
    return int(size), version


def _entries(prefix: str, objects: Entries, folders: list[str]) -> Entries:
    """By their names after `prefix`. The key a//x.jpg lies in a subfolder of `a` whose name is empty."""
    files = {key[len(prefix) :]: stamp for key, stamp in objects.items() if key != prefix}
    return files | {folder[len(prefix) : -1]: None for folder in folders}


class S3(StorageClient):
    """It reads by signed URLs and plain HTTP, which takes a third of the CPU time that s3fs needs.

    What fails that way is left to s3fs, which follows a bucket to its region and knows the errors.
    """

    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._web = Web(scheme)
        self._signed: Callable[[str, int], str] = lru_cache(4096)(
            lambda url, period: self.file_system().url(url, 8 * _SIGNED_FOR)
        )
        self._signed_failures, self._period = 0, 0

    def options(self) -> dict[str, Any]:
        config = {
            "max_pool_connections": 2 * THREADS,
            "retries": {"total_max_attempts": 1},
            "response_checksum_validation": "when_required",
            "signature_version": "s3v4",
        }
        return {"config_kwargs": config}

    def head(self, url: str) -> Stamp:
        facts = self.file_system().info(url)
        return _stamp(facts["size"], facts.get("ETag")) if facts["type"] == "file" else None

    def list_page(self, url: str, token: str) -> tuple[Entries, str]:
        bucket, prefix = _bucket_and_key(f"{url}/")
        files = self.file_system()
        more = files.req_kw | ({"ContinuationToken": token} if token else {})
        page = files.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **more)
        if "Name" not in page and "IsTruncated" not in page:  # a web page would pass for an empty folder
            raise PassingError("its answer is not that of a bucket")
        objects = {one["Key"]: (one["Size"], version_of(one.get("ETag")) or 0) for one in page.get("Contents", ())}
        folders = [one["Prefix"] for one in page.get("CommonPrefixes", ())]
        return _entries(prefix, dict(objects), folders), page.get("NextContinuationToken", "")

    def get(self, url: str, expected: Stamp, span: Span) -> Content:
        data, headers = self._get_by_signed_url(url, span) or self._get_by_s3fs(url, span)
        if (version := version_of(headers.get("etag"))) is None:
            raise PassingError("its answer is not that of a bucket")
        return Content(data, checked_size(data, span, headers.get("content-range")), version)

    def _get_by_signed_url(self, url: str, span: Span) -> tuple[bytes, Headers] | None:
        if self._period != (period := int(time.time() // _SIGNED_FOR)):
            self._signed_failures, self._period = 0, period
        if self._signed_failures >= _MOST_SIGNED_FAILURES:
            return None
        try:
            with self._web.request("GET", self._signed(url, period), range_header(span), _SIGNED_SILENCE) as response:
                if response.status not in (200, 206) or response.length_remaining is None:
                    raise status_error(url, response.status, response.headers)
                data = response.read(decode_content=False)
        except Exception as error:
            if isinstance(error, PassingError) and error.retry_after:
                raise
            self._signed_failures += 1
            return None
        self._signed_failures = 0
        return data, response.headers

    def _get_by_s3fs(self, url: str, span: Span) -> tuple[bytes, Headers]:
        (bucket, key), files = _bucket_and_key(url), self.file_system()
        answer = files.call_s3("get_object", Bucket=bucket, Key=key, **range_header(span), **files.req_kw)
        data = importlib.import_module("fsspec.asyn").sync(files.loop, answer["Body"].read)
        return data, answer["ResponseMetadata"]["HTTPHeaders"]


class GoogleStorage(StorageClient):
    """gcsfs gives the endpoint and the credentials. Its own requests would repeat each failure for half a minute."""

    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._web = Web(scheme)

    def _request(self, url: str, address: str, query: Headers, span: Span = None) -> tuple[bytes, Headers]:
        files, headers = self.file_system(), range_header(span)
        files.credentials.apply(headers)
        if payer := files.requester_pays:
            query = {**query, "userProject": payer if isinstance(payer, str) else files.project}
        # Accepting gzip gives an object that is stored so as it is, with the size that it was listed with.
        headers["Accept-Encoding"] = "gzip" if "alt" in query else "identity"
        with self._web.request("GET", f"{address}?{urlencode(query)}".rstrip("?"), headers) as response:
            if response.status == 401:  # gcsfs goes on without credentials if it finds none at first
                raise self.late_credentials(url)
            if response.status not in (200, 206):
                raise status_error(url, response.status, response.headers)
            return response.read(decode_content=False), response.headers

    def _objects(self, bucket: str) -> str:
        return f"{self.file_system().base}b/{quote(bucket)}/o"

    def head(self, url: str) -> Stamp:
        bucket, key = _bucket_and_key(url)
        if not key:
            return None
        facts = json.loads(self._request(url, f"{self._objects(bucket)}/{quote(key, safe='')}", {})[0])
        return _stamp(facts["size"], facts.get("generation") or facts.get("etag"))

    def list_page(self, url: str, token: str) -> tuple[Entries, str]:
        bucket, prefix = _bucket_and_key(f"{url}/")
        query = {"prefix": prefix, "delimiter": "/"} | ({"pageToken": token} if token else {})
        page = json.loads(self._request(url, self._objects(bucket), query)[0])
        objects = {
            one["name"]: _stamp(one["size"], one.get("generation") or one.get("etag")) for one in page.get("items", ())
        }
        return _entries(prefix, objects, page.get("prefixes", [])), page.get("nextPageToken", "")

    def get(self, url: str, expected: Stamp, span: Span) -> Content:
        bucket, key = _bucket_and_key(url)
        address = self._objects(bucket).replace("/storage/v1/", "/download/storage/v1/", 1)
        data, headers = self._request(url, f"{address}/{quote(key, safe='')}", {"alt": "media"}, span)
        size = checked_size(data, span, headers.get("content-range"))
        if (version := version_of(headers.get("x-goog-generation"))) and (expected or "content-length" in headers):
            return Content(data, size, version)
        now = self.head(url)
        if not now or size not in (None, now[0]):
            raise PassingError("its answer is not that of a bucket")
        return Content(data, *now)
