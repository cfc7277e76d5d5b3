"""What no step can stand for is refused, with the module and the line, and nothing changes."""

import copy
import itertools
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
TOTAL = torch.zeros(())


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


def branches_on_rand_after_dropout(_, x):
    x = torch.dropout(x, 0.5, True)
    return x if torch.rand([]) < 0.5 else -x


def keeps_a_number(self, x):
    self.last = x.mean().item()
    return x


def counts_in_an_array(self, x):
    self.array[0] += 1
    return x * self.array[0]


def writes_into_a_global(_, x):
    return x - TOTAL.add_(x.detach().mean())


def rewinds_the_generator(_, x):
    with torch.random.fork_rng():
        return torch.dropout(x, 0.5, True)


def reads_a_gradient(self, x):
    return self.inner(x) * (1 if self.inner.bias.grad is None else 2)


def takes_the_next(self, x):
    return x * next(self.schedule)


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
        (branches_on_rand_after_dropout, "'early.0'.*random number"),
        (keeps_a_number, "'early.0'.*early.0.last.*Keep the tensor"),
        (counts_in_an_array, "'early.0'.*NumPy array.*buffer"),
        (writes_into_a_global, "'early.0'.*Make it a buffer"),
        (rewinds_the_generator, "'early.0'.*Draw once"),
        (reads_a_gradient, "'early.0.inner.bias'.*into a buffer"),
        (takes_the_next, "early.0.schedule.*before each step"),
        (makes_a_parameter, "early.0.gain.*before the step"),
        (leaves_a_layer_frozen, "early.0.inner.weight.*before the step"),
    ],
)
def test_a_refusal_names_the_module_and_says_what_to_do(function, message):
    state = {"history": [], "array": numpy.zeros(1), "schedule": itertools.count(1)}
    model = Net(Part(function, generator=torch.Generator(), inner=linear(), **state))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(meshplan.InvalidRequest, match=f"(?s){message}") as raised:
        meshplan.parallelize(model, kwargs=batch(0)).step(**batch(0))
    assert "before" in message or function.__name__ in str(raised.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not (state["history"] or state["array"].any() or TOTAL)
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
