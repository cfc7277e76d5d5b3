"""A plan's modules, parameters and nodes, as the rows that tree.js folds and searches."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from meshplan._render.blocks import describe_splits, describe_storage
from meshplan._render.modules import Module, Nodes, sum_by_module
from meshplan._render.text import amounts, counted, flop, printable, size
from meshplan.v1 import analysis_pb2, graph_pb2, plan_pb2, program_pb2

_MAX_DEPTH = 32


class Parameter(NamedTuple):
    type: str
    bytes: int
    placement: str


class Cells(NamedTuple):
    kind: str  # "module", "parameter" or "node".
    what: str = ""
    placement: str = ""
    explanation: str = ""  # Of the placement.
    parameters: str = ""
    saved: str = ""
    forward: str = ""
    backward: str = ""
    sent: str = ""
    recomputed: str = ""


def tree_of(plan: plan_pb2.Plan) -> dict[str, Any]:
    """`root` is a row: a name, an index into `cells`, and its children.

    A row for several equal layers has `members` in place of children.
    """
    parameters = parameters_of(plan.program)

    def treatment(node: analysis_pb2.MetaInfo) -> Hashable:
        stored = tuple(parameters.get(name) for name in node.parameters)
        return (*node.sharding_spec, node.fwd_comm, node.bwd_comm, recomputation(node), stored)

    sizes = {name: parameter.bytes for name, parameter in parameters.items()}
    rows = _Rows(parameters)
    root = rows.module(sum_by_module(plan.nodes, sizes, _MAX_DEPTH, treatment))
    return {"root": root, "cells": [[*map(printable, cells)] for cells in rows.cells]}


def parameters_of(program: program_pb2.Program) -> dict[str, Parameter]:
    groups = {index: group for group in program.groups for index in group.parameters}
    found = {}
    for index, parameter in enumerate(program.parameters):
        group, type = groups.get(index, program_pb2.ParameterGroup()), parameter.input.type
        layout = plan_pb2.ParameterLayout(
            sharding_spec=_spec(parameter),
            shard_axes=group.shard_axes,
            replicate_axes=group.replicate_axes,
            gather=group.gather,
            on_host=parameter.on_host,
        )
        found[parameter.input.name] = Parameter(_type(type), _bytes(type), describe_storage(layout))
    return found


def recomputation(node: analysis_pb2.MetaInfo) -> str:
    again = {0: "", 1: "yes"}.get(node.reruns, f"{node.reruns} times")
    return ", ".join(filter(None, (again, "offloaded" * node.to_offload)))


def recomputed_share(nodes: Nodes) -> str:
    again = sum(node.reruns > 0 for node in nodes)
    return "all" if again == len(nodes) else f"{again:,} of {len(nodes):,}" if again else ""


class _Rows:
    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._parameters = parameters
        self.cells: dict[Cells, int] = {}  # Equal layers share theirs, which keeps the file small.

    def module(self, module: Module) -> dict[str, Any]:
        nodes = module.all_nodes
        cells = Cells(
            "module",
            _operator(nodes[0]) if len(nodes) == 1 else counted(len(nodes), "node"),
            *_placement(nodes[-1]),
            *_amounts(module.parameter_bytes, nodes),
            recomputed_share(nodes),
        )
        row = self._row(module.name or "(model)", cells)
        if module.members:
            return row | {"members": [self.module(member) for member in module.members]}
        return row | {"children": [*map(self.module, module.children), *self._leaves(module)]}

    def _leaves(self, module: Module) -> Iterator[dict[str, Any]]:
        nodes = module.own_nodes
        for name in dict.fromkeys(itertools.chain.from_iterable(n.parameters for n in nodes)):
            if each := self._parameters.get(name):
                cells = Cells("parameter", each.type, each.placement, parameters=size(each.bytes))
                yield self._row(name.removeprefix(f"{nodes[0].module_path}."), cells)
        for node in nodes:
            cells = Cells(
                "node",
                " ".join([_operator(node), *map(_type, node.outputs[:1])]),
                *_placement(node),
                *_amounts(0, [node]),
                recomputation(node),
            )
            yield self._row(node.name, cells)

    def _row(self, name: str, cells: Cells) -> dict[str, Any]:
        return {"name": printable(name), "cells": self.cells.setdefault(cells, len(self.cells))}


def _amounts(parameter_bytes: int, nodes: Nodes) -> tuple[str, str, str, str, str]:
    """The cells from `parameters` to `sent`, summed over the nodes."""
    saved, sent = sum(x.saved_size for x in nodes), sum(x.fwd_comm + x.bwd_comm for x in nodes)
    sizes = amounts(size, parameter_bytes, saved, sent)
    flops = amounts(flop, sum(x.fwd_flop for x in nodes), sum(x.bwd_flop for x in nodes))
    return sizes[0], sizes[1], flops[0], flops[1], sizes[2]


def _operator(node: analysis_pb2.MetaInfo) -> str:
    return node.op.removeprefix("aten.")


def _placement(node: analysis_pb2.MetaInfo) -> tuple[str, str]:
    spec = next(iter(node.sharding_spec), "")
    splits = describe_splits(spec)
    return spec, f"Its result is {f'split on {splits}' if splits else 'whole on every device'}"


def _spec(parameter: program_pb2.Parameter) -> str:
    def axes_on(dim: int) -> str:
        placed = enumerate(parameter.placement)
        return "".join(str(i) for i, on in placed if on.HasField("split") and on.split.dim == dim)

    dims = map(axes_on, range(len(parameter.input.type.shape)))
    return "".join(f"S{axes}" if axes else "R" for axes in dims)


def _type(type: graph_pb2.TensorType) -> str:
    return f"{type.dtype}[{', '.join(map(str, type.shape))}]"


def _bytes(type: graph_pb2.TensorType) -> int:
    bits = re.search(r"[0-9]{1,3}", type.dtype)  # As in "bfloat16". Only "bool" has none.
    return min(abs(math.prod(type.shape)), 2**63) * max(int(bits[0]) // 8 if bits else 1, 1)
