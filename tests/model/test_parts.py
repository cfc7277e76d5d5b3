"""The user's own gradients, and the effects of a forward pass, are those of plain PyTorch."""

import functools

import pytest

from tests.marks import mostly_full
from tests.model import parts, twins
from tests.model.twins import Net, Twins


def trains_alike(name, way):
    both = Twins(way, lambda: Net(parts.ALL[name]()))
    both.train(4)
    both.evaluate()
    both.train()


@pytest.mark.parametrize("way", mostly_full(twins.WAYS, "alone", "pipeline"))
@pytest.mark.parametrize("kind", ["GRADIENTS", "EFFECTS"])
def test_parts(server, kind, way):
    twins.run_each(server, way, [functools.partial(trains_alike, x) for x in getattr(parts, kind)])
