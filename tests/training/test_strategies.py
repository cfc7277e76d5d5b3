"""Every strategy of every rule, run on shards, against the op on whole tensors."""

import functools
import math
import subprocess

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import meshplan
from meshplan._distributed.mesh import Mesh
from meshplan._runtime.parameters.matching import literal
from meshplan._runtime.program.graphs import Call, build_graph
from meshplan._runtime.program.randomness import Randomness
from meshplan._verify import ranks
from meshplan.v1 import graph_pb2, planner_pb2, program_pb2
from tests.training import op_samples


class Samples(nn.Module):
    """The sum of all samples' results. A first run finds the tensors that they ask for."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tensors = nn.ParameterList()

        def add(tensor):
            self.tensors.append(nn.Parameter(tensor, tensor.is_floating_point()))
            return self.tensors[-1]

        self.total(
            lambda *shape: add(torch.randn(shape)), lambda n, *shape: add(torch.randint(n, shape))
        )

    def forward(self):
        tensors = iter(self.tensors)
        return self.total(*[lambda *_: next(tensors)] * 2)

    @staticmethod
    def total(x, index):
        results = pytree.tree_leaves([list(family(x, index)) for family in op_samples.FAMILIES])
        return sum((y.abs() if y.is_complex() else y).sum() for y in results)


@functools.cache
def strategies(mesh):
    graph = meshplan.capture(Samples()).proto
    request = planner_pb2.PlanRequest(graph=graph, cluster=f"cpu:1x{math.prod(mesh)}", mesh=mesh)
    done = subprocess.run("all_strategies", input=request.SerializeToString(), capture_output=True)
    if done.stderr:
        pytest.fail(done.stderr.decode())
    return program_pb2.Program.FromString(done.stdout)


def run(graph, values, mesh):
    """Its outputs, its inputs' gradients, and its inputs as it left them."""
    inputs = [
        values[x.name].detach().clone().requires_grad_(values[x.name].requires_grad)
        for x in graph.inputs
    ]
    outputs = build_graph(graph, (), mesh, ())(Call(Randomness(mesh, ())), *inputs)
    roots = [y for y in outputs if y.requires_grad]
    torch.manual_seed(0)
    torch.autograd.backward(roots, [torch.randn(y.shape, dtype=y.dtype) for y in roots])
    return outputs, [x.grad for x in inputs], inputs


def wrong_strategies(program):
    mesh, (whole, *graphs) = Mesh(program, torch.device("cpu")), program.graphs
    values = dict(Samples().named_parameters())
    values |= {x.name: literal(x) for x in whole.inputs if x.name not in values}
    names = [name for node in whole.nodes for name in node.outputs or [node.name]]
    everything = graph_pb2.Graph(inputs=whole.inputs, nodes=whole.nodes, outputs=names)
    torch.manual_seed(0)
    results = build_graph(everything, (), mesh, ())(
        Call(Randomness(mesh, ())), *(values[x.name] for x in whole.inputs)
    )
    values |= zip(names, results, strict=True)

    wrong = []
    for graph in graphs:
        (label,) = graph.fixed_arguments
        node = whole.nodes[int(label.argument)]
        plain = graph_pb2.Graph(
            inputs=graph.inputs, nodes=[node], outputs=node.outputs or [node.name]
        )
        # Random numbers have tests of their own, so here only their shapes count.
        is_random = any(each.HasField("seeding") for each in graph.nodes)
        found, expected = run(graph, values, mesh), run(plain, values, mesh)
        if is_random or node.op == "aten.empty_like":
            found, expected = found[0][0].shape, expected[0][0].shape
        try:
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            wrong.append(f"{node.op}, {label.value}: {error}")
    return wrong


def test_every_rule_has_a_sample():
    program = strategies((2,))
    sampled = {node.op for node in program.graphs[0].nodes}
    missing = {rule.argument for rule in program.fixed_arguments} - sampled
    assert not missing


@pytest.mark.parametrize("mesh", [(2,), pytest.param((2, 2), marks=pytest.mark.full)], ids=str)
def test_every_strategy_equals_the_whole_op(mesh):
    program = strategies(mesh)
    print(f"{len(program.graphs) - 1} strategies of {len(program.fixed_arguments)} rules")
    for wrong in ranks.on_gloo(math.prod(mesh), wrong_strategies, program):
        assert not wrong, "\n".join(wrong)
