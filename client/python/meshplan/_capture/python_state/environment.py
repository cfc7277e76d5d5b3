"""Finds what a trace depends on outside the user's code: libraries and environment variables.

Guards watch these too, so that patching a library's function takes effect. A step never changes
them, and their numbers never become inputs of a graph.
"""

import contextlib
import dis
import functools
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn

from meshplan._capture.python_state.snapshots import (
    MAX_DEPTH,
    Kind,
    Reached,
    Table,
    fixed_parts,
    is_plain,
    is_users,
    names_in,
)

_Names = frozenset[str]  # The attributes that some code may ask an object for.

_STANDARD = sys.stdlib_module_names - {"__main__"}
_UNNAMED = frozenset({"__call__", "forward", "backward"})  # Methods that run without being named.
_OPERATORS = frozenset(x for x in dir(Tensor) if x.endswith("__") and callable(getattr(Tensor, x)))


@contextlib.contextmanager
def recording_environment(read: set[str]) -> Iterator[None]:
    """Adds the names of the variables that are looked up."""
    kind: Any = type(os.environ)
    stock = kind.__getitem__

    def look_up(environment: Any, name: str | bytes) -> Any:
        read.add(os.fsdecode(name))
        return stock(environment, name)

    with mock.patch.object(kind, "__getitem__", look_up):
        yield


def library_entries(functions: Iterable[types.FunctionType]) -> Reached:
    """The functions and settings of libraries that `functions` name, and those name in turn."""
    walk = _Walk()
    pending = deque((x, "", _UNNAMED, 0) for x in functions)
    seen = set()
    while pending:
        value, path, names, depth = pending.popleft()
        visit = id(value), None if isinstance(value, types.FunctionType) else names
        if visit not in seen and depth <= MAX_DEPTH and not is_plain(value):
            seen.add(visit)
            pending.extend((*each, depth + 1) for each in walk.parts(value, path, names))
    for table, keys in walk.reached.items():
        keys -= {x for x in keys & walk.assigned if is_plain(table.saved.get(x))}
    return walk.reached


class _Walk:
    """Follows library code. `assigned` are the names that it sets itself, such as counters."""

    def __init__(self) -> None:
        self.reached: Reached = {}
        self.assigned: set[str] = set()
        self._tables: dict[int, Table] = {}
        self._note(Tensor, "torch.Tensor", _OPERATORS)

    def parts(self, value: Any, path: str, names: _Names) -> Iterator[tuple[Any, str, _Names]]:
        """Notes the entries of `value` that count, and yields what they hold."""
        yield from ((x, path, names) for x in fixed_parts(value))
        if isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, types.ModuleType):
            yield from self._entries(vars(value), value.__name__, names, names, value)
        elif isinstance(value, type):
            for base in value.__mro__[:-1]:
                module = sys.modules.get(base.__module__)
                yield from self._entries(base, base.__qualname__, names, names, module)
        elif isinstance(value, dict):  # A registry of implementations, and no cache.
            if all(map(callable, value.values())):
                self._note(value, path, value, Kind.CONTAINER)
                yield from ((x, f"{path}[{key!r}]", _UNNAMED) for key, x in value.items())
        elif not isinstance(value, Tensor | nn.Module) and _is_followed(type(value).__module__):
            own = getattr(value, "__dict__", None)
            if type(own) is dict:
                module = sys.modules.get(type(value).__module__)
                yield from self._entries(own, path, names, names, module)
            owners = value, *type(value).__mro__[:-1]
            held = (x for owner in owners for x in getattr(owner, "__dict__", {}).values())
            yield from ((x, path, names) for x in held if type(x) is dict)

    def _parts_of_function(self, function: types.FunctionType) -> Iterator[tuple[Any, str, _Names]]:
        scope = function.__globals__
        if not _is_followed(path := scope.get("__name__", "")):
            return
        used, names, assigned = _read(function.__code__)
        self.assigned |= assigned
        self._note(Tensor, "torch.Tensor", (x for x in names if hasattr(Tensor, x)))
        yield from self._entries(scope, path, used, names, sys.modules.get(path))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents, path, names

    def _entries(
        self, owner: Any, path: str, keys: _Names, names: _Names, module: object
    ) -> Iterator[tuple[Any, str, _Names]]:
        entries = vars(owner) if isinstance(owner, type) else owner
        found = [key for key in keys if key in entries]
        if getattr(module, "__name__", "").partition(".")[0] in _STANDARD:
            found = [key for key in found if callable(entries[key])]  # And not `sys.stdout`.
        if not is_users(getattr(module, "__file__", None)):  # A snapshot has the user's own.
            self._note(owner, path, found)
        yield from ((entries[key], f"{path}.{key}", names) for key in found)

    def _note(self, owner: Any, path: str, keys: Iterable[Any], kind: Kind = Kind.SCOPE) -> None:
        if id(owner) not in self._tables:
            self._tables[id(owner)] = Table(owner, path, kind)
        self.reached.setdefault(self._tables[id(owner)], set()).update(keys)


def _is_followed(module: str) -> bool:
    """Whether its code may be a part of a model. The rest of PyTorch only dispatches and traces."""
    package = module.partition(".")[0]
    if package == "torch":
        return module.startswith(("torch.nn.", "torch.functional"))
    return package not in _STANDARD and package != "meshplan"


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> tuple[_Names, _Names, _Names]:
    """The globals that it uses, all its names, and those that it assigns."""
    used, names = names_in(code, ())
    stores = (x for x in dis.get_instructions(code) if x.opname in ("STORE_GLOBAL", "STORE_ATTR"))
    return frozenset(used), _UNNAMED.union(names), frozenset(x.argval for x in stores)
