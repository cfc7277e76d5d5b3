"""Plans of formats 1 and 2, which were for one size of batch and had `pad` to fill smaller ones."""

import os
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.sizes import ragged
from tests.sizes.families import Family, tokens

PLANS = sorted(Path(__file__).with_name("padded").glob("*.pb"))
pytestmark = pytest.mark.parametrize("path", PLANS, ids=lambda path: path.stem)


class Model(nn.Module):
    """The plans are for 12 rows of 24 tokens on two ranks."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(48, 16), nn.Linear(16, 48)

    def forward(self, input_ids, labels):
        logits = self.head(self.embed(input_ids).tanh())
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


FAMILY = Family(Model, tokens)


def test_one_more_program_runs_all_smaller_batches_at_their_own_size(server, path):
    assert ragged.check(server, FAMILY, [meshplan.Plan.load(path)]) == [2]


def train_without_server(plan):
    os.environ["PATH"] = ""
    plain, planned = FAMILY.model(), meshplan.apply(FAMILY.model(), plan)
    ragged.assert_same_step(plain, planned, FAMILY.batch())
    with pytest.warns(UserWarning, match="Smaller batches are padded"):
        ragged.assert_same_step(plain, planned, FAMILY.batch(5, 9))
    ragged.assert_same_step(plain, planned, FAMILY.batch(1, 7), is_local=True)


def test_without_a_server_they_are_padded(path):
    on_gloo(2, train_without_server, meshplan.Plan.load(path))
