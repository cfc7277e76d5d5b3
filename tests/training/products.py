"""A model whose plan, written by hand, gives each weight another layout."""

import itertools

import torch
from torch import nn

from meshplan.v1 import graph_pb2, program_pb2
from tests.training import programs

# What a mesh axis does with a parameter. A pair is a split, as (dim, blocks).
ROLES = ["whole", "shard", "replicate", (0, 1), (0, 3), (1, 1), (1, 3)]


def layouts(axes):
    for roles in itertools.product(ROLES, repeat=axes):
        dims = [role[0] for role in roles if isinstance(role, tuple)]
        if len(set(dims)) == len(dims) and not ("shard" in roles and (0, 3) in roles):
            yield roles


class Products(nn.Module):
    def __init__(self, count, rows):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(rows, 18) for _ in range(count))

    def forward(self, x):
        return sum((weight * x).sin().mean() for weight in self.weights)


def build(count, rows):
    torch.manual_seed(0)
    return Products(count, rows), (torch.randn(rows, 18) / 4,), {}


def products_plan(mesh, all_roles, rows, optimizer):
    """A segment for each weight, which adds its term to the loss."""
    plan = programs.empty_plan(*mesh, optimizer=optimizer)
    program, tensor_type = plan.proto.program, {"dtype": "float32", "shape": [rows, 18]}
    program.inputs.add(name="x", type=tensor_type, argument="0")
    for index, roles in enumerate(all_roles):
        name, graph = f"weights.{index}", program.graphs.add()
        inputs = ["x", name, *([program.loss] if index else [])]
        graph.inputs.extend(graph_pb2.Input(name=each) for each in inputs)
        parameter = program.parameters.add(
            input={"name": name, "kind": "INPUT_KIND_PARAMETER", "type": tensor_type}
        )

        def change(value, axis, *how, graph=graph, **splits):
            message = programs.collective(axis, mesh[axis], *how, **splits)
            return programs.add_node(graph, "meshplan.collective", value, collective=message)

        x = "x"
        for axis, role in enumerate(roles):
            split = programs.split(role) if isinstance(role, tuple) else None
            parameter.placement.add(split=split)
            parameter.gradient_placement.add(split=split)
            if split:
                x = change(x, axis, "slice", "all_gather", target=role)
            elif role != "whole":
                parameter.gradient_placement[axis].partial = True
                x = change(x, axis, "mask", "identity")  # The others add sin(0).
        term = programs.add_node(graph, "aten.mul.Tensor", name, x)
        term = programs.add_node(graph, "aten.sum", programs.add_node(graph, "aten.sin", term))
        term = programs.add_node(graph, "aten.div.Scalar", term)
        graph.nodes[-1].args.add(integer=rows * 18)
        for axis, role in enumerate(roles):
            term = term if role == "whole" else change(term, axis, "all_reduce", "identity")
        if index:
            term = programs.add_node(graph, "aten.add.Tensor", term, program.loss)
        graph.outputs.append(term)
        program.loss = f"loss {index}"
        segment = program.stages[0].segments.add(graph=index + 1, inputs=inputs)
        segment.outputs.append(program.loss)
        if "shard" in roles or "replicate" in roles:
            segment.groups.append(len(program.groups))
            program.groups.add(
                parameters=[index],
                shard_axes=[axis for axis, role in enumerate(roles) if role == "shard"],
                replicate_axes=[axis for axis, role in enumerate(roles) if role == "replicate"],
                gather=(program_pb2.GATHER_PER_PASS, program_pb2.GATHER_PER_MICRO_BATCH)[index % 2],
            )
        if index % 3 == 0:
            program.stages[0].regions.add(begin=index, end=index + 1)
    return plan
