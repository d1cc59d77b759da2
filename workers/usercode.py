"""Finds, loads and seeds the user's own functions and classes."""

import importlib
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from importlib.machinery import PathFinder
from inspect import ismodule
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from prefetch.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True)
class UserCode:
    target: str  # "module:callable"
    folder: Path | None  # searched before `sys.path`

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.]+:[\w.]+", self.target):
            raise ValueError(f"{self.target!r} must have the form module:callable")

    def file(self) -> Path | None:
        """The module's file, found without running it."""
        search: list[str] = [str(self.folder), *sys.path] if self.folder else sys.path
        origin = None
        for part in self.target.partition(":")[0].split("."):
            spec = PathFinder.find_spec(part, search)
            if spec is None:
                return None
            # `_path` for a namespace package, whose path object would look its parent up in `sys.modules`
            locations = spec.submodule_search_locations or []
            origin, search = spec.origin, list(getattr(locations, "_path", locations))
        return Path(origin).absolute() if origin else None

    def root(self) -> Path | None:
        """The top-level module or package, if it lies in `folder` and so is not installed."""
        top = self.target.partition(":")[0].partition(".")[0]
        places = [self.folder / top, self.folder / f"{top}.py"] if self.folder else []
        return next((place for place in places if place.exists()), None)

    def loaded_files(self) -> list[Path]:
        """Of every module that has been imported from `folder`, and so is the user's own."""
        files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if ismodule(module))
        return [Path(file) for file in files if file.startswith(f"{self.folder}/") and "-packages/" not in file]

    def load(self) -> Any:
        module, _, name = self.target.partition(":")
        if self.folder and str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        try:
            return reduce(getattr, name.split("."), importlib.import_module(module))
        except Exception as error:
            raise ConfigError(f"Cannot load {self.target} (looked in {self.folder} first): {error}") from error


def seed_globals(key: int) -> None:
    """Seeds the generators that user code draws from without saying so."""
    random.seed(key)
    np.random.seed((key ^ key >> 32) & 0xFFFFFFFF)  # a longer seed takes six times as long
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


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
