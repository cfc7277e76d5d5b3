"""Evaluation, outputs, dropout and compiled segments, on batches of any size."""

import pytest
import torch
from torch import nn

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.model.twins import with_server
from tests.sizes import ragged
from tests.sizes.families import Family


class Model(nn.Module):
    def __init__(self, dropout=0.5):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        for layer in self.layers:
            x = x + self.drop(layer(x).tanh())
        return {"loss": x.square().mean(), "by_token": x[..., 0], "mean": x.mean()}


def without_dropout():
    return Model(0.0)


def features(rows, length):
    return {"x": torch.randn(rows, length, 6)}


def evaluate(plans):
    family = Family(Model, features)
    for plan in plans:
        plain, planned = family.model().eval(), meshplan.apply(family.model(), plan)
        for shape in ragged.SHAPES:
            batch = family.batch(*shape)
            own = ragged.own_rows(planned, batch)
            assert planned.step_local(**own).isfinite()
            assert planned.outputs["by_token"].shape == shape
            loss = planned.evaluate_local(**own)
            torch.testing.assert_close(planned.outputs | {"loss": loss}, plain(**batch))


def test_evaluation_and_outputs_have_each_batchs_size(server, client):
    graph = Family(Model, features).capture(evaluation=True, outputs=["by_token", "mean"])
    layouts = {"fsdp": 2, "micro_batch": 2, "recompute": "full"}, {"pp": 2, "micro_batch": 3}
    plans = [client.estimate(graph, "cpu:1x2", layout, advise=False) for layout in layouts]
    on_gloo(2, with_server, server.address, evaluate, plans)


def train_compiled(plan):
    family = Family(without_dropout, features)
    plain, planned = family.model(), meshplan.apply(family.model(), plan, compile=True)
    for shape in ragged.SHAPES:
        ragged.assert_same_step(plain, planned, family.batch(*shape))


@pytest.mark.full
def test_compiled_segments_take_any_size(server, client):
    graph = Family(without_dropout, features).capture()
    plan = client.estimate(graph, "cpu:1x2", {"dp": 2}, advise=False)
    on_gloo(2, with_server, server.address, train_compiled, plan)
