"""The versions of the installed libraries that the user's code depends on."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec

from prefetch.system.pickling import Pickled
from prefetch.system.user_code import UserCode

_IMPORT = re.compile(r"^\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)
_NAME = re.compile(r"[\w.-]+")

_providers = cache(metadata.packages_distributions)  # it reads every installed library's list of files


def version_of(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None


def library_versions(codes: Iterable[UserCode]) -> dict[str, str | None]:
    """Of those that it imports, and of all that they require."""
    modules = {module for code in codes for module in _imported_by(code)} - {"prefetch", "__main__"}
    waiting = [library for module in modules - sys.stdlib_module_names for library in _libraries_of(module)]
    versions: dict[str, str | None] = {}
    while waiting:
        if (library := waiting.pop().lower()) not in versions:
            versions[library] = version_of(library)
            requirements = metadata.requires(library) if versions[library] else None
            waiting += [_NAME.findall(line)[0] for line in requirements or () if "extra" not in line.partition(";")[2]]
    return versions


def _imported_by(code: UserCode) -> set[str]:
    names = list(code.target.modules) if isinstance(code.target, Pickled) else [code.target.partition(":")[0]]
    for file in code.files():
        for package, listed in _IMPORT.findall(file.read_text(errors="replace")):
            names += [package] if package else listed.split(",")
    return {top for name in names for top in re.findall(r"\w+", name)[:1]}


def _libraries_of(module: str) -> list[str]:
    if version_of(module):
        return [module]
    with suppress(ValueError):  # a module that was made at run time
        spec = find_spec(module)
        if spec and "-packages/" in str(spec.origin or spec.submodule_search_locations):
            return _providers().get(module, [])
    return []
