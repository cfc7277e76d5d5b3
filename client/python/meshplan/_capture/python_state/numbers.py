"""Python numbers that change from step to step, such as a temperature or a counter.

While a model is traced, a `Number` stands in for each. Arithmetic on it builds a formula, which
each step evaluates anew. Whatever else Python does with it becomes a condition of the trace:

    scale = min(1, self.step / 10)    # The condition `step / 10 < 1`, and the formula `step / 10`.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy
from torch import Tensor

from meshplan._capture.python_state.dimensions import dimensions_of
from meshplan._torch.symbols import expression

Formula = Callable[[], Any]
Condition = tuple[Formula, Any]  # It holds while the formula gives this value.

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FUNCTIONS = ("cos", "sin", "tanh", "exp", "log", "log1p", "log2", "log10", "sqrt", "pow")


def is_number(value: Any) -> bool:
    """Whether a `Number` may stand in for it. A flag may not: it is there to be branched on."""
    return type(value) in (int, float) or issubclass(type(value), numpy.floating | numpy.integer)


def formula_of(value: Any) -> Formula:
    if (dimensions := dimensions_of(value)) is not None:
        return functools.partial(dimensions.value, expression(value))
    return value.formula if type(value) is Number else lambda: value


class Number:
    """A symbolic int or float. It passes `isinstance` but is no subclass, so every use is seen."""

    def __init__(self, formula: Formula, conditions: list[Condition]) -> None:
        self.formula, self.value, self._conditions = formula, formula(), conditions

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def derive(self, function: Callable[..., Any], *operands: Any) -> "Number":
        formulas = [formula_of(each) for each in operands]
        return Number(lambda: function(*(each() for each in formulas)), self._conditions)

    def specialize(self) -> Any:
        """Returns the value, and makes it a condition of the trace that it stays the same."""
        self._conditions.append((self.formula, self.value))
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.specialize(), name)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(numpy.isscalar, operands)):
            return self.derive(function, *operands)
        return getattr(function, method)(*map(specialized, operands), **options)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """It lets PyTorch accept one as an argument. Capture replaces it before this runs."""
        return func(
            *map(specialized, args), **{key: specialized(x) for key, x in (kwargs or {}).items()}
        )


def specialized(value: Any) -> Any:
    return value.specialize() if type(value) is Number else value


@contextlib.contextmanager
def with_math() -> Iterator[None]:
    """Lets a formula go through the functions of `math`, which would take only its value."""

    def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            number = next((each for each in operands if type(each) is Number), None)
            return function(*operands) if number is None else number.derive(function, *operands)

        return call

    patches: Any = {name: lifted(getattr(math, name)) for name in _FUNCTIONS}
    with mock.patch.multiple(math, **patches):
        yield


def _method(function: Callable[..., Any], specializes: bool, is_reflected: bool = False) -> Any:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        result = self.derive(function, *((*others, self) if is_reflected else (self, *others)))
        return result.specialize() if specializes or not is_number(result.value) else result

    return method


def _text(show: Callable[..., str]) -> Any:
    """Text does not reach a graph, so it is no condition."""
    return lambda self, *spec: show(self.value, *spec)


def _add_methods() -> None:
    derived: list[Any] = [operator.neg, operator.pos, abs, round, math.floor, math.ceil]
    specializing: list[Any] = [operator.index, bool, int, float, hash]
    methods = {x.__name__: _text(x) for x in (str, repr, format)}
    methods |= {
        x.__name__: _method(x, specializes=x in specializing) for x in (*derived, *specializing)
    }
    methods |= {name: _method(getattr(operator, name), specializes=True) for name in _COMPARISONS}
    for name in _ARITHMETIC:
        methods[name] = _method(getattr(operator, name), specializes=False)
        methods[f"r{name}"] = _method(getattr(operator, name), specializes=False, is_reflected=True)
    for name, method in methods.items():
        setattr(Number, f"__{name}__", method)


_add_methods()
