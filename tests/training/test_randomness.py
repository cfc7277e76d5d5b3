"""Dropout on a mesh, where masks cannot equal one process's."""

import copy
import functools
import itertools

import torch
import torch.distributed as dist
from torch import nn

import meshplan
from meshplan._verify import ranks, runs
from tests import zoo
from tests.training import harness
from tests.training.models import tensor_parallel


class Masks(nn.Module):
    """The gradient of each weight is its dropout mask."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(64, 63) for _ in range(2))

    def forward(self, x):
        first, second = (nn.functional.dropout(x * weight, 0.5) for weight in self.weights)
        return (first + second).sum()


def masks():
    return Masks(), (torch.ones(64, 63),), {}


def local_masks(plan):
    """One for each seed, step and node."""
    found = []
    torch.manual_seed(dist.get_rank())
    for seed in range(2):
        model, args, _ = masks()
        planned, state = meshplan.apply(model, plan, seed=seed), torch.get_rng_state()
        for _ in range(2):
            model.zero_grad()
            planned.step(*args)
            found += [weight.grad.to_local() for weight in planned.parameters()]
        assert torch.equal(torch.get_rng_state(), state)
    return found


def test_masks_are_equal_on_replicas_and_differ_otherwise(client):
    plan = harness.make_plan(client, masks, (2, 2), pins={"weights.*": {"placement": "S0R"}})
    first, first_replica, second, second_replica = ranks.on_gloo(4, local_masks, plan)
    torch.testing.assert_close((first, second), (first_replica, second_replica))
    for a, b in itertools.combinations(first + second, 2):
        assert 0.4 < (a == b).float().mean() < 0.6


gpt2 = functools.partial(zoo.build, "gpt2")


def gradients(plans):
    found = []
    for plan in plans:
        model, args, kwargs = gpt2()
        planned = meshplan.apply(model, plan)
        torch.manual_seed(dist.get_rank() + 10 * len(found))
        loss = planned.step(*args, **kwargs)
        found.append([loss, *(runs.whole(p.grad) for p in planned.parameters())])
    return found


def test_gpt2_draws_the_same_masks_on_replicas_and_in_recomputation(client):
    pins = tensor_parallel("gpt2") | {"*": {"keep": "input"}}
    recomputing = harness.make_plan(client, gpt2, (2, 2), pins=pins)
    saving = copy.deepcopy(recomputing)
    assert saving.proto.program.stages[0].regions
    saving.proto.program.stages[0].ClearField("regions")
    results = ranks.on_gloo(4, gradients, [saving, recomputing])
    for found in itertools.chain(*results):
        torch.testing.assert_close(found, results[0][0], atol=1e-7, rtol=1e-5)
