"""Finds the source code that has built a model: its constructors, and the callers of `apply`."""

import ast
import functools
import inspect
import linecache
import site
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any

# How these initialize tensors is known without reading them.
_LIBRARIES = {"torch", "transformers", "peft", "meshplan", *sys.stdlib_module_names}


def is_users(global_names: Mapping[str, Any]) -> bool:
    """Whether the code with these globals is outside those libraries."""
    return str(global_names.get("__name__")).partition(".")[0] not in _LIBRARIES


def is_installed(code: CodeType) -> bool:
    return code.co_filename.startswith((*site.getsitepackages(), site.getusersitepackages()))


def constructors(kind: type) -> Iterator[tuple[type, FunctionType]]:
    """The user's among those of a class and its bases, in the order in which they end."""
    for base in reversed(kind.__mro__):
        function = inspect.unwrap(vars(base).get("__init__", object.__init__))
        if isinstance(function, FunctionType) and is_users(function.__globals__):
            yield base, function


def callers() -> Iterator[FrameType]:
    """The user's functions and scripts that are running now."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if is_users(frame.f_globals) and not is_installed(frame.f_code):
            yield frame


def visible_names(function: FunctionType) -> dict[str, Any]:
    """The values of the function's globals and closure that none of its own variables hides."""
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    names = {name: x for name, x in function.__globals__.items() if name not in own}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            names[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            names.pop(name, None)
    return names


def statements(code: CodeType) -> list[ast.stmt] | None:
    """The body of a function or a script, or None if its source is not at hand."""
    bodies = _bodies("".join(linecache.getlines(code.co_filename)))
    return bodies.get((code.co_name, 1 if code.co_name == "<module>" else code.co_firstlineno))


@functools.lru_cache(maxsize=64)
def _bodies(source: str) -> dict[tuple[str, int], list[ast.stmt]]:
    """By the name and the first line that their code has."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError:
        return {}
    bodies = {("<module>", 1): tree.body} if source else {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            bodies[node.name, min([node.lineno, *(x.lineno for x in node.decorator_list)])] = (
                node.body
            )
        elif isinstance(node, ast.Lambda):
            bodies["<lambda>", node.lineno] = [ast.copy_location(ast.Expr(node.body), node)]
    return bodies
