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
from meshplan._distributed.shares import Shares
from meshplan._formats.sizes import arguments_of
from meshplan._runtime.parameters.matching import literal
from meshplan._runtime.program.calls import Call
from meshplan._runtime.program.graphs import build_graph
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


class Run:
    """The whole graph on one rank, with every value that it computes."""

    def __init__(self, program):
        self.mesh, self.whole = Mesh(program, torch.device("cpu")), program.graphs[0]
        self.shares = Shares(program, {}, self.mesh)
        values = dict(Samples().named_parameters())
        values |= {x.name: literal(x) for x in self.whole.inputs if x.name not in values}
        names = [name for node in self.whole.nodes for name in node.outputs or [node.name]]
        graph = graph_pb2.Graph(inputs=self.whole.inputs, nodes=self.whole.nodes, outputs=names)
        torch.manual_seed(0)
        results = self._call(graph, [values[x.name] for x in graph.inputs])
        self.values = values | dict(zip(names, results, strict=True))

    def plain(self, strategy):
        """The node of which a graph is a strategy, as a graph."""
        node = self.whole.nodes[int(strategy.fixed_arguments[0].argument)]
        outputs = node.outputs or [node.name]
        return graph_pb2.Graph(inputs=strategy.inputs, nodes=[node], outputs=outputs)

    def results(self, graph, values):
        """Its outputs, its inputs' gradients, and its inputs as it left them."""
        given = (values[x.name] for x in graph.inputs)
        inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in given]
        outputs = self._call(graph, inputs)
        roots = [y for y in outputs if y.requires_grad]
        torch.manual_seed(0)
        torch.autograd.backward(roots, [torch.randn(y.shape, dtype=y.dtype) for y in roots])
        return outputs, [x.grad for x in inputs], inputs

    def _call(self, graph, inputs):
        call = Call(Randomness(self.mesh, ()), self.shares)
        return build_graph(graph, (), self.mesh, ())(call, *inputs)


def wrong_strategies(program):
    run, wrong = Run(program), []
    for graph in program.graphs[1:]:
        plain = run.plain(graph)
        op = plain.nodes[0].op
        # Random numbers have tests of their own, so here only their shapes count.
        is_random = any(each.HasField("seeding") for each in graph.nodes)
        found, expected = run.results(graph, run.values), run.results(plain, run.values)
        if is_random or op == "aten.empty_like":
            found, expected = found[0][0].shape, expected[0][0].shape
        try:
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            wrong.append(f"{op}, {graph.fixed_arguments[0].value}: {error}")
    return wrong


def habits(run, graph, values):
    """Whether it saves a tensor, and which inputs get a finite gradient."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        gradients = run.results(graph, values)[1]
    return bool(saved), [x is not None and bool(x.isfinite().all()) for x in gradients]


def wrong_without_rows(program):
    """Of the strategies that split dimension 0 of the first operand, and run the node as it is."""
    run, wrong, count = Run(program), [], 0
    for graph in program.graphs[1:]:
        plain, specs = run.plain(graph), graph.fixed_arguments[0].value.split(" with ")[1:]
        node, *others = (x for x in graph.nodes if x.op != "meshplan.collective")
        numbers = [[x for x in arguments_of(n) if not x.value] for n in (node, plain.nodes[0])]
        if others or numbers[0] != numbers[1] or not "".join(specs).startswith("S0"):
            continue
        values, names = (
            dict(run.values),
            (x for a in plain.nodes[0].args for x in (a, *a.list.items)),
        )
        for name, spec in zip(
            (x.value for x in names if x.value), specs[0].split(" "), strict=True
        ):
            if "S0" in spec:
                values[name] = values[name].narrow(spec.index("S0"), 0, 0)
        plain.inputs[0].type.sizes.append(0)  # As in a program for batches of any size.
        count += 1
        try:
            assert habits(run, plain, values) == habits(run, plain, run.values)
        except (AssertionError, RuntimeError, IndexError, ValueError) as error:
            wrong.append(f"{node.op}, {specs[0]}: {error}")
    return wrong, count


def test_every_rule_has_a_sample():
    program = strategies((2,))
    sampled = {node.op for node in program.graphs[0].nodes}
    missing = {rule.argument for rule in program.fixed_arguments} - sampled
    # The planner makes these. tests/scale/test_experts.py and test_tiles.py train their splits.
    assert missing == {"meshplan.routed_experts", "meshplan.tiled"}


@pytest.mark.parametrize("mesh", [(2,), pytest.param((2, 2), marks=pytest.mark.full)], ids=str)
def test_every_strategy_equals_the_whole_op(mesh):
    program = strategies(mesh)
    print(f"{len(program.graphs) - 1} strategies of {len(program.fixed_arguments)} rules")
    for wrong in ranks.on_gloo(math.prod(mesh), wrong_strategies, program):
        assert not wrong, "\n".join(wrong)


def test_a_rank_without_rows_runs_every_op_and_gives_every_gradient():
    wrong, count = ranks.on_fake_rank(2, 1, wrong_without_rows, strategies((2,)))
    assert count > 200 and not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.ops.meshplan.weighted(x.mean(), len(x), 4),
        lambda x: torch.ops.meshplan.moments(x, [0, 2, 3]),
        lambda x: torch.ops.meshplan.causal_attention(x, x, x, 0, 0.0, None, False),
    ],
)
def test_so_do_the_operators_that_only_a_lowering_emits(call):
    def saves(rows):
        x, saved = torch.randn(rows, 2, 4, 4, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            result = call(x)
        assert result.isfinite().all() and torch.autograd.grad(result.sum(), x)[0].shape == x.shape
        return bool(saved)

    assert saves(0) == saves(2)
