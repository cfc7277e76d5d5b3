"""fp8 products against torchao's. Only the newest environment has it, and they run on its CPU."""

import pytest
from torch import nn

import meshplan
from tests.training.test_compiled_blocks import default_stance, uncompiled  # noqa: F401
from tests.training.test_fp8 import cluster, layers

float8 = pytest.importorskip("torchao.float8")


def exact_layers():
    """Until the first product, it does not matter where they are rounded to bfloat16."""
    model, _, batch = layers()
    nn.init.zeros_(model.hidden.bias)
    nn.init.ones_(model.head.bias)
    return model.bfloat16().float(), (), {"x": batch["x"].bfloat16().float()}


def test_a_layer_gives_the_numbers_of_torchaos(client):
    model, _, batch = uncompiled(exact_layers)
    plan = client.plan(meshplan.capture(*layers()), cluster(1), precision="fp8", micro_batches=1)
    meshplan.apply(model, plan).step(**batch)

    def distance(other):
        other(batch["x"].bfloat16()).backward()
        pairs = zip(model.parameters(), other.parameters(), strict=True)
        return max((x.grad - y.grad).norm() / y.grad.norm() for x, y in pairs)

    theirs = float8.convert_to_float8_training(
        exact_layers()[0].bfloat16(),
        module_filter_fn=lambda _, name: name == "hidden",
        config=float8.Float8LinearConfig(emulate=True),
    )
    assert distance(theirs) < 0.1 * distance(exact_layers()[0].bfloat16())
