"""Finds what the program has changed in the user's modules, which workers would lose by importing them afresh.

It looks at the globals and class attributes that the workers' code can reach. Most are plainly as their source has
them. Any others are compared with a fresh import, in a process of its own, which is this module run as a program.
"""

import hashlib
import io
import os
import pickle
import pkgutil
import random
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dis import get_instructions
from functools import cache
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from prefetch.errors import ConfigError
from prefetch.system.as_written import ModuleSource, unwrapped
from prefetch.system.children import child_environment, python_command
from prefetch.system.describing import Describer
from prefetch.system.inputs import Surroundings, digest, stamp
from prefetch.system.tracing import is_installed
from prefetch.system.user_modules import own_modules

Place = tuple[str, str]  # a module's name, and `name` or `Class.name` within it
Changes = dict[Place, Any]

_DEFAULTS = ("__defaults__", "__kwdefaults__")  # a function takes them from globals as it is defined
_fresh: dict[str, dict[Place, str]] = {}  # descriptions from fresh imports, by all that decides them


def apply_changes(changes: Changes) -> None:
    for place, value in changes.items():
        setattr(*_owner_and_name(place), value)


def _owner_and_name(place: Place) -> tuple[Any, str]:
    path, _, name = place[1].rpartition(".")
    owner = pkgutil.resolve_name(f"{place[0]}:{path}")
    return unwrapped(owner) if name in _DEFAULTS else owner, name


def _is_users(module_name: object) -> bool:
    """Whether workers import that module from the user's files. The script itself reaches them by value."""
    module = sys.modules.get(str(module_name))
    file = getattr(module, "__file__", None)
    is_ours = str(module_name).partition(".")[0] in ("prefetch", "__main__", "__mp_main__")
    is_being_imported = getattr(getattr(module, "__spec__", None), "_initializing", False)
    return bool(file) and not (is_ours or is_being_imported or is_installed(str(file)))


class _Tolerant(Describer):
    """Also describes what cannot be pickled, and notes the code that it meets."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.code: list[Any] = []

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, CodeType | FunctionType | type | ModuleType):
            self.code.append(value)
        elif isinstance(value, np.memmap) and value.filename:  # it may be larger than memory
            return str(value.filename), value.offset, value.shape, value.strides, str(value.dtype)
        return super().persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        with suppress(Exception):
            reduced = super().reducer_override(value)
            if reduced is not NotImplemented or isinstance(value, type | FunctionType):
                return reduced
            if not isinstance(value, io.IOBase):
                return NotImplemented if type(value) in self.dispatch_table else value.__reduce_ex__(self.proto)
        return str, (re.sub(r"0x[0-9a-f]+|\b(un)?locked\b", "", repr(value)),)


class _Hashing:
    """A file that keeps only the hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def _described(value: Any) -> tuple[str, list[Any]]:
    """A hash of the value, and the code within it."""
    describer = _Tolerant(file := _Hashing())
    with suppress(Exception):  # what is described so far still tells much
        describer.dump(value)
    return file.hash.hexdigest(), describer.code


class _Reach:
    """The globals and class attributes that some code can come to use. It errs on the side of too many."""

    def __init__(self, roots: list[Any], names: Iterable[str]) -> None:
        self.values: dict[Place, Any] = {}
        self.assigned: set[str] = set()  # the names that the code itself sets
        self._names = set(names)  # all that it mentions
        self._owners: dict[Place, Any] = {}  # modules, classes and functions, with the prefix of their attributes
        self._seen: dict[int, Any] = {}
        waiting = roots
        while waiting:
            for value in waiting:
                for code in _described([value, unwrapped(value)])[1]:
                    self._visit(code)
            found = self._attributes()
            waiting = [value for place, value in found.items() if place not in self.values]
            self.values |= found

    def _visit(self, code: Any) -> None:
        if id(code) in self._seen:
            return
        self._seen[id(code)] = code
        if isinstance(code, CodeType):
            texts = (constant for constant in code.co_consts if isinstance(constant, str))  # as for `getattr`
            self._names.update(code.co_names, texts)
            stores = (one for one in get_instructions(code) if one.opname in ("STORE_GLOBAL", "STORE_ATTR"))
            self.assigned.update(store.argval for store in stores)
            inner: list[Any] = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        elif isinstance(code, ModuleType):
            is_new = _is_users(code.__name__) and (code.__name__, "") not in self._owners
            for name in (code.__name__, *own_modules(code.__name__, sys.path)) if is_new else ():
                if _is_users(name):
                    self._owners[name, ""] = sys.modules[name]
            return
        elif _is_users(code.__module__):
            if "<" not in code.__qualname__:
                self._owners.setdefault((code.__module__, f"{code.__qualname__}."), code)
            inner = [sys.modules[code.__module__], *(code.__mro__ if isinstance(code, type) else _parts_of(code))]
        else:
            return
        for one in inner:
            self._visit(one)

    def _attributes(self) -> dict[Place, Any]:
        found = {}
        for (module, prefix), owner in self._owners.items():
            for name in _DEFAULTS if isinstance(owner, FunctionType) else ():
                if defaults := getattr(unwrapped(owner), name, None):
                    found[module, prefix + name] = defaults
            for name, value in list(vars(owner).items()):
                if isinstance(value, MemberDescriptorType | GetSetDescriptorType):
                    continue
                if prefix and isinstance(method := unwrapped(value), FunctionType):
                    is_reached = name != "__wrapped__" and not (name.startswith("_") and _is_generated(method))
                else:  # we read a dataset's public attributes, such as `classes`
                    is_public = bool(prefix) and not name.startswith("_")
                    is_reached = is_public or (name in self._names and not name.startswith("__"))
                if is_reached:
                    found[module, prefix + name] = value
        return found


def _is_generated(method: FunctionType) -> bool:
    """As those of a dataclass or a named tuple are."""
    file = method.__code__.co_filename
    return is_installed(file) or (file == "<string>" and method.__module__ not in ("__main__", None))


def _parts_of(function: FunctionType) -> list[Any]:
    """Its own code, and the code that it holds in its closure and its defaults."""
    held: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    return [function.__code__, *_described(held)[1]]


def _after_fresh_import(places: list[Place], anew: bool = False) -> dict[Place, str]:
    """Empty if the import fails, which the workers then report."""
    here = Surroundings.here()
    files = [str(sys.modules[module].__file__) for module, _ in places]
    key = digest(places, files, [stamp(file) for file in files], here)
    if anew or key not in _fresh:
        command, question = python_command(__name__), pickle.dumps(places)
        answer = subprocess.run(command, input=question, capture_output=True, env=child_environment(here))
        _fresh[key] = {} if answer.returncode else pickle.loads(answer.stdout)
    return _fresh[key]


def changes_for(roots: list[Any], names: Iterable[str] = ()) -> Changes:
    """What workers have to set in order to run the `roots`, and the globals of these `names`, as this process would."""
    reach, source_of = _Reach(roots, names), cache(ModuleSource)
    places = sorted(
        (module, name)
        for (module, name), value in reach.values.items()
        if not source_of(sys.modules[module]).gives(name, value)
    )
    fresh = _after_fresh_import(places) if places else {}
    changed = {}
    for place, description in fresh.items():
        value = reach.values[place]
        if _described(value)[0] == description:
            continue
        is_generator = isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
        if is_generator and _after_fresh_import(places, anew=True).get(place) != description:
            continue  # it has no seed, and copies would make all workers draw alike
        try:
            cloudpickle.dump(value, _Hashing())
        except Exception as error:
            was_empty = description in (_described({})[0], _described([])[0])
            if was_empty or place[1].rpartition(".")[2] in reach.assigned:
                continue  # the code opens it on first use, and so will each worker
            raise ConfigError(
                f"The program has set {'.'.join(place)}, which cannot be sent to the workers: {error}. Let the code "
                "make it on first use, from a path or a value that you pass through args."
            ) from error
        changed[place] = value
    return changed


def main() -> None:
    places, answers = pickle.load(sys.stdin.buffer), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the user's code may print
    for module, _ in places:  # all of them first, since one may set another's globals
        __import__(module)
    descriptions = {}
    for place in places:
        with suppress(AttributeError):  # its class is gone from the file
            owner, name = _owner_and_name(place)
            value = getattr(owner, name) if name in _DEFAULTS else vars(owner).get(name, NotImplemented)
            descriptions[place] = _described(value)[0]
    pickle.dump(descriptions, answers)
    answers.flush()
    os._exit(0)  # threads that user code has started must not keep it alive


if __name__ == "__main__":
    main()
