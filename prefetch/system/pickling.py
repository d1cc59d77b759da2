"""Carries an object from the trainer's script or notebook to the workers, with the globals that it needs."""

import copy
import pickle
import pkgutil
from typing import Any

import cloudpickle

from prefetch.errors import ConfigError
from prefetch.system.describing import fingerprint_of
from prefetch.system.module_globals import Changes, apply_changes, changes_for
from prefetch.system.settings import Settings


class _Named(str):
    """Stands for the code that it names."""


class Pickled(Settings, frozen=True, dict=True):
    name: str
    fingerprint: str  # the same in every process that makes an equal object, as `data` is not
    modules: tuple[str, ...]  # those that loading it imports
    data: bytes

    @classmethod
    def of(cls, value: object, name: str = "") -> "Pickled":
        name = name or str(getattr(value, "__name__", type(value).__name__))
        pickled = cls._packed(name, value, changes_for([value]))
        # A copy, since loading a class in the process that defines it would cut it off from its globals.
        vars(pickled)["original"] = copy.deepcopy(value)
        return pickled

    @classmethod
    def named(cls, name: str, changes: Changes) -> "Pickled":
        """The code that "module:callable" names, once these changes are made."""
        pickled = cls._packed(name, _Named(name), changes)
        vars(pickled)["original"] = _Named(name)
        return pickled

    @classmethod
    def _packed(cls, name: str, value: object, changes: Changes) -> "Pickled":
        try:
            data = cloudpickle.dumps((value, changes))
            # Without changes it is the fingerprint by which released caches are found.
            fingerprint, modules = fingerprint_of((value, changes) if changes else value)
        except Exception as error:
            raise ConfigError(
                f"{name} cannot be sent to the workers: {error}. Open files and locks on first use instead."
            ) from error
        modules |= {module for module, _ in changes} | (
            {name.partition(":")[0]} if isinstance(value, _Named) else set()
        )
        return cls(name, fingerprint, tuple(sorted(modules)), data)

    @classmethod
    def held(cls, value: object) -> "Pickled":
        """For this process and its forks alone, so nothing is pickled."""
        held = cls(str(getattr(value, "__name__", type(value).__name__)), str(id(value)), (), b"")
        vars(held)["original"] = value
        return held

    def load(self) -> Any:
        if "original" not in vars(self):
            value, changes = pickle.loads(self.data)
            apply_changes(changes)
            vars(self)["original"] = value
        value = vars(self)["original"]
        return pkgutil.resolve_name(value) if isinstance(value, _Named) else value

    def stated(self) -> dict[str, str]:
        return {"name": self.name, "fingerprint": self.fingerprint}

    def __str__(self) -> str:
        return self.name


def unpickled(value: Any) -> Any:
    """Arguments for the user's code, with the objects among them loaded."""
    if isinstance(value, dict):
        return {key: unpickled(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(unpickled, value))
    return value.load() if isinstance(value, Pickled) else value
