"""Computes the sizes that a graph or a program lists, for the shapes of one batch.

Each size is free, and then read from a shape, or is an operation on earlier sizes. The API's
message `Size` describes them. Numbers are floats, as in the server, and hold integers exactly.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from meshplan._errors import require, within
from meshplan._formats.structure import all_nodes, check_indices
from meshplan.v1 import graph_pb2, program_pb2, size_pb2

Shapes = Mapping[str, tuple[int, ...]]  # Of a batch's tensors, by their places in the call.
Table = Sequence[size_pb2.Size]
KINDS = ("size", "real_size")  # Those of the arguments that name a size.

_OPERATIONS: dict[int, Callable[..., float]] = {
    size_pb2.SIZE_OP_PRODUCT: lambda *x: math.prod(x),
    size_pb2.SIZE_OP_SUM: lambda *x: sum(x),
    size_pb2.SIZE_OP_QUOTIENT: operator.truediv,
    size_pb2.SIZE_OP_FLOOR: math.floor,
    size_pb2.SIZE_OP_ROUND: round,
    size_pb2.SIZE_OP_POWER: math.pow,
    size_pb2.SIZE_OP_MIN: min,
    size_pb2.SIZE_OP_MAX: max,
    size_pb2.SIZE_OP_EQUAL: operator.eq,
    size_pb2.SIZE_OP_LESS: operator.lt,
    size_pb2.SIZE_OP_COUNT: float,  # At most so many.
}


def compute(size: size_pb2.Size, operands: Sequence[float]) -> float:
    """The value of a size that is not free. It is NaN if there is none."""
    try:
        return float(_OPERATIONS[size.op](*operands)) if operands else size.value
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return math.nan


def check(table: Table) -> None:
    """Refuses a list that cannot be computed in its order."""
    for index, size in enumerate(table):
        with within(f"sizes[{index}]"):
            is_known = size.op in size_pb2.SizeOp.values()
            require(is_known and size.op and math.isfinite(size.value), "it is not valid")
            check_indices("earlier size", set(size.operands), index)


def digits(table: Table, index: int) -> list[int]:
    """The sizes of which one is the product, major first."""
    is_product = table[index].op == size_pb2.SIZE_OP_PRODUCT
    return list(table[index].operands) if is_product else [index]


def place_of(value: graph_pb2.Input) -> str:
    return value.argument or value.name


def varies(table: Table, value: graph_pb2.Input, dim: int) -> bool:
    """Whether a dimension of an input differs between batches."""
    return bool(value.type.sizes) and table[value.type.sizes[dim]].op != size_pb2.SIZE_OP_NUMBER


def rows_of(program: program_pb2.Program) -> int | None:
    """The size that counts the rows, in a program whose inputs have no other number that varies."""
    varying = {x.type.sizes[0] for x in program.inputs if varies(program.sizes, x, 0)}
    return varying.pop() if len(varying) == 1 else None


def free_values(table: Table, inputs: Iterable[graph_pb2.Input], shapes: Shapes) -> dict[int, int]:
    """Each free size, from a dimension that is a multiple of it."""
    found: dict[int, int] = {}
    for value in inputs:
        for index, extent in zip(value.type.sizes, shapes.get(place_of(value), ()), strict=False):
            varying = [x for x in digits(table, index) if table[x].op != size_pb2.SIZE_OP_NUMBER]
            if len(varying) == 1 and (size := table[varying[0]]).op == size_pb2.SIZE_OP_FREE:
                found.setdefault(varying[0], int(extent * size.value // table[index].value))
    return found


def values_at(graph: graph_pb2.Graph, shapes: Shapes) -> list[float]:
    """All of a graph's sizes for one batch. A count is as large as it can be."""
    free, values = free_values(graph.sizes, graph.inputs, shapes), list[float]()
    for index, size in enumerate(graph.sizes):
        values.append(free.get(index, compute(size, [values[x] for x in size.operands])))
    return values


def arguments_of(node: graph_pb2.Node) -> Iterator[graph_pb2.Argument]:
    """All that are no lists, those inside lists too, in order."""
    pending = node.args[::-1]
    while pending:
        if (argument := pending.pop()).HasField("list"):
            pending += argument.list.items[::-1]
        else:
            yield argument


def used_by(node: graph_pb2.Node) -> set[int]:
    """The sizes among a node's arguments."""
    kinds = ((x, x.WhichOneof("kind")) for x in arguments_of(node))
    return {getattr(x, kind) for x, kind in kinds if kind in KINDS}


class Range:
    """The batches for which a graph has room: no dimension in it may pass its bound."""

    def __init__(self, graph: graph_pb2.Graph) -> None:
        self._graph = graph
        shapes = (x.sizes for node in all_nodes(graph) for x in node.shapes)
        indices = set[int]().union(*shapes, *(x.type.sizes for x in graph.inputs))
        self._dimensions = {x for index in indices for x in digits(graph.sizes, index)}
        self._inputs = [value for value in graph.inputs if value.argument]

    def holds(self, shapes: Shapes, with_guards: bool = False) -> bool:
        if not all(x.argument in shapes for x in self._inputs):
            return False
        graph, values = self._graph, values_at(self._graph, shapes)
        return (
            all(
                list(shapes[x.argument]) == ([values[i] for i in x.type.sizes] or x.type.shape)
                for x in self._inputs
            )
            and all(0 <= values[x] <= graph.sizes[x].value for x in self._dimensions)
            and all(values[x] == 1 for x in (graph.guards if with_guards else ()))
        )
