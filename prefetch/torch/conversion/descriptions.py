"""Describes a library's step by its settings. Datasets change their steps, or build new ones, even for each sample."""

import enum
from typing import Any, NamedTuple

import numpy as np
import torch

from prefetch.torch.conversion.steps import library_of

_PLAIN_VALUES = (int, float, str, type(None), enum.Enum, torch.dtype, type)
_NO_SETTINGS = {"params", "processors", "random_generator", "py_random", "seed", "training", "invalid_args"}
_HIDDEN_SETTINGS = {"_modules", "_forward_hooks"}
_MOST_KEPT = 1024


class _Description(NamedTuple):
    text: str
    step: Any  # which keeps its id in use
    settings: list[tuple[dict[str, Any], dict[str, Any]]]  # of it and the steps within: as they are, and as they were

    def still_holds(self) -> bool:
        try:
            return all(then.items() <= now.items() for now, then in self.settings)
        except (ValueError, RuntimeError):  # an array was replaced by another
            return False


_descriptions: dict[int, _Description] = {}  # by the ids of the steps


def description_of(step: Any) -> str:
    """The user's own steps are all alike, since we never look into them."""
    if not library_of(step):
        return ""
    description = _descriptions.get(id(step))
    if description is None or not description.still_holds():
        if len(_descriptions) >= _MOST_KEPT:
            _descriptions.clear()
        settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        description = _descriptions[id(step)] = _Description(repr(_values(step, settings)), step, settings)
    return description.text


def _values(value: Any, settings: list[tuple[dict[str, Any], dict[str, Any]]]) -> object:
    """As plain values. It adds each step that it meets to `settings`."""
    if isinstance(value, _PLAIN_VALUES):
        return value
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return [_values(item, settings) for item in value]
    if isinstance(value, dict):
        return [(key, _values(item, settings)) for key, item in value.items()]
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if not library_of(value):
        return type(value)
    held = vars(value)
    names = [name for name in held if name in _HIDDEN_SETTINGS or not (name.startswith("_") or name in _NO_SETTINGS)]
    settings.append((held, {name: _copied(held[name]) for name in names}))
    return type(value), [_values(held[name], settings) for name in names]


def _copied(value: Any) -> Any:
    """Its lists and dicts, which may change in place."""
    if isinstance(value, list):
        return list(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value
