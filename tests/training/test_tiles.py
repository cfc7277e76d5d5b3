"""What widens each token and narrows it again runs on some rows at a time, as PyTorch trains it."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import meshplan
from meshplan._formats.structure import all_nodes
from meshplan.v1 import cluster_pb2
from tests import language_models
from tests.marks import mostly_full
from tests.sizes import ragged
from tests.training import harness
from tests.training.models import tiny

ROWS, LENGTH, WIDTH, CLASSES = 4, 160, 16, 2048
LOGITS_BYTES = 4 * ROWS * LENGTH * CLASSES


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def distilled(m, h, y):
    hard = flat(logits := m.head(h), y)
    with torch.no_grad():
        taught = m.teacher(h.cos())
    soft = F.kl_div((logits / 2).log_softmax(-1), (taught / 2).softmax(-1), reduction="batchmean")
    return hard + soft


def jensen_shannon(m, h, y):
    """As TRL's generalized distillation has it."""
    own, taught = (x(h).float()[:, 3:-1].log_softmax(-1) for x in (m.head, m.teacher))
    mixed = torch.logaddexp(own, taught) - 0.7
    terms = sum(F.kl_div(mixed, x, reduction="none", log_target=True) for x in (own, taught))
    return (terms.sum(-1) * (y[:, 4:] >= 0)).mean()


def with_accuracy(m, h, y):
    logits = m.head(h)
    with torch.no_grad():
        seen = logits.view(-1, CLASSES)
    entropy = -(seen.softmax(1) * seen.log_softmax(1)).sum(1).mean()
    return flat(logits, y) * (entropy + (logits.argmax(-1) == y).float().mean())


# From the model, its hidden states and the labels to the loss.
LOSSES = {
    "distilled": distilled,
    "jensen_shannon": jensen_shannon,
    "with_accuracy": with_accuracy,
    "z_loss": lambda m, h, y: flat(z := m.head(h), y) + z.logsumexp(-1).square().mean(),
    "temperature": lambda m, h, y: flat(m.head(h) * m.head.bias.exp().mean(), y),
    "soft_labels": lambda m, h, y: F.cross_entropy(
        m.head(h).flatten(0, 1), m.teacher(h).detach().softmax(-1).flatten(0, 1)
    ),
    "matched": lambda m, h, y: F.mse_loss(m.head(h), m.teacher(h.sin())),
    "by_hand": lambda m, h, y: (
        -((z := m.head(h)) - z.logsumexp(2, True)).gather(2, y.clamp(min=0)[..., None]).mean()
    ),
    "top": lambda m, h, y: (m.head(h) * (y >= 0)[..., None]).max(-1).values.mean(),
}


class Student(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.embed = loss, nn.Embedding(CLASSES, WIDTH)
        self.head, self.teacher = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, labels):
        return LOSSES[self.loss](self, self.embed(tokens).tanh(), labels)


def batch(rows=ROWS, length=LENGTH):
    generator = torch.Generator().manual_seed(rows * length)
    tokens, labels = torch.randint(CLASSES, (2, rows, length), generator=generator)
    return {"tokens": tokens.clone(), "labels": labels.masked_fill(tokens % 5 == 0, -100)}


def build(loss):
    torch.manual_seed(0)
    return Student(loss), (), batch()


def tile_sizes(plan):
    nodes = (node for graph in plan.proto.program.graphs for node in all_nodes(graph))
    return {node.args[2].integer for node in nodes if node.op == "meshplan.tiled"}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_trains_on_a_part_of_its_logits_at_a_time(client, loss):
    made = functools.partial(build, loss)
    free, small = (harness.make_plan(client, made, (1,), budget) for budget in (None, "min"))
    assert tile_sizes(small) == {128} and small.peak_bytes < 0.4 * free.peak_bytes
    assert "128 rows at a time" in " ".join(str(small).split())
    harness.check(made, small)


@pytest.mark.parametrize("loss", mostly_full(LOSSES, "distilled"))
def test_with_enough_memory_nothing_runs_twice(client, loss):
    made = functools.partial(build, loss)
    plan = harness.make_plan(client, made, (1,))
    assert tile_sizes(plan) == {0}
    harness.check(made, plan)


@pytest.mark.parametrize("precision", [None, pytest.param("bf16-mixed", marks=pytest.mark.full)])
def test_it_accumulates_on_a_mesh(client, precision):
    made = functools.partial(build, "distilled")
    harness.check(
        made, harness.make_plan(client, made, (2,), "min", micro_batches=2, precision=precision)
    )


@pytest.mark.parametrize("loss", ["distilled", "soft_labels"])
def test_a_teacher_gets_no_gradient_not_even_zeros(client, loss):
    model, _, inputs = build(loss)
    plan = harness.make_plan(client, functools.partial(build, loss), (1,), "min")
    meshplan.apply(model, plan).step(**inputs)
    assert model.teacher.weight.grad is None and model.head.weight.grad.any()


class Family:
    """As `ragged.check` takes one."""

    def __init__(self, loss):
        self.loss, self.batch = loss, batch

    def model(self):
        return build(self.loss)[0]


@pytest.mark.parametrize("loss", mostly_full(LOSSES, "jensen_shannon"))
def test_ragged_batches_train_under_random_layouts(server, loss):
    graph = meshplan.capture(*build(loss), pad={"tokens": 0, "labels": -100})
    plans = [ragged.random_plan(graph, (2, 2), seed) for seed in range(4)]
    assert all(map(tile_sizes, plans))
    ragged.check(server, Family(loss), plans, [(ROWS, LENGTH), (3, 71), (1, 9)])


def test_an_mlp_that_would_fill_the_device_is_tiled(client):
    made = functools.partial(tiny, batch=1, seq=512, intermediate_size=2048)
    small = cluster_pb2.Cluster(
        preset="cpu", device={"memory_bytes": 20_000_000}, nodes=1, devices_per_node=1
    )
    graph = meshplan.capture(*made())
    assert not tile_sizes(client.plan(graph, "cpu:1x1"))
    plan = client.plan(graph, small, optimizer="none")
    assert 128 in tile_sizes(plan)
    harness.check(made, plan)


def test_that_lets_one_gpu_take_a_very_long_row(client):
    graph = language_models.capture("llama3-8b", 1, 2**19, 2)
    plan = client.plan(graph, "h100-80gb:1x1")
    assert any(block.tile_rows for block in plan.proto.blocks)
    assert plan.peak_bytes < 6 * 2**19 * 14336 * 2  # What one MLP's backward would hold.
