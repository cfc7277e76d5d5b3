"""Pointwise ops that lack PyTorch's tag: each is analysed as eager runs it, and is split."""

import torch
from torch import nn, special

import meshplan
from tests.analysis import eager

# Each takes a matrix of numbers between 0.1 and 0.9.
CALLS = [
    torch.absolute,
    torch.arccos,
    lambda x: torch.arccosh(x + 1),
    torch.arcsin,
    torch.arcsinh,
    torch.arctan,
    lambda x: torch.arctan2(x, x[0]),
    torch.arctanh,
    torch.fix,
    lambda x: x * x.greater(0.5) * x.greater_equal(x[0]) * x.not_equal(0.5),
    lambda x: x * x.less(0.5) * x.less_equal(x[0]),
    lambda x: x * x.isclose(x[0]) * x.isreal(),
    lambda x: x.clone().masked_fill_(x > 0.5, 0),
    nn.functional.hardswish,
    nn.functional.hardtanh,
    special.digamma,
    special.erf,
    special.erfc,
    special.erfinv,
    special.exp2,
    special.expit,
    special.expm1,
    lambda x: special.gammainc(x.detach(), x) + special.gammaincc(x.detach(), x),
    special.gammaln,
    special.i0,
    special.log1p,
    special.logit,
    lambda x: special.multigammaln(x + 1, 2),
    special.ndtr,
    lambda x: special.polygamma(1, x),
    special.psi,
    special.round,
    special.sinc,
    lambda x: special.xlogy(x, x[0]),
]


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.1, 0.9, 32).view(4, 8).clone())

    def forward(self, scale):
        return sum(call(self.weight * scale).sum() for call in CALLS)


def test_each_saves_what_eager_does_and_has_a_cost_and_a_rule(client):
    model, args = Calls(), (torch.ones(()),)
    graph = meshplan.capture(model, args, evaluation=False)
    analysis = client.analyze(graph)
    assert analysis.totals.saved_bytes == eager.measure(model, args).saved_bytes
    without_cost = {node.op for node in analysis.nodes if node.elementwise_cost is None}
    assert without_cost == {"aten.detach", "aten.select", "aten.sum"}
    assert client.plan(graph, "cpu:1x2", mesh=(2,)).warnings == []
