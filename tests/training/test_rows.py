"""The search accumulates exactly where that leaves the gradients as they are."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshplan
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import tiny

ROWS, WIDTH = 64, 16


class Head(nn.Module):
    """Two layers, and a loss that is any function of their result, the batch and the module."""

    def __init__(self, loss):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.norm = nn.BatchNorm1d(8)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(self.down(self.up(x).tanh()), labels, self)


def example(loss):
    torch.manual_seed(0)
    labels = torch.randint(WIDTH, (ROWS, 8))
    labels[: ROWS // 4], labels[-3, :5] = -100, -100
    return Head(loss), (torch.randn(ROWS, 8, WIDTH), labels), {}


def contrastive(y, labels, model):
    return F.cross_entropy(y[:, 0] @ y[:, 1].T, torch.arange(len(y)))


def with_token(y, labels, model):
    return torch.cat([model.token.expand(len(y), 1, -1), y], 1).softmax(1).square().mean()


INDEPENDENT = {
    "valid labels": lambda y, labels, _: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "masked mean": lambda y, labels, _: (y[..., 0].exp() * (labels > 0)).sum() / (labels > 0).sum(),
    "sum": lambda y, *_: y.square().sum() / 100,
    "rows inside": lambda y, *_: y.transpose(0, 1).reshape(-1, WIDTH).logsumexp(1).mean(),
    "penalty": lambda y, _, model: 2 * y.square().mean() + model.up.weight.square().sum() / 10,
    "class token": with_token,
    "labels of other rows": lambda y, labels, _: (y[..., 0] - labels.flip(0) / 100).square().mean(),
    "row numbers": lambda y, *_: (y.square() * torch.arange(len(y))[:, None, None]).mean(),
}
INTERACTING = {
    "batch norm": lambda y, _, model: (model.norm(y) - 1).pow(3).mean(),
    "contrastive": contrastive,
    "root of a mean": lambda y, *_: y.square().mean().sqrt(),
    "product of means": lambda y, *_: (y.softmax(-1).mean(0) * y.sigmoid().mean(0)).sum(),
    "centred": lambda y, *_: (y - y.mean(0)).square().mean(),
    "softmax over rows": lambda y, *_: y.softmax(0).square().mean(),
    "worst row": lambda y, *_: y.square().amax(),
}


def gradients(parameters):
    return torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])


def assert_steps_like(plan, build, parts):
    """As plain PyTorch does with the mean loss of so many parts of the batch."""
    model, args, _ = build()
    plain = copy.deepcopy(model)
    loss = sum(plain(*part) for part in zip(*(x.chunk(parts) for x in args), strict=True)) / parts
    loss.backward()
    planned = meshplan.apply(model, plan)
    torch.testing.assert_close(planned.step(*args), loss.detach())
    torch.testing.assert_close(gradients(planned.parameters()), gradients(plain.parameters()))


@pytest.mark.parametrize("name", INDEPENDENT)
def test_the_smallest_plan_accumulates_the_gradients_of_the_whole_batch(client, name):
    build = functools.partial(example, INDEPENDENT[name])
    plan = harness.make_plan(client, build, (1,), "min", micro_batches=None)
    assert plan.proto.micro_batches > 1 and not plan.warnings
    assert_steps_like(plan, build, 1)


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_that_interact_accumulate_only_if_that_is_accepted(client, name):
    build = functools.partial(example, INTERACTING[name])
    assert (
        harness.make_plan(client, build, (1,), "min", micro_batches=None).proto.micro_batches == 1
    )
    plan = harness.make_plan(client, build, (1,), micro_batches=4)
    assert "rows of the batch interact in node" in plan.warnings[0]
    assert_steps_like(plan, build, 1)
    plan = harness.make_plan(client, build, (1,), micro_batches=4, per_micro_batch=True)
    assert_steps_like(plan, build, 4)


def test_a_count_that_does_not_divide_the_batch_is_refused(client):
    build = functools.partial(example, INDEPENDENT["sum"])
    with pytest.raises(meshplan.InvalidRequest, match=r"micro_batches is 5.* 64 rows"):
        harness.make_plan(client, build, (1,), micro_batches=5)


def masked(kind):
    model, args, kwargs = tiny(kind)
    return (
        model,
        args,
        kwargs | {"attention_mask": (kwargs["labels"] >= 0) | (torch.arange(32) < 1)},
    )


@pytest.mark.parametrize("kind", mostly_full(["llama", "gpt2", "bert", "mixtral"], "llama"))
def test_a_language_model_with_a_padding_mask_accumulates(client, kind):
    build = functools.partial(masked, kind)
    plan = harness.make_plan(client, build, (2,), micro_batches=2)
    assert not plan.warnings
    harness.check(build, plan)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "bert", "t5", "vit", "swin_t", "lstm"])
def test_architectures_accumulate(client, name):
    build = functools.partial(harness.without_dropout, name)
    plan = harness.make_plan(client, build, (1,), micro_batches=2)
    assert not any("interact" in warning for warning in plan.warnings)
    harness.check_numbers(build, plan)
