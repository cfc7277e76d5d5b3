"""Outputs as large as the logits are those of one process, and the promise counts them."""

import pytest
import torch

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.training.harness import check_peaks


class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.inner, self.head = (
            torch.nn.Embedding(16, 8),
            torch.nn.Linear(8, 8),
            torch.nn.Linear(8, 2048),
        )

    def forward(self, x):
        logits = self.head(self.inner(self.embed(x)))
        return {
            "loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), x.flatten()),
            "logits": logits,
        }


def build():
    torch.manual_seed(0)
    return Scores(), (torch.randint(16, (8, 32)),), {}


def compare(plan):
    model, args, _ = build()
    expected, planned = model(*args)["logits"], meshplan.apply(model, plan)
    planned.step(*args)
    torch.testing.assert_close(planned.outputs["logits"], expected)


@pytest.mark.parametrize(
    "layout", [{"dp": 2}, {"dp": 2, "micro_batch": 2}, {"pp": 2, "micro_batch": 2}]
)
def test_every_rank_gets_the_logits(client, layout):
    graph = meshplan.capture(*build(), outputs=["logits"], evaluation=False)
    plan = client.estimate(graph, "cpu:1x2", layout, advise=False)
    on_gloo(2, compare, plan)
    if "pp" not in layout:  # Without peers, the first mesh is sent nothing.
        check_peaks(build, plan)
