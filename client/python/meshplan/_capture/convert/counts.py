"""Writes the operators whose result has as many elements as a mask has true ones.

Such a number becomes a size of the graph. A node of the op "meshplan.count" finds it, and the
operator becomes one that is told it:

    hidden[labels != -100]      count(rows of the mask, n); select(hidden, mask, n)
    mask.nonzero()              count(rows of the mask, n); nonzero_static(mask, n)

Masks that are computed alike share one size, so that what they select is split alike.
"""

from collections import Counter
from typing import Any

import sympy
import torch
from torch import fx

from meshplan._capture.convert.writer import Value, Writer
from meshplan._capture.python_state.dimensions import current
from meshplan._capture.tracing import folding
from meshplan._operators.own import COUNT
from meshplan._torch import symbols
from meshplan._torch.operators import OpOverload, is_random

_aten = torch.ops.aten
_POSITIONS = (_aten.nonzero.default, _aten.argwhere.default)
_COLUMNS = (_aten.nonzero_numpy.default, _aten.where.default)
_PUTS = (_aten.index_put.default, _aten.index_put_.default)


class Counts:
    def __init__(self, writer: Writer, graph: fx.Graph) -> None:
        self._writer, self._graph = writer, graph
        self._numbers: dict[fx.Node, Any] = {}
        self._known: dict[Any, Any] = {}  # The symbol of each mask, by its number and version.

    def add(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Writes a node and returns its results. None if it is no such operator."""
        target, writer = node.target, self._writer
        sources: Any = node.args
        if target in (*_POSITIONS, *_COLUMNS) and _example(sources[0]).ndim:
            positions, shape = self._positions(node, sources[0], args[0])
            return positions if target in _POSITIONS else self._columns(node, positions, shape)
        if target is _aten.masked_select.default:
            is_alike = _shape(sources[0]) == _shape(sources[1]) != []
            return self._select(node, sources[1], *args) if is_alike else None
        is_put = target in _PUTS and _has_count(sources[2])
        if not (target is _aten.index.Tensor or is_put) or not any(map(_is_mask, sources[1])):
            return None
        if len(sources[1]) == 1 and not is_put:
            selected = self._select(node, sources[1][0], args[0], args[1][0])
            if selected is not None:
                return selected
        indices: list[Any] = []
        for source, index in zip(sources[1], args[1], strict=True):
            is_mask = _is_mask(source)
            indices += (
                self._columns(node, *self._positions(node, source, index)) if is_mask else [index]
            )
        return writer.call(node, (args[0], indices, *args[2:]), kwargs)

    def _select(self, node: fx.Node, source: fx.Node, tensor: Value, mask: Value) -> Value | None:
        count, shape = self._count(node, source, mask), _shape(node)
        # Where the model needs two counts to be equal, the trace has one symbol for both.
        if self._writer.sizes.index(shape[0]) != self._writer.sizes.index(count):
            return None
        return self._writer.add_step(node, "meshplan.select", (tensor, mask, count), [shape])[0]

    def _positions(self, node: fx.Node, source: fx.Node, mask: Value) -> tuple[Value, list[Any]]:
        shape = [self._count(node, source, mask), _example(source).ndim]
        add = self._writer.add_step
        return add(node, "aten.nonzero_static", (mask,), [shape], size=shape[0])[0], shape

    def _columns(self, node: fx.Node, positions: Value, shape: list[Any]) -> list[Value]:
        return self._writer.add_step(
            node, "aten.unbind.int", (positions, 1), [shape[:1]] * shape[1]
        )

    def _count(self, node: fx.Node, source: fx.Node, mask: Value) -> Any:
        sizes, add, shape = self._writer.sizes, self._writer.add_step, _shape(source)
        if not self._numbers:
            self._numbers = _numbered(self._graph)
        key = self._numbers[node][1][node.all_input_nodes.index(source)]
        if key not in self._known:
            count = self._known[key] = sizes.add_count(sympy.Mul(*shape))
            (flags,) = add(node, "aten.ne.Scalar", (mask, 0), [shape])
            (flags,) = add(node, "aten.unsqueeze", (flags, -1), [[*shape, 1]])
            inner = list(range(1, len(shape) + 1))
            (counts,) = add(node, "aten.sum.dim_IntList", (flags, inner), [shape[:1]])
            add(node, COUNT, (counts, count, shape[0]), [shape[:1]])
        extents = (size for tensor in folding.tensors_of(node) for size in tensor.shape)
        for symbol in set().union(*(symbols.expression(size).free_symbols for size in extents)):
            if not sizes.knows(symbol):
                sizes.alias(symbol, self._known[key])
        return self._known[key]


def _example(node: fx.Node) -> Any:
    return node.meta["val"]


def _shape(node: fx.Node) -> list[Any]:
    return [symbols.expression(size) for size in _example(node).shape]


def _has_count(node: fx.Node) -> bool:
    return not all(isinstance(current(size), int) for size in _example(node).shape)


def _is_mask(index: fx.Node | None) -> bool:
    return index is not None and _example(index).dtype == torch.bool and _example(index).ndim > 0


def _numbered(graph: fx.Graph) -> dict[fx.Node, tuple[int, list[Any]]]:
    """For each node a number that equal values share, and what stands for each of its operands."""
    found: dict[fx.Node, tuple[int, list[Any]]] = {}
    numbers: dict[Any, int] = {}
    versions = Counter[int]()

    def now(node: fx.Node) -> Any:
        return found[node][0], *(versions[x] for x in sorted(folding.storages_of([node])))

    for node in graph.nodes:
        is_pure = isinstance(node.target, OpOverload) and node.all_input_nodes
        is_pure = is_pure and not (is_random(node.target) or folding.writes(node))
        key = (
            repr((node.target, fx.node.map_arg((node.args, node.kwargs), now))) if is_pure else node
        )
        found[node] = numbers.setdefault(key, len(numbers)), [*map(now, node.all_input_nodes)]
        versions.update(folding.storages_of([node]) if folding.writes(node) else ())
    return found
