"""The odd models, planned on a mesh and held against plain PyTorch."""

import functools

import pytest
import torch

from tests.training import harness
from tests.training.odd_models import (
    FUNCTIONS,
    build,
    loss,
    state_that_advances,
    writes_through_views,
)


@pytest.mark.full
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("mesh", "budget", "pins"),
    [((2, 2), "min", None), ((2,), None, {"*": {"keep": "matmul", "storage": "sharded"}})],
    ids=["smallest", "recomputed"],
)
def test_an_odd_model_trains(client, function, mesh, budget, pins):
    model = functools.partial(build, function)
    plan = harness.make_plan(client, model, mesh, budget, "sgd", pins=pins)
    harness.check(model, plan, steps=2)


def test_writes_through_views_reach_every_reader(client):
    model = functools.partial(build, writes_through_views)
    harness.check_numbers(model, harness.make_plan(client, model, (2,), "min"))


def unseen_write(m, x, y):
    hidden = m.a(x)
    with torch.no_grad():
        hidden.clamp_(max=1)
    return loss(hidden, y)


def test_a_write_that_autograd_does_not_see_leaves_the_gradient_alone(client):
    model = functools.partial(build, unseen_write)
    harness.check_numbers(model, harness.make_plan(client, model, (2,)))


def test_state_advances_once_a_step_on_a_mesh(client):
    model = functools.partial(build, state_that_advances)
    harness.check_numbers(model, harness.make_plan(client, model, (2, 2), "min", "sgd"), steps=2)
