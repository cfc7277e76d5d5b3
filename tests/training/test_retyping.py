"""Under `bf16-mixed`, a float32 capture runs as under autocast, and a bfloat16 one as it is."""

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


@pytest.mark.parametrize("kind", mostly_full(sorted(TRANSFORMERS), "llama", "gpt2"))
@pytest.mark.parametrize("capture", [tiny, narrowed])
def test_the_loss_is_that_of_plain_pytorch(client, kind, capture):
    build = functools.partial(capture, kind)
    plan = harness.make_plan(client, build, (1,), precision="bf16-mixed")
    model, _, kwargs = build()
    with torch.autocast("cpu", torch.bfloat16, enabled=capture is tiny):
        expected = model(**kwargs).item()
    assert meshplan.apply(model, plan).step(**kwargs).item() == pytest.approx(expected, rel=1e-4)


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
