"""A float32 capture under `bf16-mixed` is planned as a bfloat16 capture is."""

import functools

import pytest
import torch

import meshplan
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import TRANSFORMERS, tiny


def narrowed(kind):
    """With bfloat16 parameters, and buffers as they were."""
    model, args, kwargs = tiny(kind)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model, args, kwargs


# BERT computes its loss in the dtype of its capture.
@pytest.mark.parametrize(
    "kind", mostly_full(sorted(TRANSFORMERS.keys() - {"bert"}), "llama", "gpt2")
)
def test_both_captures_give_one_promise_and_one_loss(client, kind):
    results = []
    for build in (functools.partial(tiny, kind), functools.partial(narrowed, kind)):
        plan = harness.make_plan(client, build, (1,), precision="bf16-mixed")
        model, _, kwargs = build()
        results.append((plan.peak_bytes, meshplan.apply(model, plan).step(**kwargs).item()))
    model, _, kwargs = narrowed(kind)
    assert results[0] == pytest.approx(results[1], rel=0.01)
    assert results[0][1] == pytest.approx(model(**kwargs).item(), rel=1e-4)


@pytest.mark.parametrize(
    "name",
    mostly_full(
        ["unet", "mixtral", "bert", "t5", "vit", "swin_t", "resnet50", "lstm", "gemma3"], "unet"
    ),
)
def test_the_loss_stays_near_that_in_float32(client, name):
    build = functools.partial(harness.without_dropout, name)
    model, args, kwargs = build()
    expected = model(*args, **kwargs).item()
    plan = harness.make_plan(client, build, (1,), precision="bf16-mixed")
    planned = meshplan.apply(build()[0], plan)
    assert planned.step(*args, **kwargs).item() == pytest.approx(expected, rel=0.03)
    assert {parameter.dtype for parameter in planned.parameters()} == {torch.float32}
