"""Finds the user's own modules without running them, and sees to it that their present code is what runs."""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import MAGIC_NUMBER, cache_from_source, resolve_name
from pathlib import Path

import psutil

from prefetch.system.inputs import Inputs
from prefetch.system.tracing import is_installed, traced

Modules = dict[str, Path | None]  # each one's file, which a namespace package lacks

_VARIABLE = re.compile(rb"""(?:environ|environ\.get|getenv)\s*[\[(]\s*["'](\w+)""")

_imported: dict[Path, Inputs] = {}  # what each module's import read, its own code included
_imported_in: dict[Path, str] = {}  # the working folder, for imports that read further files


def _specs(name: str, search: list[str]) -> Iterator[tuple[str, ModuleSpec]]:
    """For `a.b`, those of `a` and of `a.b`, as far as they exist."""
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, search)
        if spec is None:
            return
        yield ".".join(parts[:count]), spec
        # `_path` for a namespace package, whose path object would look its parent up in `sys.modules`
        locations = spec.submodule_search_locations or []
        search = list(getattr(locations, "_path", locations))


def module_file(name: str, search: list[str]) -> Path | None:
    spec = dict(_specs(name, search)).get(name)
    return Path(spec.origin).absolute() if spec and spec.origin else None


def _imports_in(file: Path, package: str) -> Iterator[str]:
    """Also those inside functions. A file that cannot be parsed fails later, when it is imported."""
    with suppress(SyntaxError, ValueError, OSError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def own_modules(name: str, search: list[str]) -> Modules:
    """The named module and all that it imports, directly or not, apart from what is installed."""
    found: Modules = {}
    waiting = [name]
    while waiting:
        for module, spec in _specs(waiting.pop(), search):
            place = spec.origin or next(iter(getattr(spec.submodule_search_locations, "_path", [""])))
            if module in ("prefetch", "__main__", "builtins") or is_installed(place):
                break
            if module not in found:
                file = found[module] = Path(spec.origin).absolute() if spec.origin else None
                if file and file.suffix == ".py":
                    waiting += _imports_in(file, module if file.stem == "__init__" else module.rpartition(".")[0])
    return found


def expire_old_bytecode(modules: Modules) -> None:
    """Python would trust it after an edit that keeps the file's size, within the same second.

    Once the source's time is cleared from its header, Python compiles the file again, as after any other edit.
    """
    for file in filter(None, modules.values()):
        with suppress(OSError):
            compiled = cache_from_source(str(file))
            if os.stat(compiled).st_mtime_ns <= file.stat().st_mtime_ns:
                with open(os.open(compiled, os.O_WRONLY), "wb") as bytecode:
                    bytecode.seek(len(MAGIC_NUMBER))
                    bytecode.write(bytes(8))  # the flags and the time (PEP 552)


def _is_outdated(name: str, file: Path | None, environment: dict[str, str]) -> bool:
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if not loaded or not file or is_installed(loaded):
        return False
    if os.path.realpath(loaded) != os.path.realpath(file):  # another experiment's module of the same name
        return True
    if file not in _imported:  # the program imported it, and may have set its globals
        return False
    return _imported_in.get(file, os.getcwd()) != os.getcwd() or bool(_imported[file].changes(environment))


def any_is_outdated(modules: Modules, environment: dict[str, str]) -> bool:
    return any(_is_outdated(name, file, environment) for name, file in modules.items())


def _imported_by_the_program(modules: Modules) -> list[Path]:
    return [file for name, file in modules.items() if file and name in sys.modules and file not in _imported]


def may_differ_from_files(modules: Modules) -> bool:
    """Whether the program imported one of the modules itself, and its file has changed since the program began."""
    began = psutil.Process().create_time() - 1
    return any(file.stat().st_mtime > began for file in _imported_by_the_program(modules))


def import_afresh(
    modules: Modules,
    load: Callable[[], object],
    environment: dict[str, str],
    progress: Callable[[], None],
) -> Inputs:
    """Calls `load`, after forgetting modules that this process holds in an older form. Gives what was read."""
    if any_is_outdated(modules, environment):
        for name in modules:
            if not is_installed(getattr(sys.modules.get(name), "__file__", None) or ""):
                sys.modules.pop(name, None)
    inputs = Inputs()
    for file in filter(None, modules.values()):
        inputs.add_content(file)
    for file in _imported_by_the_program(modules):  # its import is over, so only its text can tell
        inputs.add_variables(map(bytes.decode, _VARIABLE.findall(file.read_bytes())), environment)
    new = [file for name, file in modules.items() if file and name not in sys.modules]
    with traced(progress) as trace:
        load()
    inputs |= trace.inputs(environment)
    _imported.update(dict.fromkeys(new, inputs))
    _imported_in.update(dict.fromkeys(new if trace.read or trace.stamps else (), os.getcwd()))
    for file in filter(None, modules.values()):
        inputs |= _imported.get(file, Inputs())
    return inputs
