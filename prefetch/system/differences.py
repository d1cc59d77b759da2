"""Says how two descriptions of a stream differ: a checkpoint's and a config's, two ranks', or two machines'."""

from collections.abc import Mapping
from typing import Any

_SHOWN = 6


def differences(first: Mapping[str, Any], second: Mapping[str, Any], first_name: str, second_name: str) -> str:
    """Empty if there are none."""
    lines = [
        f"{key} is {first.get(key, 'not set')} {first_name} and {second.get(key, 'not set')} {second_name}"
        for key in first.keys() | second.keys()
        if key not in first or key not in second or first[key] != second[key]
    ]
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return "; ".join(sorted(lines)[:_SHOWN] + more)
