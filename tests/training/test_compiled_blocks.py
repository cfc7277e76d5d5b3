"""Plans with `compile` train as one process does, and keep their promise."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

import meshplan
from meshplan._runtime.program import nested
from tests.marks import mostly_full
from tests.sizes import ragged
from tests.sizes.families import FAMILIES, LENGTH, ROWS
from tests.training import harness, odd_models
from tests.training.models import TRANSFORMERS, tensor_parallel, tiny

llama = functools.partial(tiny, batch=8, seq=64)


def blocks(plan):
    nodes = (node for graph in plan.proto.program.graphs for node in graph.nodes)
    return [node for node in nodes if node.op == "meshplan.compiled"]


def uncompiled(build):
    """The blocks then run op by op, which is quick, and still read NaN for what is not saved."""
    torch.compiler.set_stance("force_eager")
    return build()


@pytest.fixture(autouse=True)
def default_stance():
    yield
    torch.compiler.set_stance("default")


@pytest.mark.full
def test_a_llama_takes_less_memory_and_keeps_its_promise(client):
    plan = harness.make_plan(client, llama, (1,), compile=True)
    eager = harness.make_plan(client, llama, (1,))
    assert not {"aten.rsqrt", "aten.silu", "aten.neg"} & {node.op for node in plan.proto.nodes}
    assert plan.peak_bytes < 0.95 * eager.peak_bytes and plan.step_seconds < eager.step_seconds
    harness.check(llama, plan)


@pytest.mark.full
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma"])
def test_on_a_mesh_within_a_budget(client, kind, precision):
    build = functools.partial(tiny, kind, 8, 64, **TRANSFORMERS[kind])
    plan = harness.make_plan(client, build, (2, 2), "min", compile=True, precision=precision)
    assert blocks(plan)
    harness.check(build, plan)


@pytest.mark.parametrize("kind", mostly_full(TRANSFORMERS, "gemma"))
def test_blocks_split_and_save_what_their_gradients_need(client, kind):
    build = functools.partial(tiny, kind, 12, 24, **TRANSFORMERS[kind])
    graph = meshplan.capture(*build())
    for seed in range(2):
        plan = ragged.random_plan(graph, (2, 2), seed, compile=True)
        harness.check_numbers(functools.partial(uncompiled, build), plan)


@pytest.mark.full
@pytest.mark.parametrize("function", odd_models.FUNCTIONS)
def test_odd_models_train(function):
    build = functools.partial(odd_models.build, function)
    plan = ragged.random_plan(meshplan.capture(*build()), (2, 2), seed=0, compile=True)
    harness.check_numbers(functools.partial(uncompiled, build), plan)


def test_tensor_parallelism_accumulates_and_recomputes(client):
    pins = tensor_parallel("llama") | {"*.mlp": {"keep": "matmul"}}
    plan = harness.make_plan(client, llama, (2, 2), compile=True, pins=pins, micro_batches=2)
    assert blocks(plan)
    harness.check_numbers(functools.partial(uncompiled, llama), plan)


def test_a_gradient_that_needs_an_unsaved_operand_is_nan(client):
    plan = harness.make_plan(client, llama, (1,), compile=True)
    for node in blocks(plan):
        del node.rule.saved_operands[:]
    model, _, batch = uncompiled(llama)
    meshplan.apply(model, plan).step(**batch)
    assert next(model.parameters()).grad.isnan().any()


@pytest.mark.full
def test_equal_layers_compile_once_and_other_sizes_not_again(client):
    family = FAMILIES["llama"]
    plain, model = family.model(), family.model()
    plan = client.plan(family.capture(), "cpu:1x1", compile=True, micro_batches=1)
    nested._BLOCKS.clear()
    planned, before = meshplan.apply(model, plan), counters["stats"]["unique_graphs"]
    ragged.assert_same_step(plain, planned, family.batch(ROWS, LENGTH))
    compiled = counters["stats"]["unique_graphs"]
    assert 0 < compiled - before <= 2 * 4  # A norm, the queries, the keys and the activation.
    for shape in [(7, 17), (5, 13), (3, 19)]:
        ragged.assert_same_step(plain, planned, family.batch(*shape))
    assert counters["stats"]["unique_graphs"] == compiled
