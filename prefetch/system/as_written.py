"""Tells from a module's source that one of its globals still has the value that importing it gave."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any


def _bindings(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.AST]]:
    """Each name that a module or one of its classes binds, as `name` or `Class.name`, and what it is bound to."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.FunctionDef(name=name, args=arguments) | ast.AsyncFunctionDef(name=name, args=arguments):
                yield prefix + name, child
                yield f"{prefix}{name}.__defaults__", ast.Tuple(arguments.defaults, ast.Load())
                yield f"{prefix}{name}.__kwdefaults__", _keyword_defaults(arguments)
            case ast.ClassDef(name=name):
                yield prefix + name, child
                yield from _bindings(child, f"{prefix}{name}.")
            case ast.alias(name=name, asname=alias):
                yield prefix + (alias or name.partition(".")[0]), child
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                yield prefix + name, value
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                yield prefix + name, value
            case ast.Name(id=name, ctx=ast.Store()):  # in a loop, a `with` or a tuple, so its value is unknown
                yield prefix + name, child
            case _:
                yield from _bindings(child, prefix)


def _keyword_defaults(arguments: ast.arguments) -> ast.Dict:
    pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    defaults = {argument.arg: default for argument, default in pairs if default}
    return ast.Dict([ast.Constant(name) for name in defaults], list(defaults.values()))


def unwrapped(value: Any) -> Any:
    """The function within a property, a static method or a decorator."""
    if isinstance(value, property):
        return unwrapped(value.fget)
    inner = inspect.getattr_static(value, "__wrapped__", None)
    if isinstance(value, staticmethod | classmethod | MethodType):
        inner = value.__func__
    elif isinstance(value, cached_property):
        inner = value.func
    return unwrapped(inner) if inspect.isroutine(inner) else value


class ModuleSource:
    def __init__(self, module: ModuleType) -> None:
        self._module_name = module.__name__
        self._bound: defaultdict[str, list[ast.AST]] = defaultdict(list)
        with suppress(OSError, SyntaxError, ValueError):  # then nothing is known
            for name, node in _bindings(ast.parse(Path(str(module.__file__)).read_bytes())):
                self._bound[name].append(node)

    def gives(self, name: str, value: Any) -> bool:
        """False also where only running the module can tell."""
        nodes = self._bound[name]
        return bool(nodes) and all(self._is_made_by(node, name, value) for node in nodes)

    def _is_made_by(self, node: ast.AST, name: str, value: Any) -> bool:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            code = unwrapped(value)
            is_code = inspect.isfunction(code) or inspect.isclass(code)
            return is_code and (code.__module__, code.__qualname__) == (self._module_name, name)
        if isinstance(node, ast.alias):
            if isinstance(value, ModuleType):
                return bool({value.__name__.rpartition(".")[2], value.__name__} & set(node.name.split(".")))
            is_code = inspect.isroutine(value) or inspect.isclass(value)
            return is_code and value.__name__ == node.name and getattr(value, "__module__", "") != "__main__"
        try:
            literal = ast.literal_eval(node)
        except (ValueError, TypeError):
            return False
        return type(literal) is type(value) and repr(literal) == repr(value)
