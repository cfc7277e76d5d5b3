"""Patterns of operators that a plan runs as one, so that they split by rows."""

import functools

import pytest
import torch
from torch import nn

import meshplan
from tests.training import harness
from tests.training.programs import ops


class Filled(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second
        self.inner, self.outer = nn.Linear(8, 4), nn.Linear(8, 1)

    def forward(self, x):
        hidden, joined = self.inner(x), x.new_zeros(x.shape)
        joined[:, self.first] = hidden
        joined[:, self.second] = hidden.sum(1, keepdim=True)
        return self.outer(joined).square().mean()


def filled(*slices):
    torch.manual_seed(0)
    return Filled(*slices), (torch.randn(6, 8),), {}


@pytest.mark.parametrize(
    ("first", "second", "is_joined"),
    [
        (slice(4), slice(-4, None), True),
        (slice(4), slice(5, None), False),
        (slice(4), slice(3, None), False),
        (slice(4, None), slice(4), False),
        (slice(0, None, 2), slice(1, None, 2), False),
    ],
)
def test_only_slices_that_fill_a_blank_in_order_are_concatenated(client, first, second, is_joined):
    model, args, _ = filled(first, second)
    plan = client.plan(meshplan.capture(model, args, evaluation=False), "cpu:1x1")
    assert ("aten.cat" in ops(plan.proto.program)) == is_joined
    planned = meshplan.apply(filled(first, second)[0], plan)
    (expected := model(*args)).backward()
    torch.testing.assert_close(planned.step(*args), expected)
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (planned, model)))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.EmbeddingBag(500, 64, mode="sum"), nn.Linear(64, 1)

    def forward(self, indices, scales):
        return self.head(self.table(indices, per_sample_weights=scales)).square().mean()


def bags(rows):
    torch.manual_seed(0)
    return Bags(), (torch.randint(500, (rows, 5)), torch.rand(rows, 5)), {}


def test_equal_bags_split_by_rows_and_into_micro_batches(client):
    build = functools.partial(bags, 8)
    layout = {"dp": 2, "micro_batch": 2}
    plan = client.estimate(meshplan.capture(*build()), "cpu:1x2", layout, advise=False)
    assert (plan.proto.micro_batches, plan.proto.data_axes, plan.warnings) == (2, [0], [])
    harness.check_numbers(build, plan)
