"""Losses of many kinds, and the ways in which a model returns them."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers

import meshplan
from tests.marks import mostly_full
from tests.model import twins
from tests.model.twins import ROWS, Net, Twins, batch

pytestmark = pytest.mark.usefixtures("default_server")


def ctc(scores, labels, reduction):
    frames = torch.stack([scores, scores.sin(), scores.cos()]).log_softmax(2)
    targets = torch.stack([labels, labels.flip(0)], 1).clamp(min=1)
    lengths = torch.full((ROWS,), 3), 1 + labels.abs() % 2
    return F.ctc_loss(frames, targets, *lengths, reduction=reduction)


LOSSES = {
    "weights and smoothing": lambda scores, labels: F.cross_entropy(
        scores, labels, torch.tensor([1.0, 2, 5, 9]), label_smoothing=0.1
    ),
    "mean ctc": functools.partial(ctc, reduction="mean"),
    "summed ctc": functools.partial(ctc, reduction="sum"),
    "contrastive": lambda scores, _: F.cross_entropy(scores @ scores.T, torch.arange(ROWS)),
    "products": lambda scores, _: scores.cos().prod(1).mean() + scores.cos().cumprod(1).mean(),
}


def with_ignored_labels(index):
    data = batch(index)
    data["y"][:3] = -100
    return data


def trains_alike(name, way):
    both = Twins(way, lambda: Net(loss=LOSSES[name]), with_ignored_labels)
    both.train(2)
    both.evaluate()


@pytest.mark.parametrize("way", mostly_full(twins.WAYS, "sharded", "pipeline"))
def test_losses(server, way):
    twins.run_each(server, way, [functools.partial(trains_alike, name) for name in LOSSES])


def terms(scores, labels):
    penalty = scores.square().mean()
    return {"penalty": penalty, "total": F.cross_entropy(scores, labels) + penalty}


def test_a_result_without_the_key_loss_needs_to_be_told_which_it_is():
    model = Net(loss=terms)
    expected = model(**batch(0))
    with pytest.raises(meshplan.InvalidRequest, match=r"\['penalty', 'total'\].*loss='total'"):
        meshplan.parallelize(model, kwargs=batch(0))
    planned = meshplan.parallelize(model, kwargs=batch(0), loss="total", outputs=["penalty"])
    torch.testing.assert_close(planned.step(**batch(0)), expected["total"].detach())
    torch.testing.assert_close(planned.outputs["penalty"], expected["penalty"].detach())


def test_the_only_scalar_of_a_tuple_is_the_loss():
    model = Net(loss=lambda scores, labels: (scores, F.cross_entropy(scores, labels)))
    expected = model(**batch(0))[1].detach()
    torch.testing.assert_close(meshplan.parallelize(model, (), batch(0)).step(**batch(0)), expected)


def test_the_routers_balancing_loss_is_the_mean_over_the_micro_batches():
    config = transformers.Qwen3MoeConfig(
        vocab_size=32,
        hidden_size=16,
        moe_intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        output_router_logits=True,
        router_aux_loss_coef=1.0,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(config)
    tokens = torch.randint(32, (8, 16))
    data = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    rows = [model(**{key: x[row : row + 1] for key, x in data.items()}) for row in range(8)]
    router = model.model.layers[0].mlp.gate.weight
    (gradient,) = torch.autograd.grad(sum(row.loss for row in rows) / 8, router)

    planned = meshplan.parallelize(model, kwargs=data, outputs=["aux_loss"], micro_batches=8)
    planned.step(**data)
    assert planned.plan.proto.micro_batches == 8
    torch.testing.assert_close(planned.outputs["aux_loss"], sum(x.aux_loss for x in rows) / 8)
    torch.testing.assert_close(router.grad, gradient)
