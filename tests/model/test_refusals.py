"""What no step can stand for is refused, with the module and the line, and nothing changes."""

import copy
import random

import numpy
import pytest
import torch
from torch import nn

import meshplan
from tests.model import twins
from tests.model.parts import Part, linear
from tests.model.twins import WIDTH, Net, Twins, batch

pytestmark = pytest.mark.usefixtures("default_server")


def logs_to_a_list(self, x):
    self.history.append(x.detach())
    return x


def draws_an_array(_, x):
    return x * torch.from_numpy(numpy.random.rand(WIDTH)).float()


def shuffles(_, x):
    return x[:, random.sample(range(WIDTH), WIDTH)]


def draws_from_its_generator(self, x):
    return x + torch.randn(WIDTH, generator=self.generator)


def draws_from_a_new_seed(_, x):
    generator = torch.Generator()
    generator.seed()
    return x + torch.randn(WIDTH, generator=generator)


def branches_on_a_value(_, x):
    return x if x.sum() > 0 else -x


def makes_a_parameter(self, x):
    self.gain = nn.Parameter(torch.ones(WIDTH))
    return x * self.gain


def leaves_a_layer_frozen(self, x):
    self.inner.requires_grad_(False)
    return self.inner(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (logs_to_a_list, "'early.0'.*history.*outputs="),
        (draws_an_array, "'early.0'.*Draw with torch.rand"),
        (shuffles, "'early.0'.*Draw with torch.rand"),
        (draws_from_its_generator, "'early.0'.*Leave `generator` out"),
        (draws_from_a_new_seed, "'early.0'.*Leave `generator` out"),
        (branches_on_a_value, "'early.0'.*torch.where"),
        (makes_a_parameter, "early.0.gain.*before the step"),
        (leaves_a_layer_frozen, "early.0.inner.weight.*before the step"),
    ],
)
def test_a_refusal_names_the_module_and_says_what_to_do(function, message):
    model = Net(Part(function, history=[], generator=torch.Generator(), inner=linear()))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(meshplan.InvalidRequest, match=f"(?s){message}") as raised:
        meshplan.parallelize(model, kwargs=batch(0)).step(**batch(0))
    assert "before the step" in message or function.__name__ in str(raised.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.early[0].history
    assert all(x.grad is None and x.requires_grad for x in model.parameters())


def test_an_argument_that_wants_a_gradient():
    planned = Twins("alone", Net).planned
    with pytest.raises(meshplan.InvalidRequest, match="argument 'x' requires a gradient"):
        planned.step(x=batch(0)["x"].requires_grad_(), y=batch(0)["y"])


def tied_by_memory(way):
    model = Net()
    model.layers[2].weight.data = model.layers[0].weight.data
    with pytest.raises(meshplan.InvalidRequest, match=r"'layers.0.weight'.* share their memory"):
        meshplan.apply(model, twins.make_plan(way, model, batch(0)))


def test_parameters_that_share_their_memory_are_not_pulled_apart(server):
    twins.run(server, "sharded", tied_by_memory)


def shared_by_stages(way):
    def make():
        norm = nn.BatchNorm1d(WIDTH, affine=False)
        return Net(norm, norm)

    with pytest.raises(meshplan.InvalidRequest, match="layers share the running statistics"):
        Twins(way, make).train()


def test_running_statistics_that_two_stages_would_update(server):
    twins.run(server, "pipeline", shared_by_stages)
