"""Repositories behind hf://."""

from collections.abc import Mapping, Sequence


def adopt(commits: Mapping[str, Sequence[str]]) -> None:
    """Takes over the commits at which an index was made."""
