"""Captured graphs run by `apply` on one device, with and without a checkpoint, against eager."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import meshplan
from tests import zoo
from tests.training import harness, programs

KEEPS = {"plain": None, "checkpoint": (), "selective": ("aten.linear", "aten.conv1d")}


class Assorted(nn.Module):
    """Random operators, state that advances, literals, lists, and both kinds of mode."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.convolution, self.norm = nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4)
        self.norm.count, self.norm.average = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.zeros(()))
        self.table = torch.linspace(0, 1, 8)

    def forward(self, x, power):
        self.norm.count[1:] += 1
        x = nn.functional.dropout(self.first(x), 0.5) * self.table
        x = self.norm(self.convolution(x)) * (self.norm.count.sum() + torch.tensor([0.5]))
        with torch.no_grad():
            noise = torch.empty_like(x).uniform_(-1, 1) * x.mean()
            self.norm.average = 0.9 * self.norm.average + 0.1 * x.std()
        with torch.autocast("cpu", torch.bfloat16):
            x = self.second(x + noise)
        left, _, right = x.float().clamp(float("-inf"), 9).split(3, -1)
        return (left.max(-1).values * right.sum(-1)).pow(power).mean() / self.norm.average / 100


def assorted():
    torch.manual_seed(0)
    return Assorted(), (torch.randn(3, 4, 8),), {"power": 2}


@pytest.mark.parametrize("keep", KEEPS)
def test_a_graph_trains_as_its_model_does(keep):
    plan = programs.one_segment(assorted, KEEPS[keep])
    plan.proto.graph.CopyFrom(plan.proto.program.graphs[1])
    plan.proto.graph_fingerprint = "a step traces the model only if the plan has one"
    harness.check_numbers(assorted, plan, steps=3)


@pytest.mark.full
@pytest.mark.parametrize("keep", ["plain", "checkpoint"])
@pytest.mark.parametrize("name", sorted(zoo.RUNNABLE.keys() - {"mixtral"}))  # It has a custom op.
def test_the_zoo_trains_as_in_eager(name, keep):
    build = functools.partial(zoo.build, name)
    harness.check_numbers(build, programs.one_segment(build, KEEPS[keep]))


def layers():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    return zoo.CrossEntropy(model), (torch.randn(2, 8), torch.tensor([1, 2])), {}


@pytest.mark.parametrize(("keep", "products"), [("plain", 5), ("checkpoint", 7), ("selective", 5)])
def test_a_checkpoint_computes_again_what_it_does_not_keep(keep, products):
    model, args, _ = layers()
    planned = meshplan.apply(model, programs.one_segment(layers, KEEPS[keep]))
    with FlopCounterMode(display=False) as counter:
        planned.step(*args)
    assert counter.get_total_flops() == products * 2 * 2 * 8 * 8


def test_the_callers_modes_do_not_change_a_step():
    model, args, _ = layers()
    planned = meshplan.apply(model, programs.one_segment(layers))
    with torch.no_grad(), torch.autocast("cpu"):
        loss = planned.step(*args)
    assert torch.equal(loss, model(*args)) and not loss.requires_grad
    assert all(type(p) is nn.Parameter and p.grad is not None for p in planned.parameters())
