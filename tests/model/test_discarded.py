"""A tensor that forward leaves for outside code, and that a step does not keep, cannot be used."""

import copy
import pickle

import numpy
import pytest
import torch

import meshplan
from tests.model.parts import Part
from tests.model.twins import WIDTH, Net, Twins, batch

pytestmark = pytest.mark.usefixtures("default_server")


def in_an_attribute(self, x):
    x.retain_grad()
    self.kept = x
    return x


def a_scalar_with_its_gradient(self, x):
    self.kept = x.mean()
    self.kept.retain_grad()
    return x - self.kept


def in_a_dict(self, x):
    self.features["x"] = x.detach()
    return x


def in_a_new_list(self, x):
    self.kept = ["name", x]
    return x


def in_a_list_that_is_cleared(self, x):
    self.seen.clear()
    self.seen.append(x)
    return x


def too_large(self, x):
    self.kept = x.detach().repeat(1 << 12, 1)
    return x


READERS = {
    in_an_attribute: lambda part: part.kept.grad,
    a_scalar_with_its_gradient: lambda part: part.kept.grad,
    in_a_dict: lambda part: torch.stack([part.features["x"]]),
    in_a_new_list: lambda part: 2 * part.kept[1],
    in_a_list_that_is_cleared: lambda part: part.seen[0][0],
    too_large: lambda part: numpy.asarray(part.kept),
}


@pytest.mark.parametrize("function", READERS)
@pytest.mark.parametrize("has_run", [False, True])
def test_its_use_raises_and_the_model_trains_on(function, has_run, monkeypatch):
    def prepare(model):
        return has_run and model(**batch(0))

    both = Twins(
        "alone", lambda: Net(Part(function, features={}, seen=[])), batch, prepare, evaluation=False
    )
    both.train(2)
    with pytest.raises(meshplan.InvalidRequest, match=r"model\.early\.0\.\w+.*outputs="):
        READERS[function](both.model.early[0])
    monkeypatch.setattr(torch.export, "export", None)  # The guards hold.
    both.train()
    pickle.loads(pickle.dumps(copy.deepcopy(both.model)))(**batch(0))


def cached(self, x):
    if WIDTH not in self.tables:
        self.tables[WIDTH] = torch.arange(WIDTH).sin()
    return x + self.tables[WIDTH]


def test_a_cache_of_constants_stays_usable():
    both = Twins("alone", lambda: Net(Part(cached, tables={})))
    both.train(4)
    both.assert_close("the loss", both.model(**batch(0)), both.plain(**batch(0)))
