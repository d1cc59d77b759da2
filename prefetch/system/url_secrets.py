"""A URL in a list or a table may hold a password, or a token in its query. Only its request may see those."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable

_PASSWORD = re.compile(r"^(https?://)[^/?]*@")
_QUERY_IN_TEXT = re.compile(r"(https?://[^\s?]*|(?<=\S)(?=\?[\w.-]+=))\?\S*?(?=[.,:;)'\"]*(?:\s|$))")
_PASSWORD_IN_TEXT = re.compile(r"(https?://)[^/?\s]*@")
_WITH_SECRET = re.compile(rb'https?://(?:[^/?\s"\0]*@|(?:(?!https?://)[^?"\0\n])*+\?)')
_SIGNING = re.compile(r"x-amz-|x-goog-|.*(token|sig|expires|policy|key-pair|accessid|accesskey)", re.IGNORECASE)


def shown(path: str) -> str:
    """A path or a URL, for a message."""
    if not path.startswith(("http://", "https://")):
        return path
    return _PASSWORD.sub(r"\1", path).partition("?")[0]


def has_secret(path: str) -> bool:
    return shown(path) != path


def holds_secret(data: bytes | memoryview) -> bool:
    """Whether there is such a URL anywhere among these bytes."""
    return _WITH_SECRET.search(data) is not None


def without_secrets(text: str) -> str:
    """A message, whose URLs are as `shown` gives them."""
    return _PASSWORD_IN_TEXT.sub(r"\1", _QUERY_IN_TEXT.sub(r"\1", text))


def public_name(path: str) -> str:
    """A sample's name. A hash stands for the part of the query that chooses the image, such as `id=7`."""
    if not has_secret(path):
        return path
    parameters = path.partition("?")[2].split("&")
    return _marked(path, "&".join(one for one in parameters if not _SIGNING.match(one.partition("=")[0])))


def public_names(paths: Iterable[str]) -> dict[str, str]:
    """Each path's plainest name that no other query shares, so that signing the URLs anew renames as few as can be."""
    alike = defaultdict(list)
    for path in dict.fromkeys(paths):
        alike[shown(path)].append(path)
    names: dict[str, str] = {}
    for bare, group in alike.items():
        group_names = [bare] if len(group) == 1 else list(map(public_name, group))
        if len(set(group_names)) < len(group):
            group_names = [_marked(path, path.partition("?")[2]) for path in group]
        names.update(zip(group, group_names, strict=True))
    return names


def _marked(url: str, query: str) -> str:
    mark = hashlib.blake2b(query.encode(errors="surrogateescape"), digest_size=6).hexdigest()
    return f"{shown(url)}#{mark}" if query else shown(url)
