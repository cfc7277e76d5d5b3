"""Operators that the server does not know, from capture to training."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import meshplan
from meshplan.v1 import analysis_pb2, graph_pb2
from tests import examples
from tests.analysis import eager
from tests.training import harness

pytestmark = pytest.mark.filterwarnings("error:the backward of")

ROWS, WIDTH = 256, 64
SIZE = ROWS * WIDTH * 4


@torch.library.custom_op("demo::swiglu", mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _backward(context, gradient):
    gate, up = context.saved_tensors
    return torch.ops.aten.silu_backward(gradient * up, gate), gradient * F.silu(gate)


swiglu.register_fake(lambda gate, _up: torch.empty_like(gate))
swiglu.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(swiglu(self.gate(x), self.up(x))).tanh().mean()


def build():
    torch.manual_seed(0)
    return Gated(), (torch.randn(ROWS, WIDTH),), {}


def analyze(client, rules, op="demo.swiglu"):
    analysis = client.analyze(meshplan.capture(*build(), rules=rules))
    (node,) = (node for node in analysis.nodes if node.op == op)
    return node, analysis.totals


def test_without_a_rule_an_op_is_taken_from_its_registrations(client):
    node, totals = analyze(client, {})
    assert (node.origin, node.saved_size) == (analysis_pb2.ORIGIN_RULE, 2 * SIZE)
    assert totals.saved_bytes == eager.measure(*build()).saved_bytes


@pytest.mark.parametrize("key", [swiglu, torch.ops.demo.swiglu, "demo::swiglu", "demo.swiglu"])
def test_a_rule_says_what_an_op_saves_and_computes(client, key):
    def rule(gate, _up):
        return meshplan.OpRule(
            saved_operands=[1], saved_bytes=100, fwd_flop=5 * gate.numel(), is_matmul=True
        )

    node, totals = analyze(client, {key: rule})
    assert (node.saved_size, node.fwd_flop) == (SIZE + 100, 5 * ROWS * WIDTH)
    assert totals.fwd_matmul_flop == 3 * 2 * ROWS * WIDTH * WIDTH + node.fwd_flop


def test_a_rule_overrides_a_built_in_op(client):
    assert analyze(client, {}, "aten.tanh")[0].saved_size == SIZE
    rule = meshplan.OpRule(saved_outputs=[], bwd_flop=7)
    node, _ = analyze(client, {torch.ops.aten.tanh: rule}, "aten.tanh")
    assert (node.origin, node.saved_size, node.bwd_flop) == (analysis_pb2.ORIGIN_RULE, 0, 7)


def test_a_request_may_hold_a_rule_for_an_op_that_exists_nowhere(client):
    graph = meshplan.Graph(examples.analyze_request().graph)
    node = next(node for node in graph.proto.nodes if node.name == "active")
    node.op = "acme.activation"
    with pytest.raises(meshplan.InvalidRequest, match="active"):
        client.analyze(graph)
    result = graph_pb2.TensorType(dtype="float32", shape=[examples.ROWS, examples.HIDDEN])
    node.rule.CopyFrom(graph_pb2.OpRule(outputs=[result], saved_bytes=12, fwd_flop=34))
    found = next(node for node in client.analyze(graph).nodes if node.name == "active")
    assert (found.saved_size, found.fwd_flop) == (12, 34)
    assert found.output_size == examples.ROWS * examples.HIDDEN * 4


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([swiglu], "rules must be a mapping"),
        ({"demo.swigloo": meshplan.OpRule()}, "swigloo"),
        ({swiglu: {"fwd_flop": 1}}, "is a dict"),
        ({swiglu: meshplan.OpRule(fwd_flop="many")}, "bad field"),
        ({swiglu: meshplan.OpRule(fwd_flop=-1)}, "swiglu.*fwd_flop"),
        ({swiglu: meshplan.OpRule(saved_operands=[2])}, "swiglu.*saved_operands"),
        ({swiglu: meshplan.OpRule(sharding="a b -> a b")}, "swiglu.*sharding"),
        ({swiglu: meshplan.OpRule(sharding="a b, b a -> a b")}, "swiglu.*sharding"),
    ],
)
def test_a_bad_rule_is_named(client, rules, words):
    with pytest.raises(meshplan.InvalidRequest, match=words):
        client.plan(meshplan.capture(*build(), rules=rules), "cpu:1x2")


def test_an_op_trains_split_as_its_rule_says(client):
    (warning,) = client.plan(meshplan.capture(*build()), "cpu:1x2").warnings
    assert "demo.swiglu" in warning
    graph = meshplan.capture(*build(), rules={swiglu: meshplan.OpRule(sharding="..., ... -> ...")})
    plan = client.plan(
        graph, "cpu:1x2", optimizer="sgd", pins={"up.weight": {"placement": "S0R"}}, mesh=[2]
    )
    assert not plan.warnings
    rules = [n.rule for g in plan.proto.program.graphs for n in g.nodes if n.op == "demo.swiglu"]
    assert [rule.outputs[0].shape for rule in rules] == [[ROWS, WIDTH // 2]]
    harness.check_numbers(build, plan, steps=2, custom_ops=["demo.swiglu"])


def test_apply_calls_only_the_ops_that_it_is_told_to_trust(client):
    model, args, _ = build()
    plan = client.plan(meshplan.capture(model, args), "cpu:1x1")
    with pytest.raises(meshplan.InvalidRequest, match="custom_ops"):
        meshplan.apply(model, plan)
    expected = model(*args)
    assert meshplan.apply(model, plan, custom_ops=[swiglu]).step(*args) == expected
