"""Carries an object from the trainer's script or notebook to the workers."""

import copy
import hashlib
import io
import pickle
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from prefetch.errors import ConfigError
from prefetch.system.settings import Settings


class Pickled(Settings, frozen=True, dict=True):
    name: str
    fingerprint: str  # the same in every process that makes an equal object, as `data` is not
    modules: tuple[str, ...]  # those that loading it imports
    data: bytes

    @classmethod
    def of(cls, value: object, name: str = "") -> "Pickled":
        name = name or str(getattr(value, "__name__", type(value).__name__))
        try:
            data, (fingerprint, modules) = cloudpickle.dumps(value), _fingerprint(value)
        except Exception as error:
            raise ConfigError(
                f"{name} cannot be sent to the workers: {error}. Open files and locks on first use instead."
            ) from error
        pickled = cls(name, fingerprint, tuple(sorted(modules)), data)
        # A copy, since loading a class in the process that defines it would cut it off from its globals.
        vars(pickled)["original"] = copy.deepcopy(value)
        return pickled

    @classmethod
    def held(cls, value: object) -> "Pickled":
        """For this process and its forks alone, so nothing is pickled."""
        held = cls(str(getattr(value, "__name__", type(value).__name__)), str(id(value)), (), b"")
        vars(held)["original"] = value
        return held

    def load(self) -> Any:
        if "original" not in vars(self):
            vars(self)["original"] = pickle.loads(self.data)
        return vars(self)["original"]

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


class _Describer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles without what differs from run to run: addresses, ids, line numbers and the order of sets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if type(value) in (set, frozenset) and all(isinstance(item, str | bytes | int) for item in value):
            return sorted(map(repr, value))
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return str(value.dtype), value.shape, value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__.startswith("albumentations") and not isinstance(value, type):
            # Its generators are seeded anew for each sample, and a dict of `params` holds its latest draws.
            state = getattr(value, "__dict__", {})
            drawn = ("random_generator", "py_random", "params" * isinstance(state.get("params"), dict))
            return type(value), (), {key: item for key, item in state.items() if key not in drawn}
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and reduced is NotImplemented:  # it goes by its name
            self.modules.add(value.__module__)
        elif isinstance(value, type) and len(reduced) > 2:
            return tuple, ((value.__qualname__, *value.__bases__),), reduced[2]
        return reduced


def _fingerprint(value: object) -> tuple[str, set[str]]:
    describer = _Describer(file := io.BytesIO())
    describer.dump(value)
    return hashlib.sha256(file.getbuffer()).hexdigest()[:16], describer.modules
