"""The dimensions of a batch that differ from step to step, as symbols of a trace.

Python code that computes with such a size gets a symbolic number. Where it stores one, or passes
one to code that a step calls, each step computes that number anew from its own shapes.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from torch import Tensor

from meshplan._formats.sizes import Shapes
from meshplan._torch import symbols

_by_trace = weakref.WeakKeyDictionary[Any, "Dimensions"]()


class Dimensions:
    """Those of one trace.

    Attributes:
        shapes: Those of the batch that is being traced, and later of the step that is running.
        largest: Those of the largest batch.
        places: For each symbol, the tensor and the dimension that it is the size of.
        conditions: What must hold of `shapes`, beside the guards that PyTorch has recorded.
    """

    def __init__(self, shapes: Shapes, largest: Shapes) -> None:
        self.shapes, self.largest = shapes, largest
        self.places: dict[sympy.Symbol, tuple[str, int]] = {}
        self.conditions: list[Callable[[], bool]] = []
        self._env: Callable[[], Any] = lambda: None

    @property
    def env(self) -> Any:
        """What stands for the trace while it runs. It is None if there are no symbols."""
        return self._env()

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes the trace's tensors, by their places."""
        for place, tensor in tensors.items():
            for dim, size in enumerate(tensor.shape):
                if isinstance(symbol := symbols.expression(size), sympy.Symbol):
                    self.places[symbol] = place, dim
                    self._env = weakref.ref(symbols.shape_env(size))
                    _by_trace[self.env] = self

    def value(self, expression: Any, shapes: Shapes | None = None) -> Any:
        """That of an expression in the symbols, by default for `self.shapes`."""
        given = self.shapes if shapes is None else shapes
        values = {x: sympy.Integer(given[place][dim]) for x, (place, dim) in self.places.items()}
        result = sympy.sympify(expression.xreplace(values))
        if isinstance(result, sympy.logic.boolalg.Boolean):
            return bool(result)
        return int(result) if result.is_Integer else float(result)

    def hold_at(self, shapes: Shapes) -> bool:
        before, self.shapes = self.shapes, shapes
        try:
            return all(condition() for condition in self.conditions)
        finally:
            self.shapes = before


def dimensions_of(number: Any) -> Dimensions | None:
    """Its trace's, if it is a symbolic number that follows from the batch's shapes alone."""
    if not isinstance(number, symbols.SYMBOLIC):
        return None
    found = _by_trace.get(symbols.shape_env(number))
    is_known = found is not None and symbols.expression(number).free_symbols <= found.places.keys()
    return found if is_known else None


def current(number: Any) -> Any:
    """The value of a size in the batch that is being traced. Asking makes no guard."""
    found = dimensions_of(number)
    return number if found is None else found.value(symbols.expression(number))


def at_most(number: Any) -> Any:
    """The value of a size in the largest batch."""
    found = dimensions_of(number)
    return number if found is None else found.value(symbols.expression(number), found.largest)
