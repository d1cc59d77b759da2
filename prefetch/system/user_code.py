"""Finds, loads and seeds the user's own functions and classes."""

import importlib
import os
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
from prefetch.system.module_globals import changes_for
from prefetch.system.pickling import Pickled
from prefetch.system.posix import register_at_fork
from prefetch.system.settings import Given
from prefetch.system.user_modules import Modules, any_is_outdated, expire_old_bytecode, module_file, own_modules

T = TypeVar("T")

_NAME = re.compile(r"[\w.]+:[\w.]+")

_last_key = 0
before_seeding: list[Callable[[], None]] = []  # for a cache, which must see the draws that seeding would hide


# A setting that names the user's code as "module:callable" or, in Python, is that code.
Code = Given[str | Pickled, object]


@dataclass(frozen=True)
class UserCode:
    target: str | Pickled
    folder: Path | None  # searched before `sys.path`

    @property
    def is_object(self) -> bool:
        """Whether the user gave the code itself, and not its name."""
        return isinstance(self.target, Pickled) and not _NAME.fullmatch(self.target.name)

    @property
    def _names(self) -> tuple[str, ...]:
        """Of the modules that it needs."""
        return self.target.modules if isinstance(self.target, Pickled) else (self.target.partition(":")[0],)

    def _search_path(self) -> list[str]:
        return [str(self.folder), *sys.path] if self.folder and not self.is_object else sys.path

    def file(self) -> Path | None:
        """The named module's file, found without running it."""
        return module_file(self._names[0], self._search_path()) if isinstance(self.target, str) else None

    def modules(self) -> Modules:
        return {name: file for top in self._names for name, file in own_modules(top, self._search_path()).items()}

    def files(self) -> list[Path]:
        """The module's file, and those of the user's own modules that it imports."""
        return sorted({file for file in (self.file(), *self.modules().values()) if file})

    def roots(self) -> list[Path]:
        """The top-level modules and packages that lie in `folder`, and so are not installed."""
        names = [name.partition(".")[0] + suffix for name in self._names for suffix in ("", ".py")]
        return [self.folder / name for name in names if self.folder and (self.folder / name).exists()]

    def loaded_files(self) -> list[Path]:
        """Of every module that has been imported from `folder`, and so is the user's own."""
        files = (str(vars(module).get("__file__")) for module in list(sys.modules.values()) if ismodule(module))
        return [Path(file) for file in files if file.startswith(f"{self.folder}/") and "-packages/" not in file]

    def as_in_this_process(self) -> str | Pickled:
        """The target. A name takes along what the program has changed in the modules behind it, as an object does."""
        if isinstance(self.target, Pickled):
            return self.target
        modules = self.modules()
        if not sys.modules.keys() & modules or any_is_outdated(modules, dict(os.environ)):
            return self.target
        path = self.target.partition(":")[2]
        # The program may have set globals in a module that the named one imports, without having imported that.
        loaded = [sys.modules[name] for name in modules if name in sys.modules]
        absent = [file for name, file in modules.items() if name not in sys.modules and file and file.suffix == ".py"]
        words = {word for file in absent for word in re.findall(r"\w+", file.read_text(errors="replace"))}
        changes = changes_for(loaded, {*path.split("."), *words})
        return Pickled.named(self.target, changes) if changes else self.target

    def load(self) -> Any:
        if not self.is_object and self.folder and sys.path[:1] != [str(self.folder)]:
            sys.path[:] = [str(self.folder), *(place for place in sys.path if place != str(self.folder))]
        if not sys.modules.keys() >= set(self._names):
            expire_old_bytecode(self.modules())
        try:
            if isinstance(self.target, Pickled):
                return self.target.load()
            return reduce(getattr, self.target.partition(":")[2].split("."), importlib.import_module(self._names[0]))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"Cannot load {self.target} (looked in {self.folder} first): {cause}") from error


def check_names(*targets: object) -> None:
    for target in targets:
        if isinstance(target, str) and not _NAME.fullmatch(target):
            raise ValueError(f"{target!r} must have the form module:callable")


def seed_globals(key: int, salts: tuple[int, ...] = (0, 0, 0)) -> None:
    """Seeds the generators that user code draws from without saying so: Python's, NumPy's and torch's."""
    global _last_key
    for listener in before_seeding:
        listener()
    _last_key = key
    random.seed(key ^ salts[0])
    np.random.seed((key ^ key >> 32 ^ salts[1]) & 0xFFFFFFFF)  # a longer seed takes six times as long
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key ^ salts[2])


def _unlock_numpys_generator() -> None:
    """A thread that was drawing from it during a fork does not exist in the child, and would never let go."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.get_bit_generator().lock._at_fork_reinit()


register_at_fork(after_in_child=_unlock_numpys_generator)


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
