"""Linear layers in float8, which the CPU emulates."""

import functools
import math

import pytest
import torch
from torch import nn

import meshplan
from meshplan.v1 import cluster_pb2, placement_pb2
from tests.marks import mostly_full
from tests.sizes import ragged
from tests.training import harness
from tests.training.models import tensor_parallel, tiny
from tests.training.test_compiled_blocks import default_stance, uncompiled  # noqa: F401

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
decoder = functools.partial(tiny, "qwen2", 12, 32, **SIZES)


def cluster(devices):
    """CPUs that are said to be so slow in 16 bits that every product gains."""
    device = {"half_flop_per_second": 1e8, "fp8_flop_per_second": 1e11}
    return cluster_pb2.Cluster(preset="cpu", device=device, nodes=1, devices_per_node=devices)


def products(plan):
    return sum(block.count * block.fp8_products for block in plan.proto.blocks)


def gathered_in_fp8(plan):
    return [each.input.name for each in plan.proto.program.parameters if each.gathers_fp8]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 128), nn.Linear(128, 16)

    def forward(self, x):
        return self.head(self.hidden(x * self.head.bias[0])).float().square().mean()


def layers(rows=96):
    torch.manual_seed(0)
    return Layers(), (), {"x": torch.randn(rows, 64)}


def rounded(x, dtype):
    scale = x.float().abs().max() / torch.finfo(dtype).max
    return (x.float() / scale).to(dtype).float() * scale


def test_each_product_is_that_of_its_rounded_operands(client):
    model, _, batch = uncompiled(layers)
    plan = client.plan(meshplan.capture(*layers()), cluster(1), precision="fp8", micro_batches=1)
    assert products(plan) == 1  # The output layer stays in bfloat16.
    meshplan.apply(model, plan).step(**batch)

    plain = layers()[0]
    x = rounded((batch["x"] * plain.head.bias[0]).detach().bfloat16(), torch.float8_e4m3fn)
    weight = rounded(plain.hidden.weight.detach().bfloat16(), torch.float8_e4m3fn)
    hidden = (x @ weight.T + plain.hidden.bias.detach().bfloat16()).bfloat16().requires_grad_()
    plain.head.bfloat16()(hidden).float().square().mean().backward()
    expected = rounded(hidden.grad, torch.float8_e5m2).T @ x
    assert (model.hidden.weight.grad - expected).norm() < 5e-3 * expected.norm()


def exact_layers():
    """Until the first product, it does not matter where they are rounded to bfloat16."""
    model, _, batch = layers()
    nn.init.zeros_(model.hidden.bias)
    nn.init.ones_(model.head.bias)
    return model.bfloat16().float(), (), {"x": batch["x"].bfloat16().float()}


@pytest.mark.full
def test_a_layer_gives_the_numbers_of_torchaos(client):
    float8 = pytest.importorskip("torchao.float8")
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


PINS = {"sharded": {"*": {"storage": "sharded"}}, "split": tensor_parallel("llama")}
PINS["kept"] = {"*": {"keep": "matmul"}}
PINS["offloaded"] = {"*": {"storage": "sharded", "offload": True}}


@pytest.mark.parametrize("pins", mostly_full(PINS, "split", "kept"))
def test_a_decoder_trains_within_the_rounding(client, pins):
    graph = meshplan.capture(*decoder())
    plan = client.plan(graph, cluster(4), mesh=(2, 2), precision="fp8", pins=PINS[pins])
    assert products(plan) == 2 * 7
    assert pins != "sharded" or len(gathered_in_fp8(plan)) == 2 * 7
    harness.check_numbers(functools.partial(uncompiled, decoder), plan, limit=0.2)


def gradients_after_an_update(plan):
    """Its weights are exact in bfloat16, so it does not matter whether they are cast first."""
    model, _, batch = uncompiled(decoder)
    planned = meshplan.apply(model.bfloat16().float(), plan)
    planned.step(**batch)
    with torch.no_grad():
        for parameter in planned.parameters():
            parameter.mul_(2).grad = None
    losses = [planned.evaluate(**batch), planned.step(**batch)]
    return losses, {name: ragged.whole(x.grad) for name, x in planned.named_parameters()}


SHARDINGS = {
    "uneven": {"fsdp": 3},
    "again": {"fsdp": 2, "recompute": "full"},
    "split": {"fsdp": 2, "tp": 2},
    "pipeline": {"dp": 2, "zero": 1, "pp": 2, "micro_batch": 1},
}


@pytest.mark.parametrize("name", mostly_full(SHARDINGS, "uneven"))
def test_gathering_weights_in_eight_bits_changes_no_number(client, name):
    layout = SHARDINGS[name]
    count = math.prod(layout.get(axis, 1) for axis in ("dp", "fsdp", "tp", "pp"))
    whole = {"dp": layout.get("fsdp", layout.get("dp")), "fsdp": 1, "zero": 0}
    graph = meshplan.capture(*decoder())
    plans = [
        client.estimate(graph, cluster(count), each, precision="fp8", advise=False)
        for each in (layout, layout | whole)
    ]
    assert [len(gathered_in_fp8(plan)) for plan in plans] == [2 * 7, 0]
    found, expected = (ragged.on_gloo(count, gradients_after_an_update, x)[0] for x in plans)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)


def wide_decoder(frozen):
    model, _, batch = tiny(
        "llama", 128, 256, **SIZES | {"hidden_size": 512, "num_hidden_layers": 1}
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(word in name for word in frozen))
    return model, (), batch


GATHERS = {
    "plain": ({}, (), False),
    "sliced": ({"overlap": True, "recompute": "selective_op"}, (), False),
    "frozen": ({}, ("q_proj", "mlp"), False),
    "compiled": ({"overlap": True}, (), True),
}


@pytest.mark.parametrize("name", mostly_full(GATHERS, "plain"))
def test_a_large_input_is_gathered_in_eight_bits(client, name):
    changes, frozen, compiles = GATHERS[name]
    build = functools.partial(wide_decoder, frozen)
    layout = {"tp": 2, "sequence_parallel": True} | changes
    graph = meshplan.capture(*build(), evaluation=False)
    options = {"precision": "fp8", "compile": compiles, "advise": False}
    plan = client.estimate(graph, cluster(2), layout, **options)
    kinds = {x.collective.forward for graph in plan.proto.program.graphs for x in graph.nodes}
    assert placement_pb2.COLLECTIVE_KIND_OMIT in kinds
    harness.check_numbers(functools.partial(uncompiled, build), plan, limit=0.2)


def test_layers_that_read_one_input_quantize_it_once(client):
    plan = client.plan(meshplan.capture(*decoder()), cluster(1), precision="fp8", micro_batches=1)
    graphs = plan.proto.program.graphs
    casts = [sum(node.op == "meshplan.compiled" for node in graph.nodes) for graph in graphs]
    # Attention has four weights and two inputs, and the MLP three and two.
    assert {count for count in casts if count} == {6, 5}


@pytest.mark.full
def test_the_compiled_casts_train_and_keep_the_promise(client):
    plan = client.plan(meshplan.capture(*decoder()), cluster(1), precision="fp8", compile=True)
    harness.check_numbers(decoder, plan, limit=0.2)
    harness.check_peaks(decoder, plan)


def train_on_few_rows(plan):
    model, plain = uncompiled(layers)[0], layers()[0]
    planned = meshplan.apply(model, plan)
    for rows in (96, 37, 1):
        planned.step(**layers(rows)[2])
        plain(**layers(rows)[2]).backward()
    expected = plain.hidden.weight.grad
    return (ragged.whole(model.hidden.weight.grad) - expected).norm() / expected.norm()


def test_any_number_of_rows_trains(client):
    graph = meshplan.capture(*layers(), pad={"x": 0})
    pins = {"*.weight": {"placement": "RR"}}
    plan = client.plan(graph, cluster(2), mesh=(2,), precision="fp8", pins=pins, micro_batches=1)
    assert products(plan) == 1 and max(ragged.on_gloo(2, train_on_few_rows, plan)) < 0.1


def test_the_search_takes_it_only_where_it_gains(client):
    def plan(width, preset):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(3)))
            model.forward = lambda x, forward=model.forward: forward(x).float().square().mean()
            graph = meshplan.capture(model, (torch.empty(2 * width, width),))
        return client.plan(graph, f"{preset}:1x1", precision="fp8")

    assert [products(plan(width, "h100-80gb")) for width in (128, 8192)] == [0, 2]
    older = plan(8192, "a100-80gb")
    assert not products(older) and "the device has no fp8 products" in older.warnings[0]


def test_a_plan_says_what_compiling_and_fp8_would_gain(client):
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
        graph = meshplan.capture(*tiny("llama", 4, 4096, vocab_size=65536, **sizes))

    def plan(precision="bf16-mixed", **options):
        made = client.plan(graph, "h100-80gb:1x1", precision=precision, micro_batches=1, **options)
        return made, {(x.name, x.taken): x.seconds for x in made.proto.gains}

    plain, gains = plan()
    assert {("compile", False), ("fp8", False)} <= set(gains)
    assert "Would gain" in str(plain)
    for name, (faster, its_gains) in {"compile": plan(compile=True), "fp8": plan("fp8")}.items():
        saved = plain.step_seconds - faster.step_seconds
        assert gains[name, False] == pytest.approx(saved, rel=0.25)
        assert its_gains[name, True] >= 0.75 * saved
