"""Guards: checks that the Python state that a trace has read is still as it was.

Every step calls `Guards.hold`, which mostly compares identities. Only if that fails does
`Guards.change` compare values, and name what has changed.
"""

import itertools
import operator
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from meshplan._capture.python_state.arrays import arrays_in, fingerprint
from meshplan._capture.python_state.numbers import Condition, is_number
from meshplan._capture.python_state.snapshots import MISSING, Reached, Table, is_plain
from meshplan._torch.modules import MEMBERS

_TYPE_OF = operator.attrgetter("shape", "dtype", "requires_grad")


class Guards:
    """The guards of one trace. For speed, each kind is a flat list that `map` runs through in C.

    Attributes:
        numbers: The values of the numbers that it guards, by their paths.
    """

    def __init__(
        self,
        reached: Reached,
        modules: Iterable[nn.Module] = (),
        changing: Collection[str] = (),
        conditions: Sequence[Condition] = (),
        libraries: Reached | None = None,
        environment: Iterable[str] = (),
    ) -> None:
        """Takes the values as they are now. `changing` are the paths of numbers that may vary."""
        libraries = libraries or {}
        self._slots: list[tuple[Table, Any]] = []
        self._changing: list[tuple[Table, Any, type]] = []
        self.numbers: dict[str, Any] = {}
        for table, keys in reached.items():
            get = table.getter()
            for key in keys:
                if is_number(value := get(key, MISSING)):
                    self.numbers[table.path_of(key)] = value
                if is_number(value) and table.path_of(key) in changing:
                    self._changing.append((table, key, type(value)))
                elif value is not MISSING or not _is_member(table, key):
                    self._slots.append((table, key))
        self._slots += [(table, key) for table, keys in libraries.items() for key in keys]
        self._environment = {name: os.environ.get(name) for name in environment}
        self._getters = [table.getter() for table, _ in self._slots]
        self._keys = [key for _, key in self._slots]
        self._sized = [table for table in (*reached, *libraries) if not table.is_namespace]
        self._containers = [table.owner for table in self._sized]
        self._sizes = list(map(len, self._containers))
        self._modules = list(modules)
        self._classes = list(map(type, self._modules))
        self._conditions = conditions
        self._take(self._current())

    def hold(self) -> bool:
        """The quick check: every object is the one that was there."""
        now = map(operator.call, self._getters, self._keys, itertools.repeat(MISSING))
        return (
            all(map(operator.is_, now, self._values))
            and list(map(len, self._containers)) == self._sizes
            and list(map(type, self._modules)) == self._classes
            and list(map(_TYPE_OF, self._inputs)) == self._types
            and list(map(fingerprint, self._literals)) == self._fingerprints
            and self._numbers_hold()
            and self._changed_variable() is None
        )

    def change(self) -> str | None:
        """What has changed, or None if equal values and like tensors stand where the old ones did.

        Those are then what `hold` expects.
        """
        values, types = self._current(), iter(self._types)
        pairs: dict[int, int] = {}  # Tensors must be tied as they were.
        for (table, key), old, new in zip(self._slots, self._values, values, strict=True):
            if table.is_module and isinstance(old, Tensor):
                is_same = isinstance(new, Tensor) and _TYPE_OF(new) == next(types)
                is_same = is_same and pairs.setdefault(id(old), id(new)) == id(new)
                is_same = is_same and pairs.setdefault(-id(new), id(old)) == id(old)
            else:
                is_same = old is new or (is_plain(old) and type(old) is type(new) and old == new)
            if not is_same:
                return table.path_of(key)
        for table, size in zip(self._sized, self._sizes, strict=True):
            if len(table.owner) != size:
                return table.path
        if list(map(type, self._modules)) != self._classes:
            return "a module's class"
        if list(map(fingerprint, self._literals)) != self._fingerprints:
            return "an array, or a tensor that is no attribute of a module"
        if (name := self._changed_variable()) is not None:
            return f"the environment variable {name}"
        if not self._numbers_hold():
            return " or ".join(table.path_of(key) for table, key, _ in self._changing)
        self._take(values)
        return None

    def _current(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._keys, itertools.repeat(MISSING)))

    def _take(self, values: list[Any]) -> None:
        self._values = values
        tensors = [
            (t, x) for (t, _), x in zip(self._slots, values, strict=True) if isinstance(x, Tensor)
        ]
        self._inputs = [tensor for table, tensor in tensors if table.is_module]
        self._types = list(map(_TYPE_OF, self._inputs))
        known = set(map(id, self._inputs))
        self._literals = [x for x in arrays_in(values) if id(x) not in known]
        self._fingerprints = list(map(fingerprint, self._literals))

    def _changed_variable(self) -> str | None:
        return next((k for k, x in self._environment.items() if os.environ.get(k) != x), None)

    def _numbers_hold(self) -> bool:
        try:
            return all(
                type(table.getter()(key, None)) is kind for table, key, kind in self._changing
            ) and all(formula() == value for formula, value in self._conditions)
        except (ArithmeticError, ValueError):  # The trace that follows shows the user's line.
            return False


def _is_member(table: Table, key: Any) -> bool:
    """Whether a module's own attribute is absent since something else is guarded in its place."""
    if not (table.is_module and table.is_namespace):
        return False
    return (key != "forward" and hasattr(nn.Module, key)) or any(
        key in table.saved[members] for members in MEMBERS
    )
