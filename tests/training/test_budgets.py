"""Plans at every budget: the promise is within it, and the step is eager's."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan import _verify
from meshplan._verify import runs
from meshplan.v1 import plan_pb2
from tests import zoo
from tests.training import harness
from tests.training.models import Gru, deep_llama, selu, stack, tiny

FAMILIES = ["llama", "gpt2", "mixtral", "bert", "t5", "vit", "swin_t", "resnet50", "unet", "lstm"]


def budgets(client, build, mesh, count, **options):
    """From the smallest to the peak of the fastest plan."""
    most = harness.make_plan(client, build, mesh, **options).peak_bytes
    # It comes last, since new measurements can move it.
    least = harness.make_plan(client, build, mesh, "min", **options).proto.memory_budget
    return [least + (most - least) * step // (count - 1) for step in range(count)]


def check_budgets(client, name, mesh, optimizer):
    # One device draws eager's dropout masks, so it keeps them.
    build = functools.partial(zoo.build if mesh == (1,) else harness.without_dropout, name)
    options = {"optimizer": optimizer, "measure": True}
    for budget in budgets(client, build, mesh, 5, **options):
        plan = harness.make_plan(client, build, mesh, budget, **options)
        print(budget, plan.proto.sequence, peak := _verify.check_peak(build, plan))
        assert peak.passed, peak
        # Split batch norms round differently, and AdamW's first step magnifies that.
        limit = 5e-2 if name == "unet" and mesh != (1,) else 1e-3
        harness.check_numbers(build, plan, limit=limit)


@pytest.fixture(scope="module")
def measuring():
    """A server of its own, since measurements change the plans of others."""
    with meshplan.Client() as client:
        yield client


@pytest.mark.full
@pytest.mark.parametrize("optimizer", ["none", "adamw"])
@pytest.mark.parametrize("name", FAMILIES)
def test_one_device_keeps_five_budgets(measuring, name, optimizer):
    check_budgets(measuring, name, (1,), optimizer)


@pytest.mark.full
@pytest.mark.parametrize("optimizer", ["none", "adamw"])
@pytest.mark.parametrize("name", ["llama", "t5", "unet"])
def test_2x2_keeps_five_budgets(measuring, name, optimizer):
    check_budgets(measuring, name, (2, 2), optimizer)


@pytest.fixture(scope="module", params=[4, pytest.param(32, marks=pytest.mark.full)])
def llama(request):
    return functools.partial(deep_llama, request.param)


def plans_at_15_budgets(client, build, **options):
    graph = meshplan.capture(*build())
    plan = functools.partial(client.plan, graph, "cpu:1x1", optimizer="none", **options)
    most = plan().peak_bytes
    with pytest.raises(meshplan.Infeasible) as raised:
        plan(memory_budget=1)
    least = raised.value.min_memory_budget
    return [plan(memory_budget=round(least * (most / least) ** (i / 14))) for i in range(15)]


@pytest.mark.full
def test_a_llama_keeps_15_budgets(measuring, llama):
    # The smallest plan can peak inside attention, whose workspace counts only if it is measured.
    for plan in plans_at_15_budgets(measuring, llama, measure=True):
        peak = runs.steady_peak(runs.Job(llama, "none", (), 1, ()), plan)
        assert 0.97 * plan.peak_bytes <= peak <= plan.proto.memory_budget


def test_a_llama_is_never_faster_in_less(client, llama):
    for smaller, larger in itertools.pairwise(plans_at_15_budgets(client, llama)):
        assert smaller.step_seconds >= larger.step_seconds


def dropout():
    return nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.5), nn.Linear(64, 32))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return self.norm(self.linear(x)).tanh() * self.steps


class Router(nn.Module):
    """Noise decides the top 2, so another draw would route differently."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 4), nn.Linear(32, 4 * 32)

    def forward(self, x):
        scores = self.gate(x)
        weights, chosen = (scores + torch.randn_like(scores)).topk(2)
        picked = self.experts(x).view(-1, 4, 32).take_along_dim(chosen[..., None], 1)
        return (F.gelu(picked) * weights.softmax(1)[..., None]).sum(1)


@pytest.mark.parametrize("block", [selu, dropout, Counting, Router, Gru])
def test_the_smallest_plan_equals_eager_with_the_same_seed(client, block):
    build = functools.partial(stack, block)
    plan = harness.make_plan(client, build, (1,), "min")
    assert plan.proto.program.stages[0].regions
    harness.check(build, plan, steps=2)


def test_kept_products_that_an_operator_overwrites_are_computed_again(client):
    build = functools.partial(stack, Gru, 2)
    harness.check_numbers(
        build, harness.make_plan(client, build, (1,), pins={"*": {"keep": "matmul"}})
    )


@pytest.mark.parametrize("mesh", [(1,), (2,)], ids=str)
def test_a_deep_network_gets_nested_regions(client, mesh):
    build = functools.partial(stack, Counting if mesh == (1,) else selu, 24)
    pins = {"*": {"storage": "sharded"}, "*.weight": {"placement": "RR"}}
    plan = harness.make_plan(client, build, mesh, "min", pins=pins if mesh == (2,) else None)
    assert max(len(node.activation_checkpoint) for node in plan.proto.nodes) > 1
    assert "Sequence" in str(plan) and "runs again up to" in str(plan)
    harness.check(build, plan, steps=2)


def test_cheap_operators_are_recomputed_before_any_product(client):
    plan = harness.make_plan(client, functools.partial(deep_llama, 4), (1,), 0.75).proto
    assert plan.program.stages[0].regions and plan.recompute_flop == 0


def test_the_timeline_follows_the_step_and_holds_the_peak(client):
    plan = harness.make_plan(client, tiny, (1,), 0.9, optimizer="sgd").proto
    segments = list(range(len(plan.program.stages[0].segments)))
    assert [(getattr(period, "pass"), period.segment) for period in plan.timeline] == [
        (plan_pb2.PASS_PROLOGUE, 0),
        *((plan_pb2.PASS_FORWARD, index) for index in segments),
        *((plan_pb2.PASS_BACKWARD, index) for index in reversed(segments)),
        (plan_pb2.PASS_UPDATE, 0),
    ]
    assert max(period.peak_bytes for period in plan.timeline) == plan.peak_bytes
    assert sum(period.seconds for period in plan.timeline) == pytest.approx(plan.step_seconds)


def test_a_plan_that_only_regions_inside_segments_make_fit_has_a_finite_gap(client):
    graph = meshplan.capture(*zoo.build("unet", "meta"))
    assert 0 <= client.plan(graph, "cpu:1x1", memory_budget="14MB", optimizer="sgd").gap < 10
