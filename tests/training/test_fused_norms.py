"""An RMS norm that a model spells out becomes PyTorch's operator, and nothing else does."""

import functools

import pytest
import torch
from torch import nn

import meshplan
from tests.sizes import ragged
from tests.training import harness


def root(x, power=2, dim=-1):
    return torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 0.1)


def llamas(x, weight):
    wide = x.float()
    return weight * (wide * root(wide)).to(x.dtype)


def gemmas(x, weight):
    wide = x.float()
    return (wide * root(wide) * (1 + weight.float())).type_as(x)


NORMS = {
    "llama": llamas,
    "gemma": gemmas,
    "bare": lambda x, w: torch.rsqrt(x.square().mean(-1, keepdim=True) + 0.1) * x + w,
    "twice scaled": lambda x, w: x * root(x) * w * w,
    "read twice": lambda x, w: (unit := x * root(x)) * w + unit,
}
OTHERS = {
    "of another": lambda x, w: x.sin() * root(x) * w,
    "fourth power": lambda x, w: x * root(x, power=4) * w,
    "over tokens": lambda x, w: x * root(x, dim=1) * w,
    "constant root": lambda x, w: x * root(x.detach()) * w,
    "shared root": lambda x, w: x * (scale := root(x)) * w + scale,
}


class Normed(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.layer, self.weight = name, nn.Linear(8, 8), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return (NORMS | OTHERS)[self.name](self.layer(x), self.weight).float().sin().mean()


def build(name, dtype=torch.float32):
    torch.manual_seed(0)
    return Normed(name).to(dtype), (torch.randn(4, 8, 8, dtype=dtype),), {}


def operators(plan):
    return [node.op for graph in plan.proto.program.graphs for node in graph.nodes]


@pytest.mark.parametrize("name", NORMS | OTHERS)
def test_only_a_norm_is_fused_and_it_trains(name):
    plan = ragged.random_plan(meshplan.capture(*build(name)), (1,), seed=1)
    assert ("aten.rms_norm" in operators(plan)) == (name in NORMS)
    harness.check_numbers(functools.partial(build, name), plan)


def test_on_cuda_the_casts_and_the_weight_join_it(client):
    graph = meshplan.capture(*build("llama", torch.bfloat16))
    fused = operators(client.plan(graph, "h100-80gb:1x1"))
    assert fused[:3] == ["aten.linear", "aten.rms_norm", "aten.to"]
    assert "aten.rms_norm" not in operators(client.estimate(graph, "h100-80gb:1x1", {}))
