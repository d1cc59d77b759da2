"""Repositories behind hf://. A branch is looked up once for each index, and all else is asked of that commit.

So a push changes nothing for a run: its workers adopt the index's commits.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from prefetch.errors import ConfigError
from prefetch.system.retries import PassingError
from prefetch.system.storage_client import Content, Entries, Span, Stamp, StorageClient, missing, version_of

_heads: dict[str, str] = {}  # the commit that each branch was at when it was last looked up
_commits: dict[str, list[str]] = {}  # all that this process's indexes have of each branch


def forget_heads() -> None:
    """The next stamp is of the repository as it is now."""
    _heads.clear()


def known_commits() -> dict[str, list[str]]:
    return {branch: list(hashes) for branch, hashes in _commits.items()}


def adopt(commits: Mapping[str, Sequence[str]]) -> None:
    """Takes over the commits at which an index was made."""
    for branch, hashes in commits.items():
        _commits[branch] = list(dict.fromkeys([*_commits.get(branch, ()), *hashes]))


def _repository(place: Any) -> str:
    """As URLs name it."""
    return place.repo_id if place.repo_type == "model" else f"{place.repo_type}s/{place.repo_id}"


def _branch(place: Any) -> str:
    return f"{_repository(place)}@{place.revision}"


class Hub(StorageClient):
    """huggingface_hub lists. Its own reads would fetch 5 MiB ahead, and each would count towards the Hub's limit."""

    def __init__(self, scheme: str) -> None:
        from prefetch.system.web import Web

        super().__init__(scheme)
        self._web = Web(scheme)
        self._folders: dict[str, Entries] = {}  # by their paths, which name a commit

    def _place(self, url: str) -> Any:
        """The repository, the revision and the path within it."""
        place = self.file_system().resolve_path(url)
        if not hasattr(place, "repo_id"):
            raise ConfigError(
                f"{url} is in a bucket, which has no commits to keep a run's data the same. Use a repository."
            )
        return place

    def _head_commit(self, place: Any) -> str:
        if (commit := _heads.get(branch := _branch(place))) is None:
            files = self.file_system()
            api = importlib.import_module("huggingface_hub").HfApi(files.endpoint, files.token)
            info = api.repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type, timeout=15)
            commit = _heads.setdefault(branch, info.sha)
            adopt({branch: [commit]})
        return str(commit)

    def _entries(self, place: Any, commit: str, folder: str) -> Entries:
        path = f"{_repository(place)}@{commit}/{folder}".rstrip("/")
        if path not in self._folders:
            self._folders[path] = {
                one["name"].rpartition("/")[2]: (
                    (one["size"], version_of(one["blob_id"]) or 0) if one["type"] == "file" else None
                )
                for one in self.file_system().ls(path, detail=True)
                if one["name"] != path
            }
        return self._folders[path]

    def _stamp_at(self, place: Any, commit: str) -> Stamp:
        folder, _, name = place.path_in_repo.rpartition("/")
        try:
            return self._entries(place, commit, folder).get(name)
        except FileNotFoundError:
            return None

    def head(self, url: str) -> Stamp:
        place = self._place(url)
        return self._stamp_at(place, self._head_commit(place))

    def list_page(self, url: str, token: str) -> tuple[Entries, str]:
        place = self._place(url)
        return self._entries(place, self._head_commit(place), place.path_in_repo), ""

    def _commit_for(self, url: str, place: Any, expected: Stamp) -> str:
        """A process that has made indexes before and after a push tells their commits apart by the stamp."""
        known = _commits.get(_branch(place), [])
        if len(known) == 1 or (known and not expected):
            return known[-1]
        for commit in reversed(known or [self._head_commit(place)]):
            if not expected or self._stamp_at(place, commit) == expected:
                return commit
        raise missing(url)

    def get(self, url: str, expected: Stamp, span: Span) -> Content:
        place, files = self._place(url), self.file_system()
        commit = self._commit_for(url, place, expected)
        address = f"{files.endpoint}/{_repository(place)}/resolve/{commit}/{quote(place.path_in_repo)}"
        headers = importlib.import_module("huggingface_hub.utils").build_hf_headers(token=files.token)
        headers["User-Agent"] = headers.pop("user-agent", "prefetchd")
        data, size, _ = self._web.get_unchanging(address, expected, span, headers)
        if expected and size not in (None, expected[0]):
            raise PassingError("it gives other bytes than were asked for")
        return Content(data, None, None)
