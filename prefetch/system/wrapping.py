"""Wraps functions for a while, under every name that a module has for them, and then puts the originals back."""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from types import ModuleType
from typing import Any, ClassVar

_C_MODULES = ("posix", "nt", "_io")  # the import system calls these, and pickle finds the originals in them

_Global = tuple[dict[str, Any], str]  # a module's namespace, and a name in it


class _Wrapper:
    """Unlike a function, and like the built-in that it wraps, it does not become a method when a class holds it."""

    # By the wrappers' ids, and not in them, or a search of the user's objects would lead through `open` to all of ours.
    arounds: ClassVar[dict[int, Callable[..., Any]]] = {}

    def __init__(self, name: str, original: Any, around: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self.name, self.original = name, original
        self.arounds[id(self)] = around

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        around = self.arounds.get(id(self))
        return around(self.original, *arguments, **options) if around else self.original(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


class _Search:
    """Finds the globals that hold some functions or a wrapper. That takes milliseconds, so the result is kept."""

    def __init__(self) -> None:
        self._modules: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._made_for: tuple[set[int], int] = set(), 0
        self._found: list[_Global] = []

    def globals_that_hold(self, function_ids: set[int], is_thorough: bool) -> list[_Global]:
        if not is_thorough and len(sys.modules) == len(self._modules) and function_ids == self._made_for[0]:
            return self._found
        if (modules := list(sys.modules.values())) != self._modules:
            self._modules, self._made_for = modules, (set(), 0)
            self._namespaces = [
                object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
                for name, module in sys.modules.copy().items()
                if issubclass(type(module), ModuleType) and name not in _C_MODULES
            ]
        global_count = sum(map(len, self._namespaces))
        if self._made_for != (function_ids, global_count):
            self._made_for = function_ids, global_count
            self._found = [
                (namespace, name)
                for namespace in self._namespaces
                for name, value in namespace.copy().items()
                if id(value) in function_ids or type(value) is _Wrapper
            ]
        return self._found


_search = _Search()


@contextmanager
def wrapped(arounds: Mapping[str, Callable[..., Any]], is_thorough: bool = True) -> Iterator[None]:
    """Each key names a function as `module:name`. Its value is called in its place, with it as the first argument.

    A function that is absent or not imported is left out. Several may be active, and end in any order.
    Unless it `is_thorough`, it looks for new names of the functions only after an import, which saves a millisecond.
    """
    wrappers: dict[int, _Wrapper] = {}  # by the ids of the originals
    owners = []
    for full_name, around in arounds.items():
        module_name, _, path = full_name.partition(":")
        class_name, _, name = path.rpartition(".")
        module = sys.modules.get(module_name)
        owner = getattr(module, class_name, None) if class_name else module
        if original := getattr(owner, "__dict__", {}).get(name):
            wrappers[id(original)] = _Wrapper(full_name, original, around)
            owners.append((owner, name))
            setattr(owner, name, wrappers[id(original)])
    try:
        for namespace, name in _search.globals_that_hold(set(wrappers), is_thorough):
            if wrapper := wrappers.get(id(namespace.get(name))):
                namespace[name] = wrapper
        yield
    finally:
        for wrapper in wrappers.values():
            del _Wrapper.arounds[id(wrapper)]
        for owner, name in owners:
            setattr(owner, name, _without_ended(vars(owner)[name]))
        for namespace, name in _search.globals_that_hold(set(wrappers), is_thorough):  # also in new modules
            if type(namespace.get(name)) is _Wrapper:
                namespace[name] = _without_ended(namespace[name])


def _without_ended(function: Any) -> Any:
    while type(function) is _Wrapper and id(function) not in _Wrapper.arounds:
        function = function.original
    return function
