"""Writes a trace's symbolic numbers as the list of sizes of a `meshplan.v1.Graph`.

The server splits a dimension only where it is a product, and takes two sizes as equal only if they
are one entry. So each expression is first brought into one form, with what the guards imply:

    rows * length - rows        becomes  rows * (length - 1)
    (rows + 1) // 2             becomes  pairs, if the model takes only rows = 2 * pairs
    len(labels)                 becomes  length, if the model needs it to be at most that
    min(length, 512)            becomes  length, if the largest batch is no longer

Whatever that assumes is a guard too, so it can only make the graph hold for fewer batches.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from meshplan._capture.python_state.dimensions import Dimensions
from meshplan._errors import InvalidRequest
from meshplan._formats import sizes
from meshplan._model.tensor_types import resized, type_of
from meshplan._torch import symbols
from meshplan.v1 import graph_pb2, size_pb2

_NEAR_LIMIT = 8  # So many sizes below the largest are tried one by one, for guards on remainders.


class SizeWriter:
    """The sizes of one trace. Its bounds are the largest batch for which its guards hold."""

    def __init__(
        self, dimensions: Dimensions, inputs: Mapping[str, Tensor], tensors: Iterable[Tensor]
    ) -> None:
        """`inputs` are the batch's tensors by their places, and `tensors` all of the trace's."""
        self.table: list[size_pb2.Size] = []
        self._dimensions, self._inputs = dimensions, inputs
        self._entries: dict[Any, int] = {}  # By expression, and by operation with its operands.
        self._indices: dict[Any, int] = {}  # By what the trace has.
        self._multiples: dict[Any, Any] = {}
        self._equals: dict[Any, Any] = {}
        self._forms: dict[Any, Any] = {}
        self._assumed: list[Any] = []
        self._names: dict[Any, str] = {}
        self._hints: dict[Any, int] = {}
        self._limits: dict[Any, int] = {}
        self._env = None
        for place, tensor in inputs.items():
            for dim, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt):
                    self._env = symbols.shape_env(size)
                    self._add_free(symbols.expression(size), place, dim)
        if self._env is None:
            return
        self._find_multiples()
        self._merge_related()
        self._fix_pinned()
        for guard in self._guards():
            if isinstance(guard, sympy.Eq) and guard.lhs.is_integer and guard.rhs.is_integer:
                simple, complex = sorted(guard.args, key=sympy.count_ops)
                if not complex.is_Atom:
                    self._equals[complex] = simple
        extents = {symbols.expression(size) for tensor in tensors for size in tensor.shape}
        known = (x for x in map(self._form, extents) if x.free_symbols <= self._hints.keys())
        for symbol, bound in self._widened(list(known)).items():
            self._entries[symbol] = len(self.table)
            self.table.append(
                size_pb2.Size(op=size_pb2.SIZE_OP_FREE, value=bound, name=self._names[symbol])
            )

    def knows(self, number: Any) -> bool:
        """Whether it follows from the batch's shapes, and from the counts that have been added."""
        if isinstance(number, int):
            return True
        found = symbols.expression(number).xreplace(self._multiples).free_symbols
        return all(symbol in self._entries for symbol in found)

    def constant(self, number: Any) -> Any:
        """Its value if that is the same for every batch, and else None. A flag becomes a guard."""
        if isinstance(number, torch.SymBool):
            return bool(number)
        form = self._form(symbols.expression(number))
        return None if form.free_symbols else int(form) if form.is_Integer else float(form)

    def index(self, number: Any) -> int:
        """Its place in the list, to which it is added if need be."""
        key = number if isinstance(number, int) else symbols.expression(number)
        if key not in self._indices:
            self._indices[key] = self._entry(self._form(symbols.expression(number)))
        return self._indices[key]

    def bound(self, number: Any) -> int:
        return number if isinstance(number, int) else int(self.table[self.index(number)].value)

    def add_count(self, elements: Any) -> Any:
        """A new symbol, for how many of a mask's `elements` are true."""
        symbol = sympy.Dummy(integer=True, nonnegative=True)
        count = size_pb2.Size(op=size_pb2.SIZE_OP_COUNT, operands=[self.index(elements)])
        count.value, count.name = self.table[count.operands[0]].value, "count"
        self._entries[symbol], self._names[symbol] = len(self.table), count.name
        self.table.append(count)
        return symbol

    def alias(self, symbol: Any, known: Any) -> None:
        self._entries[symbol], self._names[symbol] = self._entries[known], self._names[known]

    def largest(self, tensor: Tensor) -> Tensor:
        """A meta tensor of its type in the largest batch."""
        strides = [self._hint(x) for x in tensor.stride()]
        return resized(tensor.dtype, [self.bound(x) for x in tensor.shape], strides)

    def type_of(self, tensor: Tensor) -> graph_pb2.TensorType:
        if all(isinstance(size, int) for size in tensor.shape):
            return type_of(tensor)
        type = type_of(self.largest(tensor))
        if any(self.constant(size) is None for size in tensor.shape):
            type.sizes.extend(map(self.index, tensor.shape))
        return type

    def finish(self, graph: graph_pb2.Graph) -> None:
        """Gives the graph its list, with the sizes that only guards need at the end."""
        guards = {self._entry(x): x for x in self._guards() if x.free_symbols <= self._hints.keys()}
        for index, guard in guards.items():
            self.table[index].name = self._text(guard)
        graph.guards.extend(guards)
        graph.sizes.extend(self.table)

    def _add_free(self, size: Any, place: str, dim: int) -> None:
        if isinstance(size, sympy.Symbol):
            self._names.setdefault(size, f"{place}.shape[{dim}]")
            self._hints[size] = self._dimensions.shapes[place][dim]
            limit = self._dimensions.largest[place][dim]
            self._limits[size] = min(limit, self._limits.get(size, limit))

    def _guards(self) -> list[Any]:
        """PyTorch takes every symbol to be above 1, and records no guard for that."""
        if self._env is None:
            return []
        above_one = (sympy.Lt(1, x, evaluate=False) for x in self._multiples or self._hints)
        all = (*symbols.guards(self._env), *above_one, *self._assumed)
        found = (x.xreplace(self._multiples) for x in dict.fromkeys(all))
        return [x for x in dict.fromkeys(found) if x is not sympy.true]

    def _find_multiples(self) -> None:
        """Replaces each symbol that the guards allow only in steps with a multiple of a new one."""
        equalities = [x for x in self._guards() if isinstance(x, sympy.Eq)]
        multiples = {symbol: symbol for symbol in self._hints}
        for symbol, hint in list(self._hints.items()):
            own = [x for x in equalities if symbol in x.free_symbols]
            steps = (
                x for x in sympy.divisors(hint) if _hold(own, self._hints | {symbol: hint + x})
            )
            if own and 1 < (step := next(steps, 1)) < hint:
                new = sympy.Dummy(integer=True, positive=True)
                multiples[symbol] = step * new
                self._names[new] = f"({self._names[symbol]} / {step})"
        for symbol, multiple in multiples.items():
            step, new = multiple.as_coeff_Mul()
            self._hints[new] = self._hints.pop(symbol) // int(step)
            self._limits[new] = self._limits.pop(symbol) // int(step)
        self._multiples = multiples

    def _merge_related(self) -> None:
        """Makes one symbol of two that are equal, if the model needs one to be at most the other.

        `gather` needs that of its indices, so labels would otherwise have a length of their own.
        """
        for guard in self._guards():
            pair = [x for x in self._hints if x in guard.free_symbols]
            if not isinstance(guard, sympy.Le | sympy.Ge) or len(pair) != 2:
                continue
            kept, other = pair
            is_tight = (guard.lhs - guard.rhs).xreplace({other: kept}) == 0
            if is_tight and all(x[kept] == x[other] for x in (self._hints, self._limits)):
                self._replace(other, kept)

    def _fix_pinned(self) -> None:
        """Makes numbers of the symbols in a product that the model needs to be a number."""
        for guard in self._guards():
            if isinstance(guard, sympy.Eq) and guard.rhs.is_Integer and guard.lhs.is_Mul:
                factors = [x.as_base_exp()[0] for x in guard.lhs.args if not x.is_Integer]
                if all(x in self._hints for x in factors):
                    for symbol in factors:
                        self._replace(symbol, sympy.Integer(self._hints[symbol]))

    def _replace(self, symbol: Any, value: Any) -> None:
        self._multiples = {k: x.xreplace({symbol: value}) for k, x in self._multiples.items()}
        del self._hints[symbol], self._limits[symbol]

    def _widened(self, extents: Sequence[Any]) -> dict[Any, int]:
        """For each symbol in turn, the largest value at which this trace is still the model's."""
        guards, bounds = self._guards(), dict(self._hints)
        room = [sympy.Ge(x, x.xreplace(_exact(self._hints)), evaluate=False) for x in extents]

        def holds(values: Mapping[Any, int]) -> bool:
            if not _hold([*guards, *room], values):
                return False
            shapes = {
                place: tuple(int(self._value(size, values)) for size in tensor.shape)
                for place, tensor in self._inputs.items()
            }
            return self._dimensions.hold_at(shapes)

        def holds_with(symbol: Any, value: int) -> bool:
            return holds(bounds | {symbol: value})

        if bounds == self._limits or holds(self._limits):
            return dict(self._limits)
        for symbol, limit in self._limits.items():
            bounds[symbol] = _largest(bounds[symbol], limit, functools.partial(holds_with, symbol))
        return bounds

    def _value(self, number: Any, values: Mapping[Any, int]) -> Any:
        return symbols.expression(number).xreplace(self._multiples).xreplace(_exact(values))

    def _hint(self, number: Any) -> int:
        """Any positive value does for a count, since only the order of strides matters."""
        value = self._value(number, self._hints)
        return int(value.xreplace(dict.fromkeys(value.free_symbols, sympy.Integer(2))))

    def _form(self, expression: Any) -> Any:
        if expression not in self._forms:
            form = expression.xreplace(self._multiples).xreplace(self._equals)
            form = form.replace(lambda x: type(x).__name__ in ("Min", "Max"), self._decided)
            self._forms[expression] = self._factored(form) if form.is_integer else form
        return self._forms[expression]

    def _decided(self, extreme: Any) -> Any:
        """The operand of a minimum or a maximum that it is for the least batch and the largest."""
        points = dict.fromkeys(self._hints, 2), self._hints, self._limits
        for operand in extreme.args if extreme.free_symbols <= self._hints.keys() else ():
            guard = sympy.Eq(extreme, operand, evaluate=False)
            if all(_hold([guard], point) for point in points):
                self._assumed.append(guard)
                return operand
        return extreme

    def _factored(self, expression: Any) -> Any:
        if not expression.has(sympy.Add) or expression.is_Function:
            return expression
        number, factors = sympy.factor_list(expression)
        parts = [base for base, power in factors for _ in range(power)]
        if number < 1 or not number.is_Integer or any(self._hint(x) < 1 for x in parts):
            return expression
        parts = [self._equals.get(x, x) for x in parts]
        return sympy.Mul(number, *parts, evaluate=False) if number != 1 else sympy.Mul(*parts)

    def _entry(self, expression: Any) -> int:
        if expression not in self._entries:
            self._entries[expression] = index = self._new_entry(expression)
            if not self.table[index].name and expression.free_symbols:
                self.table[index].name = self._text(expression)
        return self._entries[expression]

    def _new_entry(self, x: Any) -> int:
        if x.is_Number or isinstance(x, sympy.logic.boolalg.BooleanAtom):
            return self._operation(
                size_pb2.SIZE_OP_NUMBER, value=float(x if x.is_Number else bool(x))
            )
        if x.is_Mul or (x.is_Pow and x.exp.is_Integer and 1 < x.exp < 8):
            return self._product([x.base] * x.exp if x.is_Pow else x.args)
        if (rule := _RULES.get(type(x).__name__)) is None:
            raise InvalidRequest(f"cannot capture the model: a size is {x}")
        index: int = rule(self._compose, *map(self._entry, x.args))
        return index

    def _product(self, factors: Sequence[Any]) -> int:
        """One entry for one product: its symbols in the order of the list, and then its number."""
        indices = [x for each in factors for x in sizes.digits(self.table, self._entry(each))]
        numbers = [x for x in indices if self.table[x].op == size_pb2.SIZE_OP_NUMBER]
        number = functools.reduce(lambda total, x: total * self.table[x].value, numbers, 1.0)
        operands = sorted(x for x in indices if x not in numbers)
        operands += [self._entry(sympy.Number(number))] * (number != 1 or not operands)
        return self._operation(size_pb2.SIZE_OP_PRODUCT, *operands) if operands[1:] else operands[0]

    def _compose(self, op: str, *operands: int | float) -> int:
        """An operation on entries. A float among them is that number itself."""
        indices = (self._entry(sympy.Number(x)) if isinstance(x, float) else x for x in operands)
        return self._operation(size_pb2.SizeOp.Value(f"SIZE_OP_{op}"), *indices)

    def _operation(self, op: Any, *operands: int, value: float = 0) -> int:
        if (key := (op, operands, value)) not in self._entries:
            size = size_pb2.Size(op=op, operands=operands, value=value)
            size.value = sizes.compute(size, [self.table[x].value for x in operands])
            self._entries[key] = len(self.table)
            self.table.append(size)
        return self._entries[key]

    def _text(self, expression: Any) -> str:
        named = {x: sympy.Symbol(self._names[x], integer=True) for x in expression.free_symbols}
        with sympy.evaluate(False):
            return str(expression.xreplace(named))[:200]


def _exact(values: Mapping[Any, int]) -> dict[Any, Any]:
    return {symbol: sympy.Integer(value) for symbol, value in values.items()}


def _hold(guards: Iterable[Any], values: Mapping[Any, int]) -> bool:
    exact = _exact(values)
    try:
        return all(guard.xreplace(exact).doit() is sympy.true for guard in guards)
    except (ArithmeticError, AssertionError):
        return False


def _largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """A value for which it holds, as it does for `low`. The largest, if it holds up to that."""
    for value in range(high, max(high - _NEAR_LIMIT, low), -1):
        if holds(value):
            return value
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _floor_divide(op: Any, a: int, b: int) -> Any:
    return op("FLOOR", op("QUOTIENT", a, b))


def _remainder(op: Any, a: int, b: int) -> Any:
    return op("SUM", a, op("PRODUCT", b, _floor_divide(op, a, b), -1.0))


def _ceiling(op: Any, x: int) -> Any:
    return op("PRODUCT", op("FLOOR", op("PRODUCT", x, -1.0)), -1.0)


def _truncate(op: Any, x: int) -> Any:
    return op("SUM", op("FLOOR", op("MAX", x, 0.0)), _ceiling(op, op("MIN", x, 0.0)))


def _as(name: str) -> Callable[..., Any]:
    return lambda op, *operands: op(name, *operands)


def _not(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *operands: op("EQUAL", rule(op, *operands), 0.0)


def _swapped(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, a, b: rule(op, b, a)


# By the names of sympy's and PyTorch's functions. Each composes one from the API's operations.
_RULES: dict[str, Callable[..., Any]] = {
    "Add": _as("SUM"),
    "And": _as("MIN"),
    "CeilToInt": _ceiling,
    "CleanDiv": _floor_divide,
    "Equality": _as("EQUAL"),
    "FloatPow": _as("POWER"),
    "FloatTrueDiv": _as("QUOTIENT"),
    "FloorDiv": _floor_divide,
    "FloorToInt": _as("FLOOR"),
    "GreaterThan": _not(_as("LESS")),
    "IntTrueDiv": _as("QUOTIENT"),
    "LessThan": _not(_swapped(_as("LESS"))),
    "Max": _as("MAX"),
    "Min": _as("MIN"),
    "Mod": _remainder,
    "Not": _not(lambda _, x: x),
    "OpaqueUnaryFn_sqrt": lambda op, x: op("POWER", x, 0.5),
    "Or": _as("MAX"),
    "Pow": _as("POWER"),
    "PowByNatural": _as("POWER"),
    "PythonMod": _remainder,
    "RoundToInt": _as("ROUND"),
    "StrictGreaterThan": _swapped(_as("LESS")),
    "StrictLessThan": _as("LESS"),
    "ToFloat": lambda _, x: x,
    "TruncToFloat": _truncate,
    "TruncToInt": _truncate,
    "Unequality": _not(_as("EQUAL")),
    "ceiling": _ceiling,
    "floor": _as("FLOOR"),
}
