"""Describes an object so that equal ones, made in different processes, get equal descriptions."""

import hashlib
import io
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


class Describer(cloudpickle.Pickler):  # type: ignore[misc]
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
            left_out = (*drawn, "_key2func")  # which follows from the rest, in the order of a set
            return type(value), (), {key: item for key, item in state.items() if key not in left_out}
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and reduced is NotImplemented:  # it goes by its name
            self.modules.add(value.__module__)
        elif isinstance(value, type) and len(reduced) > 2:
            return tuple, ((value.__qualname__, *value.__bases__),), reduced[2]
        return reduced


def fingerprint_of(value: object) -> tuple[str, set[str]]:
    """A hash of the object, and the modules that loading it imports."""
    describer = Describer(file := io.BytesIO())
    describer.dump(value)
    return hashlib.sha256(file.getbuffer()).hexdigest()[:16], describer.modules
