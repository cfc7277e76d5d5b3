"""A model that can see its batch's size sees the true one."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import meshplan
from meshplan._verify.ranks import on_gloo
from tests.marks import mostly_full
from tests.sizes import families, ragged
from tests.sizes.families import Family


def test_long_context_rope_takes_the_factors_of_each_batchs_length(server, client):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 48.0]}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    make = functools.partial(families.causal, "phi3", rope_parameters=rope, **lengths)
    family = Family(make, families.tokens)
    plan = client.estimate(family.capture(), "cpu:1x2", {"dp": 2}, advise=False)
    shapes = [(4, 12), (4, 24), (3, 16), (7, 17), (2, 9)]
    assert ragged.check(server, family, [plan], shapes) == [2]


class Sees(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.first, self.second, self.loss = nn.Linear(6, 12), nn.Linear(12, 6), loss

    def forward(self, x):
        return self.loss(self.second(self.first(x).tanh()), x)


def features(rows, length):
    return {"x": torch.randn(rows, length, 6)}


def mean_without_mask(y, x):
    return y.mean(1).square().mean()


def python_arithmetic(y, x):
    return y.square().sum() / len(x) / x.size(1) ** 0.5 + y[:, x.size(1) // 2].sum()


def contrastive(y, x):
    return F.cross_entropy(y[:, 0] @ y[:, -1].T, torch.arange(len(y)))


def branch_on_length(y, x):
    return y.square().mean() if x.size(1) > 15 else y.abs().mean()


def time_first(y, x):
    return y.transpose(0, 1).flatten(0, 1).softmax(1)[:, 0].square().mean()


def selected(y, x):
    return y[x[..., 0] > 0].square().mean() + y.masked_select(x > 1).sum()


def selected_by_result(y, x):
    return y[y[..., 0] > y[..., 1]].square().sum()


def positions(y, x):
    rows, columns = (x[..., 0] > 0).nonzero(as_tuple=True)
    return (y[rows, columns].sum(1) * columns).mean()


def written_back(y, x):
    chosen, result = x[..., 0] > 0, torch.zeros_like(y)
    result[chosen] = y[chosen].tanh()
    return (result * x).mean()


LOSSES = [mean_without_mask, python_arithmetic, contrastive, branch_on_length, time_first]
LOSSES += [selected, selected_by_result, positions, written_back]


@pytest.mark.parametrize("loss", mostly_full(LOSSES, python_arithmetic, branch_on_length, selected))
def test_a_loss_that_depends_on_sizes_is_that_of_one_process(server, client, loss):
    family = Family(functools.partial(Sees, loss), features)
    graph, layout = family.capture(), {"dp": 2, "micro_batch": 2}
    plans = (
        [client.estimate(graph, "cpu:1x2", layout, advise=False)] if loss is not contrastive else []
    )
    plans += [
        ragged.random_plan(graph, (2,), seed) for seed in range(3 * (loss is not branch_on_length))
    ]
    counts = ragged.check(server, family, plans)
    assert counts == [2 if loss is branch_on_length else 1] * len(plans)


def give_one_rank_too_much(family, plan):
    plain, planned = family.model(), meshplan.apply(family.model(), plan)
    for rows, length in (3, 25), (4, 24):
        batch = family.batch(*((rows, length) if dist.get_rank() == 1 else (1, 5)))
        with pytest.raises(meshplan.InvalidRequest, match=r"'x' is .* at most float32\[3, 24, 6\]"):
            planned.step_local(**batch)
    ragged.assert_same_step(plain, planned, family.batch(1, 3), is_local=True)


def test_a_batch_beyond_the_bounds_is_refused_on_every_rank(server, client):
    family = Family(functools.partial(Sees, mean_without_mask), features)
    plan = client.estimate(family.capture(), "cpu:1x4", {"dp": 4}, advise=False)
    on_gloo(4, give_one_rank_too_much, family, plan)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 6, 2, batch_first=True), nn.GRU(6, 3, bidirectional=True)

    def forward(self, x):
        output, last = self.gru(self.lstm(x)[0].transpose(0, 1))
        return output.square().mean() + last.mean()


class Loops(nn.Linear):
    def forward(self, x):
        return sum(super(Loops, self).forward(step).square().mean() for step in x.unbind(1)[-2:])


@pytest.mark.parametrize(
    ("make", "programs"), [(Recurrent, 1), (functools.partial(Loops, 6, 6), 2)]
)
def test_only_a_loop_in_python_needs_a_program_for_each_length(server, client, make, programs):
    family = Family(make, features)
    plan = client.estimate(family.capture(), "cpu:1x2", {"dp": 2}, advise=False)
    assert ragged.check(server, family, [plan], [(12, 24), (5, 9), (1, 24), (8, 9)]) == [programs]


class Flattens(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)).square().mean()


class ReadsShortOnes(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean() * (1 if int(x.size(1)) == 24 else x.sum().item())


def test_a_batch_is_filled_only_where_the_model_itself_takes_no_less(server, client, monkeypatch):
    monkeypatch.setenv("MESHPLAN_SERVER", server.address)
    family = Family(functools.partial(Flattens, 24 * 6, 2), features)
    planned = meshplan.apply(family.model(), client.plan(family.capture(), "cpu:1x1"))
    x = family.batch(5, 9)["x"]
    torch.testing.assert_close(planned.step(x), family.model()(F.pad(x, (0, 0, 0, 15))))
    family = Family(functools.partial(ReadsShortOnes, 6, 2), features)
    planned = meshplan.apply(family.model(), client.plan(family.capture(), "cpu:1x1"))
    with pytest.raises(meshplan.InvalidRequest, match="depends on a tensor's values"):
        planned.step(x)
