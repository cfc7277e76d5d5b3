"""Hashes and compares graphs, to tell whether a new trace computes what a plan was made for."""

import hashlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from meshplan._formats import sizes
from meshplan._formats.structure import all_nodes
from meshplan._operators.own import MASKED_ATTENTION
from meshplan.v1 import graph_pb2

_RESHAPES = {f"aten.{x}" for x in ("view", "reshape", "_unsafe_view", "alias", "contiguous")}
_PARTS = {"aten.slice", "aten.expand"}  # They change nothing if the shape stays.


def digest(graph: graph_pb2.Graph) -> bytes:
    """A hash of what it computes. Evaluation, guards, rules and the inputs' order do not count."""
    own = _canonical(graph)
    own.ClearField("evaluation")
    own.inputs.sort(key=lambda value: value.name)
    own.fixed_arguments.sort(key=lambda fixed: fixed.argument)
    used = {index for value in own.inputs for index in value.type.sizes}
    for node in all_nodes(own):
        node.ClearField("rule")
        if own.sizes:
            used.update(sizes.used_by(node), *(shape.sizes for shape in node.shapes))
    del own.guards[:], own.sizes[max(used, default=0) + 1 :]
    for size in own.sizes:
        size.ClearField("name")
    return hashlib.sha256(own.SerializeToString(deterministic=True)).digest()


def are_equal_at(a: graph_pb2.Graph, b: graph_pb2.Graph, shapes: sizes.Shapes) -> bool:
    """Whether two graphs that have sizes compute the same for a batch of these shapes."""
    steps = (_steps(graph, sizes.values_at(graph, shapes)) for graph in map(_canonical, (a, b)))
    return all(itertools.starmap(operator.eq, itertools.zip_longest(*steps)))


def _steps(graph: graph_pb2.Graph, values: Sequence[float]) -> Iterator[Any]:
    """What it does with these values of its sizes. A trace may or may not have a view of all."""
    held: dict[str, tuple[Any, list[float]]] = {}  # What stands for each value, and its shape.
    for value in graph.inputs:
        shape = [values[x] for x in value.type.sizes] or list(value.type.shape)
        held[value.name] = (value.name, value.type.dtype, value.data, value.requires_grad), shape

    def spelled(argument: graph_pb2.Argument) -> Any:
        match kind := argument.WhichOneof("kind"):
            case "value":
                return held[argument.value]
            case "list":
                return [spelled(item) for item in argument.list.items]
            case "size" | "real_size":
                return values[getattr(argument, kind)]
        return kind and getattr(argument, kind)

    count = itertools.count()
    for node in graph.nodes:
        shapes = [[values[x] for x in shape.sizes] for shape in node.shapes]
        op = node.op, node.overload
        args: list[Any] = [(x.name, spelled(x)) for x in node.args]
        is_view = node.op in _RESHAPES and node.overload != "dtype"
        if (is_view or node.op in _PARTS) and shapes == [args[0][1][1]]:
            held[node.outputs[0]] = args[0][1]
            continue
        if is_view:
            op, args = ("aten.reshape", ""), args[:1]
        if op == ("aten.slice", "Tensor"):  # Its end has many spellings, and shows in its shape.
            args = [args[0], [x or 0 for _, x in [*args[1:3], *args[4:]]]]
        yield op, args, shapes, node.no_grad, node.autocast
        yield from _steps(node.backward, values) if node.HasField("backward") else ()
        for name, shape in itertools.zip_longest(node.outputs, shapes):
            held[name] = next(count), shape
    yield [held[name] for name in graph.outputs]


def fingerprint_in_format_1(graph: graph_pb2.Graph) -> str:
    """The hash by which a plan of format 1 names its graph. Such a plan has no copy of it."""
    own = _canonical(graph)
    for each in (own, own.evaluation) if own.HasField("evaluation") else (own,):
        each.ClearField("autocast")
        for node in each.nodes:
            node.keeps_dtype = node.balances_router = False
    return hashlib.sha256(own.SerializeToString(deterministic=True)).hexdigest()


def difference(old: graph_pb2.Graph, new: graph_pb2.Graph) -> str:
    """Where two graphs first differ, for a message."""
    for before, after in itertools.zip_longest(_canonical(old).nodes, _canonical(new).nodes):
        if before != after:
            node = after or before
            module = repr(node.module_path) if node.module_path else "its own forward"
            return f"what it computes at {node.op} in {module}"
    return "its tensors or constants"


def _canonical(graph: graph_pb2.Graph) -> graph_pb2.Graph:
    """A copy in the one spelling that a server gives a graph of format 1."""
    own = graph_pb2.Graph()
    own.CopyFrom(graph)
    graphs = [own, *([own.evaluation] if own.HasField("evaluation") else [])]
    graphs += [node.backward for node in own.nodes if node.HasField("backward")]
    for each in graphs:
        each.format_version, each.torch_version = 1, ""
        for value in each.inputs:
            value.requires_grad = value.requires_grad
        for node in each.nodes:
            node.outputs[:] = node.outputs or [node.name]
            if node.op == MASKED_ATTENTION:
                node.args[-1].integer = 0  # Only an example with values shows its documents.
            for argument in node.args:
                if argument.HasField("device"):
                    argument.device = ""
    return own
