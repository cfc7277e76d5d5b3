"""`bf16-mixed` narrows what autocast would, and nothing else."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from tests.model import twins
from tests.model.parts import Part
from tests.model.twins import WIDTH, Net, Twins, batch

pytestmark = pytest.mark.usefixtures("default_server")


def _timesteps(self, x):
    return ((x.float() * 100 + 700) * self.frequencies).sin()


MODELS = {
    "plain": Net,
    "large targets": lambda: Net(
        loss=lambda scores, labels: F.mse_loss(scores.float()[:, 0] + 1000, labels + 1000.5)
    ),
    "frequencies in a buffer": lambda: Net(
        Part(_timesteps, frequencies=torch.logspace(0, -2, WIDTH))
    ),
    "frequencies in a parameter": lambda: Net(
        Part(_timesteps, frequencies=nn.Parameter(torch.logspace(0, -2, WIDTH), False))
    ),
    "a float that comes twice": lambda: Net(
        loss=lambda scores, _: ((scores.float() - 280).float() + 280.7).square().mean()
    ),
    "a small residual": lambda: Net(
        Part(lambda self, x: (self.base + x) - self.base, base=torch.full((WIDTH,), 300.0))
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_that_of_autocast(name):
    both = Twins("alone", MODELS[name], precision="bf16-mixed", tolerance=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        expected = both.plain(**batch(1))
    expected.backward()
    both.assert_close("the loss", both.planned.step(**batch(1)), expected)
    both.assert_same_gradients()


def unfrozen_later(way):
    twins.seed(0)
    model = Net()
    model.layers[1].requires_grad_(False)
    plain = copy.deepcopy(model)
    planned = meshplan.apply(model, twins.make_plan(way, model, batch(0), precision="bf16-mixed"))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)  # Too small a step for bfloat16.
    planned.step(**batch(0))
    optimizer.zero_grad()
    before = planned.full_state_dict()["layers.1.weight"].double()
    for each in model, plain:
        each.requires_grad_(True)
    planned.step(**batch(0))
    optimizer.step()
    plain(**batch(0)).backward()
    moved = before - planned.full_state_dict()["layers.1.weight"].double()
    expected = 1e-4 * plain.layers[1].weight.grad
    assert (moved - expected).norm() < 0.1 * expected.norm()
    loss = planned.step(**batch(0))
    model.layers[1].requires_grad_(False)
    torch.testing.assert_close(planned.step(**batch(0)), loss)


@pytest.mark.parametrize("way", ["alone", "sharded"])
def test_a_layer_that_is_unfrozen_later_gets_a_master_weight(server, way):
    twins.run(server, way, unfrozen_later)


def resumed_after_unfreezing(way, folder):
    states = []
    for resumes in False, True:
        twins.seed(0)
        model = Net()
        model.layers[1].requires_grad_(False)
        plan = twins.make_plan(way, model, batch(0), precision="bf16-mixed")
        planned = meshplan.apply(model, plan)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for step in range(planned.load(folder, optimizer) if resumes else 0, 4):
            model.layers[1].requires_grad_(step > 0)
            planned.step(**batch(step))
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                planned.save(folder, optimizer)
        states.append(planned.full_state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["alone", "sharded"])
def test_that_master_weight_survives_a_restart_of_the_script(server, way, tmp_path):
    twins.run(server, way, resumed_after_unfreezing, tmp_path)
