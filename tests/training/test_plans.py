"""Plans from a real server, held against plain PyTorch and against the allocator."""

import functools
import random

import pytest
import torch
from torch import nn

import meshplan
from tests import zoo
from tests.marks import mostly_full
from tests.training import harness
from tests.training.models import TRANSFORMERS, tensor_parallel, tiny

llama = functools.partial(harness.without_dropout, "llama")
gpt2 = functools.partial(harness.without_dropout, "gpt2")


decoders = pytest.mark.parametrize("build", [llama, gpt2], ids=["llama", "gpt2"])


def check(client, build, mesh, budget=None, steps=1, **options):
    plan = harness.make_plan(client, build, mesh, budget, **options)
    assert plan.warnings == []
    harness.check(build, plan, steps)
    return plan.proto


@decoders
@pytest.mark.parametrize("budget", mostly_full([0.6, "min"], "min"))
def test_a_decoder_trains_on_2x2_within_a_budget(client, build, budget):
    check(client, build, (2, 2), budget)


@pytest.mark.parametrize(
    "keep", mostly_full(["all", "matmul", "attention", "input"], "matmul", "attention")
)
def test_each_keep_mode_trains(client, keep):
    plan = check(client, tiny, (2, 2), pins=tensor_parallel("llama") | {"*": {"keep": keep}})
    regions = plan.program.stages[0].regions
    assert bool(regions) == (keep != "all")
    assert any(region.keep for region in regions) == (keep in ("matmul", "attention"))


@pytest.mark.parametrize("storage", ["replicated", "sharded"])
def test_each_storage_trains(client, storage):
    build = functools.partial(tiny, batch=16, vocab_size=257, tie_word_embeddings=True)
    pins = {"*": {"storage": storage}, "*_proj.weight": {"placement": "RR"}}
    plan = check(client, build, (2, 2), steps=2, pins=pins)
    assert {bool(group.shard_axes) for group in plan.program.groups} == {storage == "sharded"}


@pytest.mark.parametrize("budget", mostly_full([1.0, 0.8, "min"], 0.8, "min"))
def test_one_device_trains_within_a_budget_with_eagers_dropout(client, budget):
    check(client, functools.partial(zoo.build, "gpt2"), (1,), budget)


@pytest.mark.parametrize(
    ("kind", "mesh", "optimizer"),
    [
        ("llama", (2, 2), "adamw"),
        pytest.param("gpt2", (2, 2), "adamw", marks=pytest.mark.full),
        ("gpt2", (1,), "adamw"),
        pytest.param("llama", (3,), "sgd", marks=pytest.mark.full),
    ],
)
def test_several_steps_follow_plain_pytorch(client, kind, mesh, optimizer):
    check(client, functools.partial(tiny, kind, batch=12), mesh, "min", 3, optimizer=optimizer)


def partly_frozen():
    model, args, kwargs = tiny(batch=8)
    model.unused = nn.Linear(256, 256)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in ("1.self_attn.v", "up_", "unused")))
    return model, args, kwargs


@pytest.mark.parametrize("storage", ["replicated", "sharded"])
def test_frozen_and_unused_parameters_get_no_gradient_or_state(client, storage):
    pins = {"*.layers.*": {"storage": storage}}
    check(client, partly_frozen, (2, 2), steps=2, optimizer="adamw", pins=pins)


class Trace(nn.Module):
    def forward(self, x):
        return x * x.trace()


def without_a_rule():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.LayerNorm(512), Trace(), nn.Linear(512, 256))
    return zoo.CrossEntropy(model), (torch.randn(128, 256), torch.randint(256, (128,))), {}


def test_an_operator_without_a_rule_is_named_and_trains(client):
    plan = harness.make_plan(client, without_a_rule, (2, 2), "min")
    assert any("aten.trace" in warning for warning in plan.warnings)
    harness.check(without_a_rule, plan)


def random_pins(generator, model, mesh):
    """Each rule holds for a module of every layer. Some cannot be met."""
    names = sorted({name.split(".")[-2] for name, p in model.named_parameters() if p.ndim == 2})
    axes = [axis for axis, size in enumerate(mesh) if size > 1]
    pins = {}
    for name in generator.sample(names, generator.randrange(4)):
        split = f"S{generator.choice(axes)}"
        pins[f"*.{name}.weight"] = {"placement": generator.choice([f"{split}R", f"R{split}", "RR"])}
    choices = {
        "keep": ["all", "matmul", "attention", "input"],
        "storage": ["replicated", "sharded"],
    }
    everywhere = {k: generator.choice(v) for k, v in choices.items() if generator.random() < 0.5}
    return pins | ({"*": everywhere} if everywhere else {})


@pytest.mark.full
@pytest.mark.parametrize("mesh", [(4,), (2, 2), (1, 4), (3,)], ids=str)
@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize("seed", range(2))
def test_random_requests_train(client, kind, mesh, seed):
    generator = random.Random(f"{kind} {mesh} {seed}")
    batch, seq = generator.choice([(2, 96), (12, 24), (24, 48)])
    build = functools.partial(tiny, kind, batch, seq, **TRANSFORMERS[kind])
    options = {
        "optimizer": generator.choice(["none", "sgd", "adamw"]),
        "pins": random_pins(generator, build()[0], mesh),
    }
    print(batch, seq, options)
    try:
        smallest = harness.make_plan(client, build, mesh, "min", **options)
    except meshplan.InvalidRequest as error:
        assert "pin" in str(error)
        options["pins"] = {k: v for k, v in options["pins"].items() if "placement" not in v}
        smallest = harness.make_plan(client, build, mesh, "min", **options)
    budget = int(smallest.proto.memory_budget * generator.choice([1, 1.1, 1.4, 2, 10]))
    harness.check(build, harness.make_plan(client, build, mesh, budget, **options), steps=2)
