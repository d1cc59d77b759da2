"""Finds, loads and seeds the user's own functions and classes."""

import importlib
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from inspect import ismodule
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.user_modules import Modules, drop_old_bytecode, module_file, own_modules

T = TypeVar("T")

_last_key = 0


@dataclass(frozen=True)
class UserCode:
    target: str  # "module:callable"
    folder: Path | None  # searched before `sys.path`

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.]+:[\w.]+", self.target):
            raise ValueError(f"{self.target!r} must have the form module:callable")

    @property
    def _module(self) -> str:
        return self.target.partition(":")[0]

    def _search_path(self) -> list[str]:
        return [str(self.folder), *sys.path] if self.folder else sys.path

    def file(self) -> Path | None:
        """The module's file, found without running it."""
        return module_file(self._module, self._search_path())

    def modules(self) -> Modules:
        return own_modules(self._module, self._search_path())

    def files(self) -> list[Path]:
        """The module's file, and those of the user's own modules that it imports."""
        return sorted({file for file in (self.file(), *self.modules().values()) if file})

    def root(self) -> Path | None:
        """The top-level module or package, if it lies in `folder` and so is not installed."""
        top = self._module.partition(".")[0]
        places = [self.folder / top, self.folder / f"{top}.py"] if self.folder else []
        return next((place for place in places if place.exists()), None)

    def loaded_files(self) -> list[Path]:
        """Of every module that has been imported from `folder`, and so is the user's own."""
        files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if ismodule(module))
        return [Path(file) for file in files if file.startswith(f"{self.folder}/") and "-packages/" not in file]

    def load(self) -> Any:
        if self.folder and sys.path[:1] != [str(self.folder)]:
            sys.path[:] = [str(self.folder), *(place for place in sys.path if place != str(self.folder))]
        if self._module not in sys.modules:
            drop_old_bytecode(self.modules())
        try:
            module = importlib.import_module(self._module)
            return reduce(getattr, self.target.partition(":")[2].split("."), module)
        except Exception as error:
            raise ConfigError(f"Cannot load {self.target} (looked in {self.folder} first): {error}") from error


def seed_globals(key: int) -> None:
    """Seeds the generators that user code draws from without saying so."""
    global _last_key
    _last_key = key
    random.seed(key)
    np.random.seed((key ^ key >> 32) & 0xFFFFFFFF)  # a longer seed takes six times as long
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


def globals_were_drawn_from() -> bool:
    """Since `seed_globals`."""

    def states() -> object:
        torch, numpy_state = sys.modules.get("torch"), np.random.get_state(legacy=False)["state"]
        return random.getstate(), numpy_state["key"].tobytes(), torch and torch.get_rng_state().numpy().tobytes()

    now = states()
    seed_globals(_last_key)
    return now != states()


def with_torch_seeded(make: Callable[[], T]) -> T:
    """Makes it again if that was the first import of torch, whose generator `seed_globals` could not yet reach."""
    had_torch, result = "torch" in sys.modules, make()
    return result if had_torch or "torch" not in sys.modules else make()


@contextmanager
def globals_kept() -> Iterator[None]:
    """Puts those generators back, for when user code runs inside the trainer."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
