"""Takes a shallow copy of all the mutable Python state that a model's code can reach.

Each container is seen as a `Table` of keys and values, whether it is a dict, a list, an object's
attributes, a function's globals or a closure's cell. A `Snapshot` finds the tables. After a trace
it tells which entries were read and which have changed, and it can undo the changes.
"""

import contextlib
import dis
import enum
import functools
import numbers
import os
import site
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor, nn

from meshplan._torch.modules import MEMBERS

MISSING: Any = object()  # The value of a key that a table lacks.

# A model may lead to a trainer, and that to a data set. What lies beyond is not watched.
MAX_DEPTH, _MAX_ITEMS = 8, 4096
_HEAP_TYPE = 1 << 9  # The flag of a class whose methods can be replaced.
_PLAIN = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)
# A trace patches PyTorch and NumPy, which must never pass for the user's code, wherever they are.
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *torch.__path__,
        *numpy.__path__,
    )
)
_UNWATCHED_PACKAGES = {*sys.stdlib_module_names, "meshplan"} - {"argparse", "types", "__main__"}


def is_plain(value: Any) -> bool:
    """Whether it is immutable and compares by value."""
    return isinstance(value, _PLAIN) or (type(value) is tuple and all(map(is_plain, value)))


class Kind(enum.Enum):
    CONTAINER = enum.auto()  # A dict, list or set, of which every entry counts.
    MEMBERS = enum.auto()  # A module's parameters, buffers or children.
    MODULE = enum.auto()  # The attributes of a module,
    OBJECT = enum.auto()  # or of any other object.
    SCOPE = enum.auto()  # Globals, a class or a closure's cell, which other code uses too.


class Table:
    """One container, seen as keys and values.

    Attributes:
        saved: What it held when this was made.
        is_namespace: Only those of its keys matter that are read.
        is_module: It is a module's own, so its tensors are inputs of the graph.
        read: The attributes that were read while they were as saved, if reads are recorded.
    """

    __slots__ = ("is_module", "is_namespace", "kind", "owner", "path", "read", "saved", "size")

    def __init__(self, owner: Any, path: str, kind: Kind) -> None:
        self.owner, self.path, self.kind = owner, path, kind
        self.is_namespace = kind not in (Kind.CONTAINER, Kind.MEMBERS)
        self.is_module = kind in (Kind.MEMBERS, Kind.MODULE)
        self.read: set[str] | None = None
        self.size = len(owner) if kind is Kind.CONTAINER else 0
        self.saved = self.contents()

    def contents(self) -> dict[Any, Any]:
        match self.owner:
            case _ if self.size > _MAX_ITEMS:
                return {}
            case dict():
                return dict(dict.items(self.owner) if _stores_entries(self.owner) else self.owner)
            case type():
                return dict(vars(self.owner))
            case types.CellType():
                return {"cell_contents": getattr(self.owner, "cell_contents", MISSING)}
            case set():
                return dict.fromkeys(self.owner, True)
        return dict(enumerate(self.owner))

    def getter(self) -> Callable[[Any, Any], Any]:
        """Like `dict.get`, on the container as it is when that is called."""
        match owner := self.owner:
            case dict():
                return dict.get.__get__(owner) if _stores_entries(owner) else owner.get
            case type():
                return vars(owner).get
            case types.CellType():
                return functools.partial(getattr, owner)
            case set():
                return lambda key, default: key in owner or default
        return lambda index, default: owner[index] if index < len(owner) else default

    def put(self, key: Any, value: Any) -> None:
        """Sets a key, or with MISSING deletes it. The table must not be a set."""
        if isinstance(self.owner, type | types.CellType):
            delattr(self.owner, key) if value is MISSING else setattr(self.owner, key, value)
        elif value is MISSING:
            del self.owner[key]
        elif isinstance(self.owner, list | deque) and key >= len(self.owner):
            self.owner.append(value)
        else:
            self.owner[key] = value

    def changed(self, named: Collection[Any]) -> list[Any]:
        """The keys that are no longer as saved. In a scope, only those that code has `named`."""
        now = self.contents()
        keys = named if self.kind is Kind.SCOPE else {**self.saved, **now}
        return [key for key in keys if now.get(key, MISSING) is not self.saved.get(key, MISSING)]

    def restore(self, keys: Collection[Any]) -> None:
        if keys and isinstance(self.owner, set):
            self.owner.clear()
            self.owner.update(self.saved)
        elif keys and isinstance(self.owner, list | deque):
            self.owner.clear()
            self.owner.extend(self.saved.values())
        else:
            for key in keys:
                self.put(key, self.saved.get(key, MISSING))

    def path_of(self, key: Any) -> str:
        """What users call that entry, such as `model.layers.0.scale`."""
        if isinstance(self.owner, types.CellType) or (self.is_module and key in MEMBERS):
            return self.path
        return (
            f"{self.path}.{key}" if self.is_namespace or self.is_module else f"{self.path}[{key!r}]"
        )


Reached = dict[Table, set[Any]]  # For each table, the keys that the code may have read.


class Snapshot:
    """All tables that some objects lead to, through attributes, items, closures and globals.

    The functions of installed libraries are not followed.

    Attributes:
        leaves: The objects that were found and are neither plain nor followed, such as tensors.
        functions: Those that the latest call of `reached` has come to.
    """

    def __init__(self, roots: Mapping[str, Any], enters_modules: bool = True) -> None:
        self._roots, self._enters_modules = roots, enters_modules
        self._tables: dict[int, Table] = {}
        self._instances: list[Any] = []
        self._recorded: set[type] = set()  # The classes whose instances note what is read.
        self.leaves: list[Any] = []
        self._is_complete = False
        self.reached()
        self._is_complete = True

    @property
    def tables(self) -> Iterable[Table]:
        return self._tables.values()

    def changes(self) -> dict[Table, list[Any]]:
        """The keys that have changed, in the tables that the recorded reads lead to."""
        found = ((table, table.changed(keys)) for table, keys in self.reached().items())
        return {table: keys for table, keys in found if keys}

    def restore(self) -> None:
        for table, keys in self.changes().items():
            table.restore(keys)

    def reached(self, skipped: Iterable[Any] = ()) -> Reached:
        """What the recorded reads lead to in the saved contents, without the `skipped` objects."""
        found: Reached = {}
        self.functions: list[types.FunctionType] = []
        seen = set(map(id, skipped))
        pending = deque((path, value, 0, False) for path, value in self._roots.items())
        while pending:
            path, value, depth, in_module = pending.popleft()
            if id(value) in seen or depth > MAX_DEPTH:
                continue
            seen.add(id(value))
            self.functions += [value] * isinstance(value, types.FunctionType)
            pending.extend((path, part, depth + 1, False) for part in fixed_parts(value))
            for table, keys in self._tables_of(value, path, in_module, seen):
                known = found.setdefault(table, set())
                for key in [key for key in keys if key not in known]:
                    known.add(key)
                    if not is_plain(inner := table.saved.get(key)):
                        is_member = table.is_module and key in MEMBERS
                        pending.append((table.path_of(key), inner, depth + 1, is_member))
        return found

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Notes which attributes are read, where an object's class lets that be seen."""
        for instance in self._instances:
            kind = nn.Module if isinstance(instance, nn.Module) else type(instance)
            is_stock = kind.__getattribute__ is object.__getattribute__
            if kind is nn.Module or (
                is_stock and not hasattr(kind, "__getattr__") and kind.__flags__ & _HEAP_TYPE
            ):
                self._tables[id(vars(instance))].read = set()
                self._recorded.add(kind)

        def read(instance: Any, key: str) -> Any:
            own = object.__getattribute__(instance, "__dict__")
            table = self._tables.get(id(own))
            if table and table.read is not None and own.get(key) is table.saved.get(key):
                table.read.add(key)
            return object.__getattribute__(instance, key)

        with contextlib.ExitStack() as stack:
            for kind in self._recorded:
                stack.enter_context(mock.patch.object(kind, "__getattribute__", read))
            yield

    def _tables_of(
        self, value: Any, path: str, in_module: bool, skipped: Collection[int]
    ) -> Iterator[tuple[Table, Iterable[Any]]]:
        def table(owner: Any, path: str, kind: Kind = Kind.SCOPE) -> Table:
            if id(owner) not in self._tables:
                self._tables[id(owner)] = Table(owner, path, kind)
            return self._tables[id(owner)]

        if isinstance(value, dict | list | deque | set):
            yield (
                (own := table(value, path, Kind.MEMBERS if in_module else Kind.CONTAINER)),
                own.saved,
            )
        elif isinstance(value, types.FunctionType):
            if is_users(value.__code__.co_filename):
                names, all_names = names_in(value.__code__, skipped)
                yield (scope := table(value.__globals__, value.__module__)), names
                for name, cell in zip(
                    value.__code__.co_freevars, value.__closure__ or (), strict=True
                ):
                    yield table(cell, f"{value.__qualname__}.{name}"), ["cell_contents"]
                for each in map(scope.saved.get, names):
                    if isinstance(each, types.ModuleType) and is_users(vars(each).get("__file__")):
                        yield table(vars(each), each.__name__), all_names
        elif isinstance(value, type):
            for base in value.__mro__[:-1]:
                if is_users(getattr(sys.modules.get(base.__module__), "__file__", "")):
                    yield (own := table(base, base.__qualname__)), _public(own.saved)
        elif self._is_instance(value):
            if not self._is_complete:
                self._instances.append(value)
            # `vars` would count as the model's own read of all attributes.
            attributes = (
                object.__getattribute__(value, "__dict__")
                if type(value) in self._recorded
                else vars(value)
            )
            own = table(
                attributes, path, Kind.MODULE if isinstance(value, nn.Module) else Kind.OBJECT
            )
            is_all_read = own.read is None or (not own.is_module and "__dict__" in own.read)
            keys = list(own.saved) if is_all_read else _public(sorted(own.read or ()))
            yield own, [*keys, *MEMBERS] if own.is_module else keys
            for base in type(value).__mro__[:-1]:
                if base is not nn.Module:
                    inherited = table(base, base.__qualname__)
                    yield (
                        inherited,
                        _public(inherited.saved) if is_all_read else [*keys, "__call__"],
                    )
        elif not self._is_complete:
            self.leaves.append(value)

    def _is_instance(self, value: Any) -> bool:
        """Whether its attributes are watched."""
        if isinstance(value, nn.Module):
            return self._enters_modules
        kind = type(value)
        return (
            not isinstance(value, Tensor | types.ModuleType)
            and bool(kind.__dictoffset__)
            and kind.__module__.partition(".")[0] not in _UNWATCHED_PACKAGES
        )


def fixed_parts(value: Any) -> Iterable[Any]:
    """What an immutable object leads to."""
    match value:
        case tuple():
            return value[:_MAX_ITEMS]
        case types.MethodType():
            return value.__func__, value.__self__
        case types.BuiltinMethodType(__self__=type() as owner):  # A Function's `apply`, from 2.14.
            return [owner]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.FunctionType():
            return value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)
    return ()


def _stores_entries(mapping: dict[Any, Any]) -> bool:
    """Whether `dict`'s own methods see its entries, as they do unless a subclass keeps them apart.

    Then those are used, since a subclass's may do more. transformers' `ACT2FN[name]` makes a new
    object each time, which would pass for a change.
    """
    return type(mapping).__len__ is dict.__len__


def _public(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if not key.endswith("__") or key == "__call__"]


def is_users(file: str | None) -> bool:
    return file is not None and not file.startswith((*_LIBRARIES, "<frozen"))


def names_in(code: types.CodeType, skipped: Collection[int]) -> tuple[list[str], list[str]]:
    """The globals that a function and those inside it use, and all their names."""
    names, attributes = set(_globals(code)), set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and id(inner) not in skipped:
            more, more_attributes = names_in(inner, skipped)
            names.update(more)
            attributes.update(more_attributes)
    return sorted(names), sorted(attributes)


@functools.lru_cache(maxsize=4096)
def _globals(code: types.CodeType) -> frozenset[str]:
    return frozenset(
        each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")
    )
